"""The cards that have names, and the time that is predicted for a kernel."""

import dataclasses
import json

import pytest

from snuggrad.core.cards import CARDS, nearest_card
from snuggrad.core.dtypes import bfloat16, float16, float32, int64
from snuggrad.core.index import symbol
from snuggrad.core.named_targets import NAMED, find_target
from snuggrad.core.operators import Op
from snuggrad.core.rates import Rates, nominal_rates
from snuggrad.fusion.fuse import fuse
from snuggrad.generators.families import default_configs, generate
from snuggrad.graph import build
from snuggrad.graph.node import Input, Node
from snuggrad.planning.cost import kernel_seconds, seconds_of
from snuggrad.search import probes

H100 = NAMED["h100"]


def given(slot, *shape, dtype=bfloat16):
    return Node(Input(slot), (), shape, dtype, "meta")


def product(rows, columns, depth, dtype=bfloat16):
    return build.matmul(given(0, rows, depth, dtype=dtype), given(1, depth, columns, dtype=dtype))


def seconds(result, target=H100):
    return sum(seconds_of(call, nominal_rates(target)) for call in fuse([result], target).calls)


@pytest.mark.parametrize("name", CARDS)
def test_a_card_is_a_valid_target_with_consistent_figures(name, tmp_path):
    card, target = CARDS[name], find_target(name.upper())
    (tmp_path / "card.json").write_text(json.dumps(dataclasses.asdict(target)))
    assert find_target(tmp_path / "card.json") == target
    lanes = 64 if card.capability <= 80 else 128
    assert card.float32_tflops == pytest.approx(2 * lanes * card.cores * card.gigahertz / 1e3, 0.01)
    as_the_driver_has_it = dataclasses.replace(
        target, name="?", memory_bytes=int(card.memory_gib * 2**30)
    )
    assert nearest_card(as_the_driver_has_it) is card


def test_the_h100_keeps_its_memory():
    assert (H100.name, H100.memory_bytes) == ("NVIDIA H100", 78 << 30)


@pytest.mark.parametrize("name", ["t4", "rtx4060", "h100"])
@pytest.mark.parametrize("nbytes", [4 << 20, 256 << 20])
def test_each_probe_is_one_kernel_that_stays_in_its_memory(name, nbytes):
    target = NAMED[name]
    for kind in probes.KINDS:
        kernel = probes._kernel(kind, nominal_rates(target), nbytes, target)
        assert generate(kernel, default_configs(kernel, target)[0], target).groups
        regions = probes._regions(kind, kernel, None)
        for region, x in zip(regions, kernel.operands, strict=True):
            assert region.offset % target.alignment == 0
            assert region.offset + x.size * x.dtype.itemsize <= nbytes


def test_a_probe_recovers_the_rate_that_gave_its_time():
    nominal = nominal_rates(H100)
    kernel = probes._kernel("half", nominal, 32 << 20, H100)
    taken = kernel_seconds(kernel, dataclasses.replace(nominal, half=400e12), {})
    assert probes._solved(nominal, "half", kernel, taken).half == pytest.approx(400e12, 0.01)


def test_a_product_costs_its_arithmetic_and_a_thin_one_its_bytes():
    rates = nominal_rates(H100)
    for dtype, rate in ((bfloat16, rates.half), (float32, rates.float32)):
        assert seconds(product(8192, 8192, 8192, dtype)) == pytest.approx(2**40 / rate, 0.05)
    assert seconds(product(16384, 1, 16384)) == pytest.approx(2**29 / rates.memory, 0.05)


def test_a_product_has_the_rate_of_the_kernel_that_will_run_it():
    t4, side = NAMED["t4"], 4096
    plain = seconds(product(side, side, side, float32), t4)
    assert seconds(product(side, side, side), t4) == pytest.approx(plain, 0.02)
    assert seconds(product(side, side, side, float16), t4) < plain / 3
    rates, (call,) = nominal_rates(H100), fuse([product(side, side, side)], H100).calls
    strided = build.strided_slice(given(0, side, 2 * side), (0, 0), (1, 2), (side, side))
    (fused,) = fuse([build.matmul(strided, given(1, side, side))], t4).calls
    slow = dataclasses.replace(rates, mma=rates.mma / 2)
    assert seconds_of(call, slow) == seconds_of(call, rates)
    assert seconds_of(fused, slow) > 1.5 * seconds_of(fused, rates), "TMA takes only plain operands"


def test_a_lookup_costs_its_rows_and_not_its_table():
    ids = given(1, 100, dtype=int64)
    small, large = (seconds(build.gather(given(0, n, 4096), [ids])) for n in (1000, 100_000))
    assert small == large


def test_a_dynamic_size_counts_at_its_bound():
    fixed, dynamic = (
        seconds(build.elementwise(Op.EXP, given(0, rows, 4096)))
        for rows in (2048, symbol("rows", 1, 2048))
    )
    assert fixed == dynamic


def test_rates_need_no_target():
    rates = Rates(1e-6, 1e12, 1e13, 1e14, 1e10, 1e10, 1e10, 1e10)
    (call,) = fuse([product(4096, 4096, 4096)], H100).calls
    assert seconds_of(call, rates) == pytest.approx(2**37 / 1e14, 0.05)
