"""Batching, for `vmap`: rewrites the graph of one example into that of many.

A batched value has the batch as its first axis, and a value that all examples share stays as it is.
So the rank of a rewritten node says which it is. Other axes are moved by views, which cost nothing.
"""
