"""What the CPU's families for several kinds of kernel share."""
