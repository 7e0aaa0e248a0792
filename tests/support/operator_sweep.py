"""Runs PyTorch's own samples of its operators through `from_torch`, for values and gradients.

    python tests/support/operator_sweep.py results.json [--dtype bfloat16] [--most 20] [NAME ...]

The file keeps each operator's verdict, so a run goes on where the last one stopped. Operators that
are named, by a pattern such as 'scatter*', or that have a verdict in `--again`, are run anew.
"""

import argparse
import collections
import fnmatch
import functools
import json
import pathlib
import random
import re
import warnings
from unittest import mock

import numpy as np
import torch
import torch._export.utils
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils import _pytree as pytree

import snuggrad as sg
from snuggrad.core.errors import InputError
from snuggrad.pytorch.tensors import from_tensor, to_torch

OPERATORS = {op.full_name: op for op in invocations.op_db}
# From best to worst. An operator gets the worst verdict of its samples.
VERDICTS = (
    "no samples",  # that PyTorch can run on a CPU
    "right",
    "random",  # so only its shapes and dtypes are compared
    "refused",  # by from_torch
    "failed",  # with an error at a later time, or of another kind
    "wrong",
)
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SAMPLES_PER_EXPORT = 48
MOST_FAULTS = 3  # then an operator is given up, since each costs several exports
# Each of these gets exports of its own, so that it does not spoil those of the others.
REFUSED = pathlib.Path(__file__).with_name("operator_refusals.txt").read_text().split()


class Sample:
    """One call, with PyTorch's results and gradients for it."""

    def __init__(self, op, sample):
        self.op, self.text = op, sample.summary()[:300]
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: type(x) is torch.Size
        )
        self.tensors = [x for x in self.leaves if torch.is_tensor(x)]
        before = torch.get_rng_state()
        self.results, self.gradients = self.expected(lambda x: x)
        is_marked = getattr(op, "has_nondeterministic_output", False)  # older versions lack it
        self.is_random = is_marked or not before.equal(torch.get_rng_state())

    def expected(self, convert):
        inputs = [convert(x.detach().clone()).requires_grad_(x.requires_grad) for x in self.tensors]
        results = self(inputs)
        if tracked := [y for y in results if getattr(y, "requires_grad", False)]:
            sum((y.to_dense().real * _weights(y)).sum() for y in tracked).backward()
        return results, [
            torch.zeros(x.shape, dtype=x.dtype) if x.grad is None else x.grad for x in inputs
        ]

    @functools.cached_property
    def exact(self):
        """The same in float64, for where PyTorch's own rounding exceeds the tolerance."""
        try:
            return self.expected(lambda x: x.double() if x.is_floating_point() else x)
        except RuntimeError:
            return self.results, self.gradients

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        with mock.patch.object(invocations, "wrapper_set_seed", _unseeded):
            return pytree.tree_leaves(self.op(first, *args, **kwargs))

    def arguments(self, device):
        return [from_tensor(x, "", device).requires_grad_(x.requires_grad) for x in self.tensors]

    def verdict(self, inputs, results):
        kinds = [[*map(_kind, map(_as_torch, xs))] for xs in (results, self.results)]
        if kinds[0] != kinds[1]:
            return "wrong", "{} for {}".format(*kinds)
        if self.is_random:
            return "random", ""
        terms = [
            (y * sg.asarray(_weights(theirs).numpy(), device=y.device)).sum()
            for y, theirs in zip(results, self.results, strict=True)
            if torch.is_tensor(theirs) and theirs.requires_grad and y.requires_grad
        ]
        if terms:
            sum(terms).backward()
        gradients = [sg.zeros_like(x) if x.grad is None else x.grad for x in inputs]
        parts = ("result", results, self.results), ("gradient", gradients, self.gradients)
        for part, (what, found, expected) in enumerate(parts):
            for n, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                ours, theirs = _as_torch(ours), _as_torch(theirs)
                is_wrong = _differ(ours, theirs)
                if what == "gradient":  # where there is none, a NaN is an accident of the formula
                    is_wrong &= ~theirs.isnan()
                if is_wrong.any():
                    is_wrong &= ~_is_as_near(ours, theirs, _as_torch(self.exact[part][n]))
                if is_wrong.any():
                    return "wrong", f"{what} {n}: {ours[is_wrong][:3]} for {theirs[is_wrong][:3]}"
        return "right", ""


def _unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def _weights(result):
    """Eighths, which every dtype holds exactly."""
    return torch.randint(4, 13, result.shape, generator=torch.Generator().manual_seed(0)) / 8


def _as_torch(x):
    return to_torch(x) if isinstance(x, sg.Tensor) else torch.as_tensor(x).detach().to_dense()


def _kind(x):
    return f"{x.dtype}{[*x.shape]}"


def _differ(ours, theirs):
    """The tolerance is relative to each element, and to the typical one."""
    if not ours.is_floating_point():
        return ours != theirs
    tolerance, a, b = TOLERANCES[ours.dtype], ours.double(), theirs.double()
    typical = b[b.isfinite()].abs().median().nan_to_num().clamp(0.1, 100).item()
    return ~torch.isclose(a, b, tolerance, tolerance * typical, equal_nan=True)


def _is_as_near(ours, theirs, exact):
    """Whether we are within the tolerance of `exact`, or within twice PyTorch's largest error."""
    if not ours.is_floating_point():
        return ours == exact
    own, other = ((x.double() - exact).abs() for x in (ours, theirs))
    return ~_differ(ours, exact) | (own <= 2 * other.nan_to_num(0, 0).max())


class Call(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.forward = lambda tensors: sample(tensors)


class Calls(torch.nn.ModuleList):
    def forward(self, inputs):
        return [call(tensors) for call, tensors in zip(self, inputs, strict=True)]


def samples_of(op, dtype, most=None):
    """At most so many, drawn evenly."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    given = list(op.sample_inputs_func(op, "cpu", dtype, has_gradient))
    order = torch.randperm(len(given), generator=torch.Generator().manual_seed(0))
    samples = []
    for n in sorted(order[:most].tolist()):
        try:
            samples.append(Sample(op, given[n]))
        except (RuntimeError, AssertionError) as error:
            print(f"{op.full_name}: PyTorch itself fails on a sample: {str(error)[:80]!r}")
    return samples


def _places(line):
    """To how many samples a line of a refusal applies."""
    more = re.search(r"\(Call\) and (\d+) more$", line)
    return max(line.count("(Call)") + (int(more[1]) if more else 0), 1)


def verdicts(samples, device, faults):
    """Those of samples that share one export. If that fails, each half gets its own."""
    if not (samples := [x for x in samples if faults[x.op.full_name] < MOST_FAULTS]):
        return
    model = None
    try:
        model = sg.from_torch(
            Calls(map(Call, samples)), ([x.tensors for x in samples],), device=device
        )
        inputs = [x.arguments(device) for x in samples]
        with sg.config(device=device):
            results = model(inputs)
        found = [x.verdict(*own) for x, *own in zip(samples, inputs, results, strict=True)]
    except Exception as error:
        if len(samples) > max(_places(line) for line in [*str(error).splitlines(), ""]):
            yield from verdicts(samples[: len(samples) // 2], device, faults)
            yield from verdicts(samples[len(samples) // 2 :], device, faults)
            return
        verdict = "refused" if model is None and isinstance(error, InputError) else "failed"
        found = [(verdict, f"{type(error).__name__}: {str(error)[:400]}")] * len(samples)
    for (verdict, text), sample in zip(found, samples, strict=True):
        faults[sample.op.full_name] += verdict in VERDICTS[-3:]
        yield sample.op.full_name, verdict, text and f"{text}\n    {sample.text}"


def judged(names, dtype=torch.float32, device="reference", most=None):
    """For each operator: its name, its verdict, the reason, and how many samples were run."""
    waiting = {}
    for name in names:
        samples = samples_of(OPERATORS[name], dtype, most)
        if name in REFUSED:
            yield from _judged({name: samples}, device)
            continue
        waiting[name] = samples
        if sum(map(len, waiting.values())) >= SAMPLES_PER_EXPORT:
            yield from _judged(waiting, device)
            waiting = {}
    yield from _judged(waiting, device)


# Each export lists all of PyTorch's operators anew, which takes most of a small one's time.
@mock.patch.object(
    torch._export.utils,
    "_materialize_cpp_cia_ops",
    functools.cache(torch._export.utils._materialize_cpp_cia_ops),
)
def _judged(by_name, device):
    samples = [x for own in by_name.values() for x in own]
    found, faults = {name: [] for name in by_name}, collections.Counter()
    exports = max(len(samples) // SAMPLES_PER_EXPORT, 1)
    for first in range(exports):
        for name, *pair in verdicts(samples[first::exports], device, faults):
            found[name].append(pair)
    return [
        (name, *max(own or [(VERDICTS[0], "")], key=lambda x: VERDICTS.index(x[0])), len(own))
        for name, own in found.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="reference")
    parser.add_argument("--most", type=int, help="samples of each operator")
    parser.add_argument("--again", nargs="+", default=(), choices=VERDICTS)
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    known = json.loads(options.file.read_text()) if options.file.exists() else {}
    names = [name for x in options.names for name in fnmatch.filter(OPERATORS, x)]
    if not options.names:
        names = [name for name in OPERATORS if name not in known or known[name][0] in options.again]
    dtype = getattr(torch, options.dtype)
    for name, verdict, reason, count in judged(names, dtype, options.device, options.most):
        known[name] = verdict, reason, count
        options.file.write_text(json.dumps(known, indent=1))
        if verdict in VERDICTS[-3:]:
            print(f"{name}: {verdict}: {reason}", flush=True)
    print(dict(collections.Counter(verdict for verdict, *_ in known.values())))
    raise SystemExit(any(verdict in VERDICTS[-2:] for verdict, *_ in known.values()))


if __name__ == "__main__":
    main()
