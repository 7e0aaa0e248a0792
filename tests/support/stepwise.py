"""A language model's logits through its KV cache."""

import numpy as np

from snuggrad.models.generation.stepper import Stepper


def stepwise(model, tokens, known):
    """The logits after each token but the first `known`, which are read as a prompt."""
    stepper = Stepper(model, len(tokens))
    stepper.prefill(tokens[:known])
    return np.stack([stepper.logits(x, n).numpy()[0] for n, x in enumerate(tokens) if n >= known])
