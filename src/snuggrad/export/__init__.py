"""Ahead-of-time export: programs, their weights and a C interface, in one folder."""
