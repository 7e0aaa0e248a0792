"""Functions with gradients of their own, and an operator that only PyTorch has."""

import torch


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor, bias):
        context.save_for_backward(y := x.exp())
        context.factor = factor
        return y + bias, x.view_as(x)

    @staticmethod
    def backward(context, g, other):
        return -context.factor * g * context.saved_tensors[0] + other.clamp(-1, 1), None, g


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, g):
        return g * torch.rand_like(g)


@torch.library.custom_op("snuggrad_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, g: 2 * g)
