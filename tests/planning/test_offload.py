"""`offload`: models that do not fit are made, trained, read, saved and resumed."""

import contextlib
import dataclasses
import errno
import functools
import gc
import json
import os
import pickle
import re
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
from helpers import assert_close, needs_fork, only_free, run_python, sample
from hostile_transfers import make_hostile

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core import signals
from snuggrad.core.errors import DeviceError, IndexingError, InputError
from snuggrad.core.rates import nominal_rates
from snuggrad.core.settings import settings
from snuggrad.core.system import KILL_SIGNAL, move_at
from snuggrad.engine import offloading
from snuggrad.engine.realize import buffer_of
from snuggrad.nn import functional as F
from snuggrad.planning.offload import search
from snuggrad.runtime import extents
from snuggrad.runtime.offloaded import Offloaded
from snuggrad.runtime.registry import get_device

WIDTH, VOCABULARY, TOKENS = 128, 2048, 32
BUDGET = 2_600_000  # state takes 4.7 MB, and the embedding's update alone would take 4.2


class Trainer:
    def __init__(self, clips=False, state_dtype=None, depth=8, **options):
        sg.random.seed(0)
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        layers = [x for _ in range(depth) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        self.model = nn.Sequential(self.table, *layers, nn.Dropout(0.1))
        self.optimizer = optim.AdamW(self.model.parameters(), 1e-2, state_dtype=state_dtype)
        self.clips = clips
        self.step = sg.jit(self._step, **options)
        self.accumulate = sg.jit(self._accumulate, **options)

    def _accumulate(self, tokens):
        loss = F.cross_entropy(self.model(tokens), tokens % WIDTH)
        loss.backward()
        return loss

    def _step(self, tokens):
        loss = self._accumulate(tokens)
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        return loss

    def weights(self):
        return [x.numpy() for x in self.model.parameters()]


def batch(number):
    return sg.asarray(np.random.default_rng(number).integers(0, VOCABULARY, TOKENS))


def is_offloaded(tensor):
    return isinstance(buffer_of(tensor._node), Offloaded)


def assert_same(ours, theirs):
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.long("opencl")
def test_training_changes_no_bit_and_keeps_its_budget(offload, monkeypatch):
    plain = Trainer()
    expected = [plain.step(batch(n)).item() for n in range(3)], plain.weights()
    del plain
    make_hostile(monkeypatch, 1 << 14)
    monkeypatch.setattr(search, "HOST_SHARES", (0,))
    with only_free(BUDGET + 200_000):
        trainer = Trainer(memory=BUDGET, offload=offload)
        plan = trainer.step.plan(batch(0))
        assert [trainer.step(batch(n)).item() for n in range(3)] == expected[0]
        assert_same(trainer.weights(), expected[1])
    assert plan.peak_bytes <= BUDGET < plan.host_bytes + plan.disk_bytes
    assert is_offloaded(trainer.table.weight) and trainer.table.weight.device == get_device().name


@pytest.fixture
def slow_bus(compiled, monkeypatch):
    if compiled == "cpu":
        pytest.skip("it has no bus")
    slow = dataclasses.replace(nominal_rates(get_device().target), upload=1e8, download=1e8)
    monkeypatch.setattr("snuggrad.search.rates.rates_of", lambda *_: slow)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_the_host_takes_transposed_gradients(slow_bus, monkeypatch, state_dtype):
    def trained(**options):
        sg.random.seed(0)
        sizes = [(256, 512), (512, 256)] * 4
        model = nn.Sequential(*(nn.Linear(*x, bias=False) for x in sizes))
        optimizer = optim.AdamW(model.parameters(), state_dtype=state_dtype)

        @sg.jit(**options)
        def step(x):
            with sg.autocast(sg.bfloat16):
                model(x).square().mean().backward()
            optimizer.step()

        step(x := sg.random.normal((32, 256)))
        return step.plan(x).host_updates, sg.concat([x.reshape(-1) for x in model.parameters()])

    make_hostile(monkeypatch, 1 << 10)  # so that the blocks' offsets leave the device too
    host_updates, weights = trained(memory="3MB", offload=True)
    assert host_updates > 2
    assert_close(weights.numpy(), trained()[1].numpy())


@pytest.mark.parametrize(("clips", "state_dtype"), [(True, None), (False, "int8")])
@pytest.mark.long("int8")
def test_updates_run_on_the_host_where_the_bus_is_slow(slow_bus, monkeypatch, clips, state_dtype):
    plain = Trainer(clips, state_dtype, depth=2)
    expected = [plain.step(batch(n)).item() for n in range(3)]
    make_hostile(monkeypatch, 1 << 10)  # a scalar's block may take half of that
    trainer = Trainer(clips, state_dtype, depth=2, memory="1.5MB", offload=True)
    assert trainer.step.plan(batch(0)).host_updates > 0
    assert_close(
        np.float32([trainer.step(batch(n)).item() for n in range(3)]), np.float32(expected)
    )
    for ours, theirs in zip(trainer.weights(), plain.weights(), strict=True):
        assert_close(ours, theirs)


def test_clipping_and_accumulation(tmp_path):
    def trained(**options):
        trainer = Trainer(clips=True, **options)
        for n in range(2):
            trainer.accumulate(batch(n))
            trainer.step(batch(n + 2))
        return trainer.weights()

    expected = trained()
    with only_free(BUDGET + 400_000):
        assert_same(trained(memory=BUDGET, offload=tmp_path), expected)


def test_a_model_larger_than_the_device_is_made_stepped_saved_and_resumed(tmp_path):
    """With the setting alone, and partly without jit."""

    def run(path):
        first = Trainer()
        first.step(batch(0))
        first._step(batch(1))
        saved = {"model": first.model.state_dict(), "optimizer": first.optimizer.state_dict()}
        first.step(batch(2))  # which must leave the snapshot alone
        sg.save(saved, path)
        del first, saved
        gc.collect()
        second, loaded = Trainer(), sg.load(path)
        second.model.load_state_dict(loaded["model"])
        second.optimizer.load_state_dict(loaded["optimizer"])
        second.step(batch(3))
        weight = second.table.weight.detach()
        return [
            *second.weights(),
            weight[5:9].numpy(),
            weight[batch(0)].numpy(),
            weight.max().item(),
        ]

    expected = run(tmp_path / "plain")
    with sg.config(offload=tmp_path, deterministic=True), only_free(4_000_000):
        assert_same(run(tmp_path / "offloaded"), expected)
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "offloaded").read_bytes()


def test_a_lookup_moves_only_its_rows_and_still_finds_a_bad_index(offload, monkeypatch):
    monkeypatch.setattr("snuggrad.runtime.offloaded.ROWS_BYTES", 3 * 4 * WIDTH)
    table = sg.asarray(values := sample(VOCABULARY, WIDTH))
    dynamic = {"ids": {0: sg.Dim("count", max=TOKENS)}}
    look_up = sg.jit(lambda ids: table[ids] * 2, memory="200kB", offload=offload, dynamic=dynamic)
    for ids in ([3, 2047, 3, -1], [], [7]):
        actual = look_up(sg.asarray(np.array(ids, np.int64)))
        np.testing.assert_array_equal(actual.numpy(), values[ids] * 2)
    plan = look_up.plan(batch(0))
    assert "fetch rows" in plan.kernels and plan.fetched_bytes == 0 and is_offloaded(table)
    with pytest.raises(IndexingError):
        look_up(sg.asarray([VOCABULARY])).numpy()


def test_a_bad_label_changes_no_offloaded_state(tmp_path):
    trainer = Trainer(memory=BUDGET, offload=tmp_path)
    trainer.step(batch(0))
    before = trainer.weights()
    with pytest.raises(IndexingError, match="changed nothing"):
        trainer.step(batch(0) + VOCABULARY)
    assert_same(trainer.weights(), before)


def products(count=8, **options):
    weights = [sg.asarray(sample(WIDTH, WIDTH, seed=n)) for n in range(count)]

    def step(x):
        for weight in weights:
            x = sg.tanh(x @ weight)
        for weight in weights:
            weight += x.mean()
        return x

    return weights, sg.jit(step, **options), sg.asarray(sample(4, WIDTH))


def test_other_uses_bring_a_tensor_back_and_a_shared_one_stays(tmp_path):
    weights, step, x = products(memory="300kB", offload=tmp_path)
    twins, plain, _ = products()
    assert_same([step(x).numpy()], [plain(x).numpy()])
    away = next(n for n, weight in enumerate(weights) if is_offloaded(weight))
    shared = np.from_dlpack(weights[away])
    assert_same([step(x).numpy(), shared], [plain(x).numpy(), twins[away].numpy()])
    assert not is_offloaded(weights[away])
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(weights))[-1].numpy(), twins[-1].numpy()
    )
    assert_close(sg.jit(lambda: sum(weights))(), sum(x.numpy() for x in twins))


def test_a_refusal_names_the_switch_and_no_smaller_batch_when_state_is_too_large(offload):
    _, step, x = products(memory="300kB")
    with pytest.raises(sg.OutOfMemoryError, match="offload=") as refusal:
        step(x)
    assert "batch" not in str(refusal.value)
    with pytest.raises(sg.OutOfMemoryError) as refusal:
        products(memory="1kB", offload=offload)[1].plan(x)
    least = refusal.value.required_bytes
    assert "offload=" not in str(refusal.value) and least < 150_000
    assert products(memory=least, offload=offload)[1].plan(x).peak_bytes <= least


def test_the_host_and_the_disk_have_budgets(compiled, tmp_path):
    if compiled == "cpu":
        pytest.skip("its memory is the host's")
    memory = {compiled: "200kB", "cpu": "200kB"}
    weights, step, x = products(memory=memory, offload=True)
    with pytest.raises(
        sg.OutOfMemoryError, match=r"to the host, which has a budget of 200.* folder"
    ):
        step(x)
    with pytest.raises(sg.OutOfMemoryError, match="to the disk, which has a budget of 100"):
        products(memory=memory | {"disk": "100kB"}, offload=tmp_path)[1](x)
    with (
        only_free(200_000, "cpu"),
        pytest.raises(sg.OutOfMemoryError, match="host, which has left"),
    ):
        products(memory="200kB", offload=True)[1](x)
    with pytest.raises(InputError, match="names disk"):
        products(memory=memory | {"disk": "1GB"}, offload=True)[1](x)
    assert not any(map(is_offloaded, weights))
    before = sg.memory.stats("cpu").used_bytes
    weights, step, _ = products(memory=memory, offload=tmp_path)
    assert_same([step(x).numpy()], [products()[1](x).numpy()])
    plan = step.plan(x)
    assert (
        sg.memory.stats("cpu").used_bytes - before == plan.host_bytes <= 200_000 < plan.disk_bytes
    )


def test_a_failure_to_pin_or_to_claim_disk_changes_nothing(offload, monkeypatch):
    def refuse(*_):
        raise MemoryError("No pages.") if offload is True else OSError(errno.ENOSPC, "No space")

    weights, step, x = products(memory="300kB", offload=offload)
    before = [weight.numpy() for weight in weights]
    with monkeypatch.context() as patch:
        patch.setattr(
            *((get_device(), "allocate_pinned") if offload is True else (extents, "claim_space")),
            refuse,
        )
        with pytest.raises(sg.OutOfMemoryError, match=r"cannot pin|disk of .* No space"):
            step(x)
    assert_same([weight.numpy() for weight in weights], before)
    assert_same([step(x).numpy()], [products()[1](x).numpy()])


def disk_that_fails(in_writes):
    def move(file, start, data, is_write):
        if is_write == in_writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return move_at(file, start, data, is_write)

    return move


def test_a_disk_that_fails_in_a_step_raises_and_leaves_no_wrong_value(tmp_path, monkeypatch):
    weights, step, x = products(memory="300kB", offload=tmp_path)
    step(x)
    before = [weight.numpy() for weight in weights]
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="cannot be read"):
        patch.setattr(extents, "move_at", disk_that_fails(in_writes=False))
        step(x)
    assert_same([weight.numpy() for weight in weights], before)  # nothing had been written yet
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="No space left"):
        patch.setattr(extents, "move_at", disk_that_fails(in_writes=True))
        step(x)
    for use in (*(weight.numpy for weight in weights), (weights[0] + 1).numpy, lambda: step(x)):
        with pytest.raises(DeviceError, match="stopped halfway"):
            use()
    nn.module.overwrite(zip(weights, before, strict=True))
    assert np.isfinite(step(x).numpy()).all()


def test_a_failed_store_spoils_state_that_a_region_wrote(tmp_path, monkeypatch):
    weights, _, _ = products()

    @sg.jit(memory="300kB", offload=tmp_path)
    def step(flag):
        for weight in weights:
            weight[...] = sg.cond(flag, lambda x: x + 1, lambda x: x * 2, weight)

    step(flag := sg.asarray(True))
    monkeypatch.setattr(extents, "move_at", disk_that_fails(in_writes=True))
    with pytest.raises(DeviceError, match="cannot be written"):
        step(flag)
    with pytest.raises(DeviceError, match="stopped halfway"):
        weights[0].numpy()


@pytest.mark.parametrize("seems_stuck", [False, True])
def test_repeated_signals_never_see_half_a_step(tmp_path, monkeypatch, seems_stuck):
    weights, step, x = products(memory="300kB", offload=tmp_path)
    step(x)
    seen, write, has_stored = [], extents.move_at, threading.Event()

    def signalling(*arguments):
        if arguments[-1] and not has_stored.is_set():
            has_stored.set()
            for _ in range(4):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(0.02)
        return write(*arguments)

    def save(*_):
        with contextlib.suppress(DeviceError):
            seen.append([weight.numpy() for weight in weights])

    monkeypatch.setattr(signals, "PATIENCE", 0)
    monkeypatch.setattr(signals, "LONG_PATIENCE", 0 if seems_stuck else 600)
    monkeypatch.setattr(extents, "move_at", signalling)
    before = signal.signal(signal.SIGTERM, save)
    try:
        step(x)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen or seems_stuck
    for values in seen:
        assert_same(values, [weight.numpy() for weight in weights])


def test_programs_share_their_room_on_disk_and_a_new_batch_keeps_the_arena(tmp_path, monkeypatch):
    weights, _, _ = products(4)
    gradients = sg.jit(sg.grad(chain_sum), memory="500kB", offload=tmp_path)
    plans = []
    for rows in (254, 255, 256):
        gradients(weights, x := sg.asarray(sample(rows, WIDTH)))
        plans.append(gradients.plan(weights, x))
    assert extents._scratch_in(tmp_path)._end <= 1.2 * max(plan.disk_bytes for plan in plans)
    monkeypatch.setattr(get_device(), "release_arenas", release := mock.Mock())
    gradients(weights, x := sg.asarray(sample(256, WIDTH)))
    assert is_offloaded(x) and not release.called


def chain_sum(weights, x):
    return functools.reduce(lambda x, weight: sg.tanh(x @ weight), weights, x).sum()


def test_the_host_gives_no_more_than_other_processes_have_left(compiled, monkeypatch):
    if compiled == "cpu":
        pytest.skip("its memory is the host's")
    for module, message in ((extents, "has only 100.* available"), (offloading, "which has left")):
        monkeypatch.setattr(module, "available_bytes", lambda: 100_000)
        _, step, x = products(memory="300kB", offload=True)
        with pytest.raises(sg.OutOfMemoryError, match=message):
            step(x)


def test_a_thread_and_an_exit_handler_go_on_after_the_main_thread(tmp_path):
    code = """
        import atexit, sys, threading
        atexit.register(lambda: print(sum(x.numpy().mean() for x in weights)))
        import snuggrad as sg
        weights = [sg.zeros((128, 128)) for _ in range(8)]

        @sg.jit(memory="200kB", offload=sys.argv[1])
        def step():
            for weight in weights:
                weight += 1

        step()
        threading.Thread(target=lambda: (threading.main_thread().join(), step())).start()
    """
    assert run_python(code, tmp_path).stdout == "16.0\n"


def test_settings_and_profiles(tmp_path):
    weights, step, x = products(memory="300kB", offload=tmp_path)
    with sg.profile(path := tmp_path / "trace.json"):
        step(x)
    fetches = [x for x in json.loads(path.read_text())["traceEvents"] if x["name"] == "fetch"]
    assert sum(x["args"]["bytes"] for x in fetches) == step.plan(x).fetched_bytes
    away = next(filter(is_offloaded, weights))
    with sg.config(offload="on"):  # which must not hide the tensor's folder
        assert settings().offload is True
        assert_same([(away * 2).numpy()], [away.numpy() * 2])


ON_DISK = """
        import os, sys, numpy as np, snuggrad as sg
        sg.memory.set_limit("1MB")
        with sg.config(offload=sys.argv[1]):
            x = sg.asarray(np.ones(1 << 20, np.float32))
"""


def test_scratch_files_go_with_a_killed_process(tmp_path):
    code = """
        print(int(x.numpy().sum()), flush=True)
        os.kill(os.getpid(), sg.core.system.KILL_SIGNAL)
    """
    result = run_python(ON_DISK + code, tmp_path, check=False)
    assert result.stdout == "1048576\n" and abs(result.returncode) == KILL_SIGNAL
    assert not list(tmp_path.iterdir())


@needs_fork
def test_scratch_files_are_refused_to_a_forked_process(tmp_path):
    code = """
        if not os.fork():
            try:
                x.numpy()
            except sg.SnuggradError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(int(x.numpy().sum()))
    """
    result = run_python(ON_DISK + code, tmp_path)
    assert "after a fork" in result.stdout and "1048576" in result.stdout


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    _, step, x = products(memory="300kB", offload=tmp_path / "file")
    with pytest.raises(InputError, match=r"Cannot offload to .*file"):
        step(x)
    with pytest.raises(InputError, match="true for the host, a folder's path"):
        sg.jit(offload=3.5)


def test_the_plan_says_what_moves_and_how_long_that_takes(tmp_path):
    with sg.config(device="meta"):
        weights = [sg.zeros((8192, 8192), dtype=sg.bfloat16) for _ in range(32)]

        def chain(x):
            for weight in weights:
                x = x @ weight
            return x

        plans = [
            sg.jit(chain, memory="2GB", offload=True).plan(
                sg.Spec((rows, 8192), sg.bfloat16), target="h100"
            )
            for rows in (1, 32768)
        ]
    plan, total = plans[0], sum(2 * x.size for x in weights)
    assert plan.state_bytes + plan.host_bytes == total and plan.state_bytes > 1.6e9
    assert (plan.fetched_bytes, plan.stored_bytes, plan.disk_bytes) == (plan.host_bytes, 0, 0)
    assert plan.seconds == pytest.approx(plan.fetched_bytes / 45e9, 0.1)
    assert [x.limited_by for x in plans] == ["fetches", "kernels"]
    assert re.search(r"GB on the host.*\n.*ms, limited by its fetches", str(plan))
    assert pickle.loads(pickle.dumps(plan)).seconds == plan.seconds
    plan.save(page := tmp_path / "plan.html")
    (section,) = json.loads(re.search(r'id="plan">(.*?)</script', page.read_text("utf-8"))[1])
    assert sum(x["nbytes"] for x in section["transfers"]) == plan.fetched_bytes
