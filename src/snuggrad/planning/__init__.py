"""Decides the order of calls and where every value lives."""
