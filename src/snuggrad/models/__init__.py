"""Language models that the `generate` command runs, written on the public API."""
