"""`jit`: capture, guards, budgets and replay."""
