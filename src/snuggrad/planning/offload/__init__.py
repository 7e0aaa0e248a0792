"""Offloading: plans which values leave the device, and when each is stored and fetched."""
