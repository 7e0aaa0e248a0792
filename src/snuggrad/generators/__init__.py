"""Kernel generators: each family (a schedule template) turns a kernel and a config into loops."""
