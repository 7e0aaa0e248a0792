"""The CPU back end: LLVM in this process, and a pool of threads."""
