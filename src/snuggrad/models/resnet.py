"""ResNet, with its weights under torchvision's names."""

from __future__ import annotations

from typing import Any

import snuggrad as sg
from snuggrad import nn
from snuggrad.core.errors import InputError
from snuggrad.nn import functional as F

_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Block(nn.Module):
    """Two 3x3 convolutions or, as a bottleneck, one between two 1x1; and a shortcut past them."""

    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        self.outputs = 4 * width if is_bottleneck else width
        layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if is_bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.depth = len(layers)
        for n, layer in enumerate(layers, 1):
            self.add_module(f"conv{n}", _conv(*layer))
            self.add_module(f"bn{n}", nn.BatchNorm2d(layer[1]))
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            projection = _conv(inputs, self.outputs, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(self.outputs))

    def forward(self, input: sg.Tensor) -> sg.Tensor:
        x = input
        for n in range(1, self.depth + 1):
            x = getattr(self, f"bn{n}")(getattr(self, f"conv{n}")(x))
            x = F.relu(x + self.downsample(input) if n == self.depth else x)
        return x


class ResNet(nn.Module):
    """Gives logits for images of (batch, 3, height, width). `width` is that of the first layer."""

    def __init__(self, depth: int = 18, num_classes: int = 1000, width: int = 64) -> None:
        if depth not in _BLOCKS:
            raise InputError(
                f"The depth must be one of {', '.join(map(str, _BLOCKS))}, not {depth}."
            )
        self.conv1, self.bn1, channels = _conv(3, width, 7, 2), nn.BatchNorm2d(width), width
        for stage, count in enumerate(_BLOCKS[depth]):
            blocks = nn.Sequential()
            for n in range(count):
                blocks.append(
                    Block(channels, width << stage, 2 if stage and not n else 1, depth >= 50)
                )
                channels = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, images: sg.Tensor) -> Any:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(images))), 3, stride=2, padding=1)
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.mean((2, 3)))
