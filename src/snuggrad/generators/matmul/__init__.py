"""The families for `Contraction` kernels: matrix products (GEMM) and implicit-GEMM convolution."""
