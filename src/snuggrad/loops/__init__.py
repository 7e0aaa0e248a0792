"""The loop IR, the third and lowest, with its builder and a printer for each back end."""
