"""Operator fusion: chooses layouts, and cuts a graph into kernels, the second IR."""
