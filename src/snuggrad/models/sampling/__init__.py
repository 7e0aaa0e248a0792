"""Turns a model's scores into tokens on the device, and tokens into a stream of text."""

from snuggrad.models.sampling.draws import Draws
from snuggrad.models.sampling.options import Sampling, Token
from snuggrad.models.sampling.sampler import Choice, Sampler
from snuggrad.models.sampling.text import TextStream

__all__ = ["Choice", "Draws", "Sampler", "Sampling", "TextStream", "Token"]
