"""The name under which optimizers that snuggrad 0.1 pickled know their hyperparameters."""

from snuggrad.optim.hyperparameter import Hyperparameter

Knob = Hyperparameter
