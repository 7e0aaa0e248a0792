"""`offload` through each way to get a model, and through the commands."""

import json
import os

import numpy as np
import onnx
import pytest
from helpers import assert_close, only_free, sample
from onnx import helper, numpy_helper
from safetensors.numpy import save_file
from tiny_gpt2 import CONFIG, write_tiny_gpt2

import snuggrad as sg
from snuggrad.core.errors import DeviceError

WIDTH, LAYERS = 128, 12
LIMIT = 500_000  # the models have 0.8 MB of weights or more
WEIGHTS = [sample(WIDTH, WIDTH, seed=n) / 8 for n in range(LAYERS)]


@pytest.fixture
def folder(tmp_path):
    config = CONFIG | {"n_embd": 64, "n_head": 2, "n_layer": 4}
    (write_tiny_gpt2(tmp_path) / "config.json").write_text(json.dumps(config))
    shapes = [(name, x.shape) for name, x in sg.models.blank(config).named_parameters()]
    weights = {name: sample(*shape, seed=n) / 3 for n, (name, shape) in enumerate(shapes)}
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def test_a_language_model_reads_its_own_file_and_notices_a_change(folder, monkeypatch):
    monkeypatch.setattr("snuggrad.engine.offloading.free_disk_bytes", lambda _: 200_000)
    expected = sg.models.load(folder).generate([1, 2, 3], 4)
    with only_free(LIMIT):
        with pytest.raises(sg.OutOfMemoryError):
            sg.models.load(folder)
        model = sg.models.load(folder, offload=folder / "scratch")
        assert model.generate([1, 2, 3], 4) == expected
        os.utime(folder / "model.safetensors", ns=(0, 0))
        with pytest.raises(DeviceError, match=r"model\.safetensors has changed"):
            model.generate([1, 2, 3], 4)


def test_generate_takes_a_budget_and_a_folder(folder, command):
    arguments = "generate", "hi", "--model", folder, "--temperature", 0, "--max-tokens", 4, "--json"
    expected = json.loads(command(*arguments)[1])["token_ids"]
    with only_free(10 * LIMIT):  # which also puts back the limit that the command sets
        budget = "--memory", sg.memory.stats().used_bytes + LIMIT
        status, output, _ = command(*arguments, *budget, "--offload-to", folder)
        assert "--offload-to FOLDER would help" in command(*arguments, *budget)[0]
    assert not status and json.loads(output)["token_ids"] == expected


def chain(x):
    for weight in WEIGHTS:
        x = np.tanh(x @ weight)
    return x


def test_an_onnx_file(tmp_path, command):
    nodes = []
    for n in range(LAYERS):
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"y{n}"]))
        nodes.append(helper.make_node("Tanh", [f"y{n}"], [f"x{n + 1}"]))
    ports = [[helper.make_tensor_value_info(f"x{n}", 1, (4, WIDTH))] for n in (0, LAYERS)]
    weights = [numpy_helper.from_array(x, f"w{n}") for n, x in enumerate(WEIGHTS)]
    model = helper.make_model(helper.make_graph(nodes, "chain", *ports, weights))
    onnx.save(model, path := tmp_path / "chain.onnx")
    with only_free(LIMIT):
        net = sg.onnx.load(path, offload=tmp_path)
        assert_close(net(x := sample(4, WIDTH))[f"x{LAYERS}"], chain(x))
        assert net.plan(x).disk_bytes > 0
    status, output, _ = command("run", path, "--memory", "300kB", "--offload-to", tmp_path)
    assert not status, output


@pytest.mark.peers
def test_a_pytorch_module_trains(tmp_path):
    import torch

    layers = [x for _ in WEIGHTS for x in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    theirs, x = torch.nn.Sequential(*layers), sample(4, WIDTH)
    with only_free(LIMIT):
        model = sg.from_torch(theirs, (torch.tensor(x),), offload=tmp_path)
        optimizer = sg.optim.SGD(model.parameters(), 0.1)

        @sg.jit
        def step(x):
            model(x).sum().backward()
            optimizer.step()

        step(sg.asarray(x))
        actual = model(sg.asarray(x)).numpy()
    theirs(torch.tensor(x)).sum().backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    assert_close(actual, theirs(torch.tensor(x)).detach())
