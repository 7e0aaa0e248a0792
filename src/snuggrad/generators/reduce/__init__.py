"""The families for `Rows` kernels: reductions, softmax, norms and matrix-vector products (GEMV)."""
