"""Sampling with top-k, top-p and min-p, exactly and without a sort."""

from snuggrad.generators.draw.pivot import PivotDraw

__all__ = ["PivotDraw"]
