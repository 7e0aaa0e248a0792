"""Faults that are put into the compiler on purpose, to show that the graph fuzzer finds them."""

import dataclasses
import itertools
import os
from unittest import mock

from float_programs import FloatProgram
from float_steps import attention, image_layers, linear, normalise
from rounding import wrong_value

from snuggrad.engine import pipeline
from snuggrad.graph import composites
from snuggrad.graph import node as ops
from snuggrad.graph.walk import topological


def _in_the_graph(change):
    """The compiler sees `change(op)` for each operation."""
    prepare = pipeline.plan_graph

    def plan_graph(graph, *arguments, **options):
        for node in topological(graph.outputs):
            node.op = change(node.op)
        return prepare(graph, *arguments, **options)

    return mock.patch.object(pipeline, "plan_graph", plan_graph)


def _one_more_key(op):
    is_causal = isinstance(op, ops.Attention) and op.diagonal is not None
    return dataclasses.replace(op, diagonal=op.diagonal + 1) if is_causal else op


def _gradient_a_little_off(op):
    if not isinstance(op, ops.AttentionGradient):
        return op
    scaled = dataclasses.replace(op.attention, scale=op.attention.scale * 1.001)
    return dataclasses.replace(op, attention=scaled)


def _padding_on_one_side(op):
    if not isinstance(op, ops.ConvWeights):
        return op
    padding = tuple((0, before + after) for before, after in op.geometry.padding)
    return ops.ConvWeights(dataclasses.replace(op.geometry, padding=padding))


def _lost_displacements():
    displace = pipeline.with_displacements

    def forget(*arguments):
        return tuple(
            dataclasses.replace(call, displacements=dict.fromkeys(call.displacements, 0))
            for call in displace(*arguments)
        )

    return mock.patch.object(pipeline, "with_displacements", forget)


def _norms_without_eps():
    standardized = composites.standardized

    def without_eps(x, axes, eps, centres):
        zero = ops.Node(ops.Constant(0), (), eps.shape, eps.dtype, eps.device)
        return standardized(x, axes, eps if x.device == "reference" else zero, centres)

    return mock.patch.object(composites, "standardized", without_eps)


# For each: the patch, and the step and the order of derivative that it needs.
FAULTS = {
    "a causal mask shows one more key": (lambda: _in_the_graph(_one_more_key), attention, 0),
    "attention's gradient is off by 0.1%": (
        lambda: _in_the_graph(_gradient_a_little_off),
        attention,
        1,
    ),
    "a filter's gradient is shifted": (
        lambda: _in_the_graph(_padding_on_one_side),
        image_layers,
        1,
    ),
    "launches lose their offsets": (_lost_displacements, linear, 0),
    "norms lose their eps": (_norms_without_eps, normalise, 0),
}


def small_programs(is_wanted):
    programs = map(FloatProgram, itertools.count())
    return (x for x in programs if not x.is_large and is_wanted(x))


def programs_until_found(name):
    """How many it takes. This leaves wrong programs in the caches of its process."""
    patch, step, order = FAULTS[name]
    programs = small_programs(lambda x: x.steps == [step] and x.order == order)
    for count, program in enumerate(itertools.islice(programs, 20), 1):
        with patch():
            results = program.run("cpu")
        if wrong_value(program, results):
            return count
    raise AssertionError(f"The fuzzer did not find that {name}.")


def die_at_odd_seeds(connection, device):
    for seed in iter(connection.recv, None):
        if seed % 2:
            os._exit(7)
        connection.send(("right", ""))
