"""The families for `Map` kernels: elementwise work, views, gathers and updates."""
