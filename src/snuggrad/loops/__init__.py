"""The third IR: loops over vectors and memory, with a builder and a printer for each language."""
