"""Offloading changes no bit of random programs, whenever its transfers happen."""

import dataclasses
import functools
import os
import random

import numpy as np
import pytest
from float_programs import FloatProgram, least_budget
from helpers import CUDA_TARGET, sample
from hostile_transfers import make_hostile
from programs import random_inputs, random_program

import snuggrad as sg
from snuggrad.core.errors import VerificationError
from snuggrad.core.index import stride_along
from snuggrad.core.rates import nominal_rates
from snuggrad.core.tiers import Tier
from snuggrad.frontend.jit.parameters import Families, VaryingFloats
from snuggrad.planning import budget
from snuggrad.planning.check import check_plan
from snuggrad.planning.offload import search
from snuggrad.planning.plan import Home
from snuggrad.planning.timeline import timing_of

FIRST = int(os.environ.get("OFFLOAD_FIRST_SEED", 0))
TRIALS = int(os.environ.get("OFFLOAD_TRIALS", 0))


def seeds(device):
    return range(FIRST, FIRST + TRIALS) if TRIALS else (3, 5) if device == "opencl" else range(8)


@pytest.fixture
def transfers(compiled, monkeypatch, tmp_path):
    """On disk below `cpu`, and otherwise on the host. No sum is split.

    Numbers stay constants, as they would in any case under the least budget for their capture.
    """
    monkeypatch.setattr(VaryingFloats, "generalised", lambda self, trace, *_: trace)
    monkeypatch.setattr(Families, "adopt", lambda self, trace: trace)
    monkeypatch.setattr(search, "fuse_split", lambda *_: None)
    monkeypatch.setattr(budget, "fuse_split", lambda *_: None)
    with sg.config(offload=tmp_path if compiled == "cpu" else True, deterministic=True):
        yield make_hostile(monkeypatch)


def tight_budget(seed, jit, *arguments):
    """Between the least that offloading allows and what the program takes without it."""
    least, most = least_budget(jit, *arguments), jit().plan(*arguments).peak_bytes
    return least + int(random.Random(seed).choice([0, 0.1, 0.3, 0.7]) * max(most - least, 0))


def test_random_integer_programs_with_writes(compiled, transfers):
    for seed in seeds(compiled):
        program = functools.partial(random_program, seed, steps=14)
        ours, theirs = ([sg.asarray(x) for x in random_inputs(seed)] for _ in range(2))
        with sg.config(offload=False):
            plain = sg.jit(program)
            expected = [[x.numpy() for x in (*plain(*theirs), *theirs)] for _ in range(2)]
        jit = functools.partial(sg.jit, program)
        offloading = jit(memory=tight_budget(seed, jit, *ours))
        for wanted in expected:
            for x, y in zip((*offloading(*ours), *ours), wanted, strict=True):
                np.testing.assert_array_equal(x.numpy(), y, f"seed {seed}")
    assert {"fetch", "store"} == set(transfers)


@pytest.mark.long("opencl")
def test_random_float_programs_with_gradients_and_dynamic_sizes(compiled, transfers):
    for seed in seeds(compiled):
        program = FloatProgram(seed)
        program.is_jitted, program.has_budget = True, False
        with sg.config(offload=False):
            expected = program.run(compiled)
        actual = program.run(compiled, budget_of=functools.partial(tight_budget, seed))
        for x, y in zip(actual, expected, strict=True):
            assert x.tobytes() == y.tobytes(), f"seed {seed}: {program}"
    assert {"fetch", "store"} == set(transfers)


@pytest.fixture(scope="module")
def planned():
    """A plan with fetches, stores, spills and slices, and the slots of its state."""
    with sg.config(device="meta"):
        weights = [sg.zeros((rows, 256)) for rows in (256, 256, 256, 4096)]

        def step(x):
            values = [x]
            for weight in weights[:3] * 3:
                values.append(sg.tanh(values[-1] @ weight))
            for value in values[::-1]:
                x = sg.cumulative_sum(x * value, axis=0)
            for weight in weights:
                weight -= x.mean()

        jitted = sg.jit(step, memory="1.4MB", offload=True)
        trace, arguments = jitted._trace((sg.asarray(sample(256, 256)),), {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(search, "CAPS", ())
            patch.setattr(search, "HOST_SHARES", (0,))
            (part,) = jitted._planned(trace, arguments.tensors, 1_400_000, CUDA_TARGET)
    return part.memory, trace.graph.state.values()


def _altered(plan, swap, **changes):
    others = [x for x in plan.swaps if x is not swap]
    new = [dataclasses.replace(swap, **changes)] if changes else []
    return dataclasses.replace(plan, swaps=(*others, *new))


def test_the_checker_misses_no_transfer_that_is_dropped_late_or_misplaced(planned):
    plan, state = planned
    check_plan(plan, state)
    assert plan.spill_bytes[Tier.HOST] and any(x.offset for x in plan.swaps)
    for swap in plan.swaps:
        faulty = [_altered(plan, swap)]
        if not swap.is_fetch or swap.nbytes == swap.value.nbytes:
            faulty.append(_altered(plan, swap, offset=swap.offset + 4096))
        if swap.is_fetch:
            faulty.append(_altered(plan, swap, wait=swap.wait + 1))
        else:
            faulty.append(_altered(plan, swap, start=0))
        if swap.is_fetch and plan.places[swap.value].home is Home.SPILL:
            faulty.append(_altered(plan, swap, start=0))
        for each in faulty:
            with pytest.raises(VerificationError):
                check_plan(each, state)


def test_several_transfers_are_in_flight_both_ways_beside_the_kernels(monkeypatch):
    monkeypatch.setattr(search, "HOST_SHARES", (0,))
    with sg.config(device="meta"):
        model = sg.nn.Sequential(*(sg.nn.Linear(2048, 2048) for _ in range(16)))
        optimizer = sg.optim.AdamW(model.parameters())

        @sg.jit(memory="400MB", offload=True)
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()

        plan = step.plan(sg.Spec((256, 2048), sg.float32), target="h100")
    steps = range(len(plan.kernels))
    flying = [[x.is_fetch for x in plan._transfers if x.start <= n < x.wait] for n in steps]
    assert any(each.count(True) > 1 and each.count(False) > 1 for each in flying)
    timing = plan._timing()
    assert plan.seconds < 1.2 * max(timing.fetches, timing.stores)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_host_updates_read_in_order_and_get_their_scalars_as_they_start(monkeypatch, state_dtype):
    monkeypatch.setattr(search, "HOST_SHARES", (0, 1))
    with sg.config(device="meta"):
        model = sg.nn.Sequential(*(sg.nn.Linear(2048, 2048, bias=False) for _ in range(16)))
        optimizer = sg.optim.AdamW(model.parameters(), state_dtype=state_dtype)

        @sg.jit(offload=True)
        def step(x):
            with sg.autocast(sg.bfloat16):
                model(x).square().mean().backward()
            optimizer.step()

        trace, arguments = step._trace((sg.zeros((256, 2048)),), {})
        (part,) = step._planned(trace, arguments.tensors, 150_000_000, CUDA_TARGET)
    plan, rates = part.memory, nominal_rates(CUDA_TARGET)
    starts = {x.start for x in plan.host_updates}
    assert len(starts) > 8
    for kernel in (x.call.kernel for x in plan.host_updates):
        assert {stride_along(x.offset, kernel.axes[-1]) for x in kernel.loads()} == {0, 1}
    assert {x.start for x in plan.swaps if x.nbytes == 4} == starts
    alone = timing_of(dataclasses.replace(plan, swaps=()), rates, CUDA_TARGET).host_updates
    assert timing_of(plan, rates, CUDA_TARGET).host_updates > alone, "transfers share its memory"
