"""Offloaded tensors that are converted, edited, idle, or larger than the device."""

import shutil

import numpy as np
import pytest
from helpers import only_free, sample

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.core.errors import InputError
from snuggrad.planning.offload import search

WIDTH, DEPTH, LIMIT = 128, 16, 700_000  # the weights take 1 MB


def network(offload=False, seed=0):
    """Only its creation is told of `offload`, as with a loader's argument."""
    with sg.config(offload=offload):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))
        model.load_state_dict(weights(seed))
    return model


def weights(seed):
    return {f"{n}.weight": sample(WIDTH, WIDTH, seed=seed + n) / 8 for n in range(DEPTH)}


def scaled(model):
    with sg.no_grad():
        for x in model.parameters():
            x *= 0.5


def stepped_without_jit(model):
    model(sg.ones((2, WIDTH))).sum().backward()
    optim.SGD(model.parameters(), 1e-4).step()


@pytest.mark.long("opencl")
@pytest.mark.parametrize(
    "change",
    [
        scaled,
        stepped_without_jit,
        lambda model: model.to(sg.float16).to(sg.float32),
        lambda model: model.load_state_dict(weights(50)),
    ],
)
def test_weights_may_still_be_offloaded_after_a_change(offload, change):
    def results(offload):
        model, x = network(offload), sg.asarray(sample(2, WIDTH))
        forward = sg.jit(sg.no_grad()(model))
        before = forward(x).numpy()
        change(model)
        return before, sg.jit(sg.no_grad()(model))(x).numpy(), forward(x).numpy()

    expected = results(False)
    with only_free(LIMIT):
        np.testing.assert_array_equal(results(offload), expected)


def test_two_functions_that_each_fill_the_device_take_turns(offload):
    def results(offload):
        wide = sg.jit(sg.no_grad()(network(offload, 1)))
        other = sg.jit(sg.no_grad()(network(offload, 2)))
        few, many = (sg.asarray(sample(rows, WIDTH)) for rows in (1, 300))
        found = [other(few).numpy()]
        assert wide.plan(many).fits
        for _ in range(3):
            found += [wide(many).numpy()[:1], other(few).numpy()]
        return found

    expected = results(False)
    with only_free(LIMIT):
        np.testing.assert_array_equal(results(offload), expected)


def test_an_idle_tensor_that_is_shared_stays(tmp_path):
    with sg.config(device="cpu"), only_free(LIMIT):
        with sg.config(offload=tmp_path):
            sg.realize(shared := sg.ones(40_000) * 2, idle := sg.ones(40_000) * 3)
        view = np.from_dlpack(shared)
        assert (sg.ones(120_000) * 2).numpy()[-1] == 2  # for which `idle` must leave
        view[-1] = 5
        assert (shared.numpy()[-1], idle.numpy()[-1]) == (5, 3)


@pytest.mark.long("opencl")
@pytest.mark.parametrize("make_optimizer", [lambda x: optim.SGD(x, 0.1), optim.AdamW])
def test_a_table_that_is_larger_than_the_device_trains(offload, make_optimizer):
    def trained():
        table = nn.Embedding(4096, 64)
        table.load_state_dict({"weight": sample(4096, 64)})
        optimizer = make_optimizer(table.parameters())

        @sg.jit
        def step(ids):
            table(ids).square().sum().backward()
            optimizer.step()

        for ids in [5, 4095, 5, 0], [7, 7, 7, 5]:
            step(sg.asarray(ids))
        with pytest.raises(IndexError):
            step(sg.asarray([1, 2, 3, 4096]))
        return table.weight.numpy()

    expected = trained()
    with only_free(LIMIT), sg.config(offload=offload), pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "HOST_SHARES", (0,))
        np.testing.assert_array_equal(trained(), expected)


@pytest.mark.long("opencl")
@pytest.mark.parametrize(
    "key",
    [0, -1, np.s_[10:40:7], np.s_[40:10:-3, 5::9], np.s_[:, 3], [9, -2, 4000], ([3, 8], [1, 1])],
    ids=str,
)
def test_a_small_write_to_a_tensor_that_is_larger_than_the_device(offload, key):
    expected = (
        sample(4096, 4, 16) if isinstance(key, tuple) and key[0] == [3, 8] else sample(4096, 64)
    )
    values = sample(*expected[key].shape, seed=1)
    with only_free(LIMIT), sg.config(offload=offload):
        x = sg.asarray(expected)
        x[key] = sg.asarray(values)
        expected[key] = values
        np.testing.assert_array_equal(x.numpy(), expected)


def test_work_that_needs_a_whole_tensor_says_that_offloading_is_on(offload):
    with only_free(LIMIT), sg.config(offload=offload):
        x = sg.asarray(data := sample(512, 512))
        with pytest.raises(sg.OutOfMemoryError, match="Offloading is on"):
            x.T.numpy()
        np.testing.assert_array_equal(x.numpy(), data)


@pytest.mark.peers
def test_fetching_rows_changes_no_bit_of_a_tied_embedding(tmp_path):
    def trained(**options):
        model = sg.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", sg.float32)
        optimizer, ids = optim.SGD(model.parameters(), 1e3), sg.asarray(np.arange(128)[None] * 7)

        @sg.jit(**options)
        def step(ids):
            model.loss(ids, ids).backward()
            optimizer.step()

        step(ids)
        return model.state_dict()["lm_head.weight"].numpy(), step.plan(ids)

    with sg.config(device="cpu", deterministic=True):
        ours, plan = trained(memory="250MB", offload=tmp_path)
        assert "fetch rows" in plan.kernels
        assert np.array_equal(ours, trained()[0])


def test_the_scratch_folder_may_be_removed(tmp_path):
    with sg.config(device="cpu"), only_free(LIMIT):
        forward = sg.jit(sg.no_grad()(network(tmp_path / "scratch")))
        first = forward(sg.ones((1, WIDTH))).numpy()
        shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
        np.testing.assert_allclose(forward(sg.ones((2, WIDTH))).numpy()[:1], first, 1e-3, 1e-3)


@pytest.mark.parametrize("word", ["cpu", "disk"])
def test_other_tools_words_are_not_taken_for_folders(word):
    with pytest.raises(InputError, match="true for the host, a folder's path"):
        sg.jit(abs, offload=word)
