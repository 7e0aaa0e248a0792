"""Writes a sample of each format in which users keep their training.

When a format changes, run `python tests/formats/write.py NAME`. The old folders stay for ever.
A release also copies tests/public_names.txt into its folder.
"""

import sys
from pathlib import Path

import numpy as np

import snuggrad as sg
from snuggrad import nn, optim

OPTIMIZERS = {
    "adamw": (sg.float32, lambda x: optim.AdamW(x, lr=0.1, amsgrad=True)),
    "sgd-bfloat16": (sg.bfloat16, lambda x: optim.SGD(x, lr=0.1, momentum=0.9, dampening=0.1)),
}


class Training:
    def __init__(self, name):
        self.dtype, make = OPTIMIZERS[name]
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)).to(self.dtype)
        optimizer = make(model.parameters())
        schedule = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        scaler = optim.GradScaler(init_scale=4.0, growth_interval=3)
        self.parts = {
            "model": model,
            "optimizer": optimizer,
            "schedule": schedule,
            "scaler": scaler,
        }

    def step(self):
        model, optimizer, schedule, scaler = self.parts.values()
        x = sg.random.normal((8, 3)).astype(self.dtype)
        scaler.scale(((model(x) - x[:, :1]) ** 2).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()

    def state(self):
        return {name: part.state_dict() for name, part in self.parts.items()}


def values():
    dtypes = sg.__array_namespace_info__().dtypes() | {"f16": sg.float16, "bf16": sg.bfloat16}
    tensors = {x.name: np.arange(6).reshape(2, 3).astype(x.numpy) for x in dtypes.values()}
    others = [None, True, -3, 0.25, "naïve", (1, [2]), {7: np.zeros((0, 2)), "7": np.array(1.5)}]
    return {"tensors": tensors, "others": others}


def write(folder):
    folder.mkdir()
    sg.save(values(), folder / "values.safetensors")
    for name in OPTIMIZERS:
        sg.random.seed(0)
        training = Training(name)
        for _ in range(2):
            training.step()
        saved = training.state() | {"random": sg.random.get_state()}
        for _ in range(2):
            training.step()
        sg.save(saved | {"two steps later": training.state()}, folder / f"{name}.safetensors")


if __name__ == "__main__":
    sg.set_defaults(device="reference")
    write(Path(__file__).with_name(sys.argv[1]))
