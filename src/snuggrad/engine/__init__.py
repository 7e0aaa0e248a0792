"""Calls the stages in order, and runs what they make."""
