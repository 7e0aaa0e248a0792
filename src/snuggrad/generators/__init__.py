"""Turns a kernel and a config into loop code. There is one file for each family."""
