"""The first IR: immutable operations on whole tensors."""
