"""Live devices: their memory, their compilers and their queues."""
