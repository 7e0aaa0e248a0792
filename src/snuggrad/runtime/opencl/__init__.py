"""The OpenCL back end, on pyopencl."""
