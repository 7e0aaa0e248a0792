"""What the GPU's families for several kinds of kernel share."""
