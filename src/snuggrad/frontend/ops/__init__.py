"""The array functions, one file for each group."""
