"""Reads GGUF files. `names` does without the `gguf` package, so other models never import that."""
