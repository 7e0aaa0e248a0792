"""Cuts a graph into kernels, the second IR."""
