"""The CUDA back end, on the driver API and NVRTC."""
