"""`snuggrad plan` for fine-tunes, on cards that are named."""

import json

import pytest

from snuggrad.cli.model_job import ModelJob
from snuggrad.core.named_targets import NAMED

SMALL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "torch_dtype": "bfloat16",
}
LAYER, TABLES = 4 * 256 * 256 + 3 * 256 * 512, 2 * 256 * 256  # weights
ADAPTERS = 4 * (256 + 256) + 3 * (256 + 512)  # for each unit of rank


@pytest.fixture
def plan(command, tmp_path):
    def run(*options, config=SMALL):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status, text, log = command("plan", tmp_path, *options)
        return status, json.loads(text) if "--json" in options else text, log

    return run


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ("--train", 12 * (LAYER + TABLES)),
        ("--train --state-dtype bfloat16", 8 * (LAYER + TABLES)),
        ("--state-dtype int8", 6 * (LAYER + TABLES)),
        ("--lora 8", 2 * (LAYER + TABLES) + 12 * 8 * ADAPTERS),
        ("--train --lora 8 --quantize int4", (5 * LAYER + 8.5 * TABLES) / 8 + 12 * 8 * ADAPTERS),
        ("--train --quantize int8", 8.5 / 8 * (LAYER + TABLES)),
    ],
)
def test_the_state_of_each_kind_of_fine_tune(plan, options, state):
    status, found, log = plan(*options.split(), "--target", "rtx3060", "--json")
    assert (status, found["device"]) == (0, "NVIDIA RTX 3060")
    assert found["state_bytes"] == pytest.approx(state, rel=0.04)
    assert found["budget_bytes"] == NAMED["rtx3060"].memory_bytes
    assert found["seconds"] > 0 and "Planning a batch of 1" in log
    assert ("only the norms" in log) == (options == "--train --quantize int8")
    status, refused, _ = plan(*options.split(), "--memory", "1kB", "--json")
    assert (status, refused["fits"], refused["largest_batch"]) == (1, False, 0)
    assert refused.keys() == found.keys()
    assert 0.95 * found["state_bytes"] < refused["state_bytes"] <= found["state_bytes"]


def test_state_that_cannot_fit_is_refused_without_a_plan(plan, monkeypatch):
    monkeypatch.delattr(ModelJob, "plan")
    wide = SMALL | {"hidden_size": 16384, "intermediate_size": 16384}
    status, text, _ = plan("--train", "--target", "t4", config=wide)
    assert status == 1
    assert "NVIDIA T4" in text and "7.55 GB of weights" in text and "--offload would" in text
    assert "--offload-to FOLDER would" in plan("--memory", "1kB", "--offload")[1]


def test_offloading_fits_what_was_refused(plan, tmp_path):
    job = "--train", "--target", "rtx4090", "--memory", "4MB", "--json"
    assert plan(*job)[0] == 1
    status, found, _ = plan(*job, "--offload")
    assert status == 0 and found["peak_bytes"] <= 4e6
    assert found["host_bytes"] > 5e6 and found["fetched_bytes"] > 2e6  # the weights, at least


def test_an_unknown_card_lists_the_known(plan):
    assert "rtx4090" in plan("--target", "rtx4091")[0]
