"""Runs the command as `python -m snuggrad`."""

from snuggrad.cli import main

main()
