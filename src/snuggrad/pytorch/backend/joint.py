"""Applies a recording's rules and takes the gradients, which gives one graph for both passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from snuggrad import random
from snuggrad.core.dtypes import DType, uint64
from snuggrad.core.settings import config
from snuggrad.frontend import array_api as xp
from snuggrad.frontend.base.context import Requirements, switched
from snuggrad.frontend.base.handle import Handle, node_of, value_of, wrap
from snuggrad.frontend.base.sizes import as_sizes
from snuggrad.frontend.jit.capture import capture
from snuggrad.frontend.jit.guards import Guards
from snuggrad.graph import build
from snuggrad.graph.backward import Tape
from snuggrad.graph.node import Input, Node
from snuggrad.graph.tape import Leaf, TapeEntry, Tracked, detached
from snuggrad.pytorch.backend.checkpoints import noting_checkpoints, recomputing
from snuggrad.pytorch.backend.recording import Recording
from snuggrad.pytorch.backend.sizes import Layout, Values, evaluated
from snuggrad.pytorch.tensors import DTYPES


@dataclass(frozen=True)
class Joint:
    """Each value has its axes in the order of its memory.

    The slots of its inputs are those of the recording, a random seed, the gradient of each result
    (its tangent), and `constants`.
    """

    results: list[Node]
    gradients: dict[int, Node]  # by input
    differentiable: list[int]  # among the results
    state: dict[int, int]  # the results that overwrite an input in place, unseen by autograd
    seed: int  # its slot
    constants: Sequence[Handle]
    requirements: Requirements
    checks: str  # a line for each assertion, which fails as a bad index does

    def tangent_slot(self, result: int) -> int:
        return self.seed + 1 + result


def joint_of(recording: Recording, values: Values, wanted: Sequence[bool]) -> Joint:
    """With the gradients of the `wanted` inputs."""
    device, count = str(recording.device), len(recording.inputs)
    leaves = {Leaf(lambda: None): n for n, is_wanted in enumerate(wanted) if is_wanted}
    differentiable: list[int] = []
    reached: list[int] = []

    def run(given: list[Handle]) -> list[Handle]:
        nodes = list(map(node_of, given))
        for leaf, n in leaves.items():
            nodes[n] = Tracked(nodes[n], leaf)
        operands = [
            xp.permute_dims(wrap(node), x.places)
            for node, x in zip(nodes, recording.inputs, strict=False)
        ]
        stream = random.Stream(wrap(nodes[count]), xp.zeros((), dtype=uint64))
        with random.drawing_from(stream), noting_checkpoints() as blocks:
            found = recording.function(*operands, *evaluated(recording.numbers, values))
        results = [
            node_of(xp.permute_dims(x, own.order))
            for x, own in zip(found, recording.results, strict=True)
        ]
        for n, x in enumerate(results):
            if type(x) is Tracked and (
                n not in recording.writes or recording.writes[n].has_history
            ):
                differentiable.append(n)
        tangents = [nodes[count + 1 + n] for n in differentiable]
        with random.drawing_from(stream):  # as the backward of an `autograd.Function` may
            gradients = _gradients([results[n] for n in differentiable], tangents, list(leaves))
        reached.extend(map(leaves.__getitem__, gradients))
        results = list(map(detached, results))
        return list(map(wrap, [*results, *recomputing([*gradients.values()], results, blocks)]))

    def like(shape: Sequence[int], dtype: DType) -> tuple[Handle, tuple[int, ...]]:
        sizes: tuple[int, ...] = as_sizes(shape)  # type: ignore[assignment]
        return wrap(Node(Input(0), (), sizes, dtype, device)), sizes

    def stored(x: Layout) -> tuple[Handle, tuple[int, ...]]:
        return like(x.stored_shape(values), DTYPES[x.dtype])

    arguments = [*map(stored, recording.inputs), like((), uint64), *map(stored, recording.results)]
    with config(device=device), switched(is_recording=True, autocast=None):
        trace = capture(run, arguments, Guards())
    outputs, cut = list(trace.graph.outputs), len(recording.results)
    constants = [wrap(value_of(x)) for x in trace.captured]
    gradients = dict(zip(reached, outputs[cut:], strict=True))
    state = {
        n: x.input
        for n, x in recording.writes.items()
        if n not in differentiable and not (x.has_history and x.input in leaves.values())
    }
    conditions = trace.requirements, trace.checks
    return Joint(outputs[:cut], gradients, differentiable, state, count, constants, *conditions)


def _gradients(results: list[Node], tangents: list[Node], leaves: list[Leaf]) -> dict[Leaf, Node]:
    """They come in the order in which a backward pass reaches the leaves."""
    if not results:
        return {}
    one = build.constant(1, (), results[0].dtype, results[0].device)
    tape = Tape(Tracked(one, TapeEntry(lambda *_: tangents, tuple(results))))
    return tape.gradients(one, [x for x in reversed(tape.leaves) if x in leaves], False, [])
