"""The workloads that the CPU's benchmarks give to each library. See processes.py.

Models take their weights from seeded NumPy arrays, under the names that snuggrad's models use.
"""

import importlib
import operator
import os

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tune_seconds():
    """For what takes its budget as an argument, and not from the setting."""
    return float(os.environ.get("SNUGGRAD_TUNE", 0))


def functional(library):
    return importlib.import_module(f"{library}.nn.functional")


def applied(library, function, *arrays):
    """`function` on the library's own copies of `arrays`, as fast as it can be replayed."""
    module = importlib.import_module(library)
    if library == "numpy":
        return lambda: function(*arrays)
    if library == "torch":
        inputs = [module.tensor(x) for x in arrays]
        return lambda: function(*inputs)
    if library == "tinygrad":
        inputs = [module.Tensor(x).realize() for x in arrays]
        replay = module.TinyJit(lambda *xs: function(*xs).realize())
        wait = module.Device[module.Device.DEFAULT].synchronize
    else:
        inputs, replay = [module.asarray(x) for x in arrays], module.jit(function)
        wait = module.synchronize
    return lambda: (replay(*inputs), wait())[0]


def matmul(library, m, k, n, layout="nn"):
    """In `layout`, a `t` marks an operand that is stored transposed."""
    left, right = (letter == "t" for letter in layout)
    arrays = normal(*(m, k)[:: 1 - 2 * left]), normal(*(k, n)[:: 1 - 2 * right], seed=1)
    return applied(library, lambda a, b: (a.T if left else a) @ (b.T if right else b), *arrays)


def softmax(library, *shape):
    f = functional(library)
    return applied(library, lambda x: f.softmax(x, -1), normal(*shape))


def norm_gelu(library, *shape):
    f = functional(library)
    return applied(
        library, lambda x: f.gelu(f.layer_norm(x, shape[-1:]), approximate="tanh"), normal(*shape)
    )


def conv(library, batch, channels, size, outputs, taps=3, step=1, groups=1):
    arrays = normal(batch, channels, size, size), normal(outputs, channels // groups, taps, taps)
    conv2d = (
        importlib.import_module(library).Tensor if library == "tinygrad" else functional(library)
    ).conv2d
    options = {"stride": step, "padding": taps // 2, "groups": groups}
    return applied(library, lambda x, w: conv2d(x, w, **options), *arrays)


def pool(library, kind, *shape):
    function = getattr(functional(library), f"{kind}_pool2d")
    return applied(library, lambda x: function(x, 3, 2, 1), normal(*shape))


def seeded(shapes):
    """Weights that keep activations near their size, for a model's names and shapes."""
    weights = {}
    for number, (name, shape) in enumerate(shapes.items()):
        if len(shape) > 1:
            inputs = np.prod(shape[1:]) if len(shape) > 2 else max(shape)
            weights[name] = normal(*shape, seed=number) / np.float32(inputs**0.5)
        elif shape:
            is_scale = name.endswith(("weight", "running_var"))
            weights[name] = is_scale + normal(*shape, seed=number) / 20
    return weights


def shapes_of(make):
    import snuggrad as sg

    with sg.config(device="meta"):
        return {name: x.shape for name, x in make().state_dict().items()}


def resnet_shapes(depth):
    from snuggrad.models import ResNet

    return shapes_of(lambda: ResNet(depth))


def our_resnet(depth, shapes):
    from snuggrad.models import ResNet

    model = ResNet(depth)
    model.load_state_dict(seeded(shapes), strict=False)
    return model


def channels_last(array):
    """As a PyTorch tensor. Its convolutions are fastest on channels-last (NHWC) data."""
    import torch

    x = torch.tensor(array)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def torch_resnet(weights, x, is_training, run=operator.call):
    """What torchvision's ResNet computes, with the same operators. `run` calls each block."""
    f = functional("torch")

    def layer(x, conv, norm, step=1):
        w = weights[f"{conv}.weight"]
        names = "running_mean", "running_var", "weight", "bias"
        x = f.conv2d(x, w, stride=step, padding=w.shape[-1] // 2)
        return f.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names), is_training)

    def residual(x, block):
        depth, shortcut = 2 + (f"{block}.conv3.weight" in weights), x
        step = 2 if block.endswith(".0") and block != "layer1.0" else 1
        if f"{block}.downsample.0.weight" in weights:
            shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", step)
        for n in range(1, depth + 1):
            x = layer(x, f"{block}.conv{n}", f"{block}.bn{n}", step if n == depth - 1 else 1)
            x = f.relu_(x.add_(shortcut) if n == depth else x)
        return x

    x = run(lambda x: f.max_pool2d(f.relu_(layer(x, "conv1", "bn1", 2)), 3, 2, 1), x)
    for block in dict.fromkeys(name.split(".conv")[0] for name in weights if ".conv" in name):
        x = run(residual, x, block)
    return f.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def resnet(library, depth, shapes, batch):
    images = normal(batch, 3, 224, 224)
    if library == "snuggrad":
        import snuggrad as sg

        return applied(library, sg.no_grad()(our_resnet(depth, shapes).eval()), images)
    import torch

    weights, x = (
        {name: channels_last(x) for name, x in seeded(shapes).items()},
        channels_last(images),
    )
    return torch.inference_mode()(lambda: torch_resnet(weights, x, False))


def greedy(model, prompt, count, tune=0):
    """A function that yields `count` ids, whatever stop tokens are among them."""
    from snuggrad.models.generation.engine import Engine
    from snuggrad.models.generation.sizing import Run
    from snuggrad.models.sampling import Sampling

    model.stop_tokens = ()
    engine = Engine(model, 1, tune=tune, runs=[Run(len(prompt), count)])

    def steps():
        engine.pages.forget()  # or the prompt would be read only once
        request = engine.submit(prompt, count, Sampling(), has_text=False)
        while not request.is_done:
            engine.step()
            yield from (token.id for token in request.take())
        if request.error:
            raise request.error

    return steps
