"""Autotuning: finds fast configs by timing them on the device, and stores the winners."""
