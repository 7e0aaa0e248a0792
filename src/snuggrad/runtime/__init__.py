"""The runtime: devices, with their allocators, compilers and queues."""
