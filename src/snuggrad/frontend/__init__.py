"""What users touch: `Tensor`, the array functions and `jit`."""
