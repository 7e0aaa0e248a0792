"""Finds fast configs by timing them on the device, and remembers the winners."""
