"""LoRA and blank models."""

import json

import numpy as np
import pytest
from helpers import assert_close, sample

import snuggrad as sg
from snuggrad import nn
from snuggrad.models import add_lora, blank, load_lora, merge_lora, save_lora

LLAMA = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}


@pytest.fixture(autouse=True)
def on_reference():
    with sg.config(device="reference"):
        yield


def seeded(config, **options):
    sg.random.seed(0)
    return blank(config, **options)


def logits(model):
    return model(sg.asarray([3, 1, 4, 1, 5])).numpy()


def randomise(adapters):
    with sg.no_grad():
        for seed, x in enumerate(adapters.values()):
            x[...] = sg.asarray(sample(*x.shape, seed=seed) / 8)


def test_an_adapter_adds_its_scaled_product():
    model, x = nn.Sequential(nn.Linear(5, 3)), sample(4, 5)
    before = model(sg.asarray(x)).numpy()
    adapters = add_lora(model, rank=2, alpha=6)
    assert (model(sg.asarray(x)).numpy() == before).all()
    randomise(adapters)
    a, b = (adapters[f"0.lora_{name}.weight"].numpy() for name in "AB")
    assert_close(model(sg.asarray(x)), before + 3 * x @ a.T @ b.T, 1e-5)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize(
    ("config", "targets"),
    [
        (LLAMA, None),
        (LLAMA, ["lm_head", "self_attn.q_proj"]),  # tied to the embedding, which must not change
        (GPT2, None),
        (GPT2 | {"tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_saving_loading_and_merging_keep_the_function(tmp_path, config, targets, quantize):
    model, other = (seeded(config, quantize=quantize) for _ in range(2))
    before, adapters = logits(model), add_lora(model, 2, 5, targets)
    randomise(adapters)
    adapted = logits(model)
    assert np.abs(adapted - before).max() > 0.01
    save_lora(model, tmp_path / "lora")
    assert sg.load(tmp_path / "lora").keys() == {*adapters, "lora"}
    assert load_lora(other, tmp_path / "lora").keys() == adapters.keys()
    assert (logits(other) == adapted).all()
    merge_lora(model)
    assert_close(logits(model), adapted, 1e-4)
    plain = {name: x.shape for name, x in seeded(config).state_dict().items()}
    merged = {name: x.shape for name, x in model.state_dict().items()}
    for name in adapters:
        weight = name.partition(".lora_")[0] + ".weight"
        assert merged[weight] == plain[weight]
    assert not any("lora" in name for name in merged)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_only_the_adapters_train(quantize):
    model, tokens = seeded(LLAMA, dtype=sg.bfloat16, quantize=quantize), sg.arange(9)
    adapters = add_lora(model, 4)
    assert len(adapters) == 2 * 7
    assert {name for name, x in model.named_parameters() if x.requires_grad} == adapters.keys()
    optimizer, before = sg.optim.AdamW(model.parameters(), 1e-2), model.state_dict()

    @sg.jit
    def step():
        loss = model.loss(tokens[:-1], tokens[1:])
        loss.backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(4)]
    assert (np.diff(losses) < 0).all()
    changed = {name for name, x in model.state_dict().items() if (x != before[name]).any().item()}
    assert changed == adapters.keys()
    merge_lora(model)
    assert {x.dtype for x in model.parameters()} == {sg.bfloat16}


def test_a_layer_is_replaced_wherever_it_is_held_and_jit_sees_it():
    class Twice(nn.Module):
        def __init__(self):
            self.first = nn.Linear(4, 4)
            self.others = [{"again": self.first}]

        def forward(self, x):
            return self.others[0]["again"](self.first(x))

    model, x = Twice(), sg.asarray(sample(2, 4))
    jitted = sg.jit(sg.no_grad()(lambda x: model(x)))
    before = jitted(x).numpy()
    randomise(add_lora(model))
    assert model.first is model.others[0]["again"]
    adapted = model(x).numpy()
    assert np.abs(adapted - before).max() > 0.01
    assert_close(jitted(x), adapted, 1e-5)
    merge_lora(model)
    assert_close(jitted(x), adapted, 1e-5)


def test_dropout_reaches_only_the_adapter_and_only_in_training():
    model, x = nn.Sequential(nn.Linear(8, 8)).eval(), sg.ones((4, 8))
    before, adapters = model(x).numpy(), add_lora(model, dropout=0.5)
    assert (model.train()(x).numpy() == before).all()
    randomise(adapters)
    assert (model(x) != model(x)).any().item()
    assert (model.eval()(x) == model(x)).all().item()


def test_a_refusal_changes_nothing(tmp_path):
    for name, config in {"wide": LLAMA | {"intermediate_size": 48}, "gpt2": GPT2}.items():
        add_lora(adapted := blank(config))
        save_lora(adapted, tmp_path / name)
    model = blank(LLAMA)
    sg.save(model.state_dict(), tmp_path / "whole")
    model.held = (model.lm_head,)
    names = list(model.state_dict())
    for call, message in [
        (lambda: add_lora(model, 0), "rank must be"),
        (lambda: add_lora(model, 2.5), "rank must be"),
        (lambda: add_lora(model, alpha=float("nan")), "alpha must be"),
        (lambda: add_lora(model, dropout=1), "dropout must be"),
        (lambda: add_lora(model, targets=["q_proj", "proj"]), "called 'proj'. There are: q_proj"),
        (lambda: add_lora(model, targets=[]), "No linear layer inside"),
        (lambda: add_lora(model, targets=["q_proj", "lm_head"]), "in a tuple"),
        (lambda: add_lora(adapted), "adapters already"),
        (lambda: load_lora(adapted, tmp_path / "gpt2"), "adapters already"),
        (lambda: load_lora(model, tmp_path / "wide"), "32 inputs and 40 outputs"),
        (lambda: load_lora(model, tmp_path / "gpt2"), "no linear layer of this model"),
        (lambda: load_lora(model, tmp_path / "whole"), "not written by save_lora"),
        (lambda: save_lora(model, tmp_path / "none"), "has no adapters"),
        (lambda: merge_lora(model), "has no adapters"),
        (lambda: blank(LLAMA, sg.int8), "dtype may be"),
        (lambda: blank(LLAMA, revision="main"), "on the Hub"),
        (lambda: blank({"model_type": "bert"}), "architecture 'bert'"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            call()
    assert list(model.state_dict()) == names
    assert all(x.requires_grad for x in model.parameters())


def test_a_blank_model_needs_only_a_config_and_takes_no_memory_until_used(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"torch_dtype": "bfloat16"}))
    launches = sg.counters().launches
    model = blank(tmp_path, quantize="int4", device="cpu")
    assert (model.dtype, model.device, model.training) == (sg.bfloat16, "cpu", False)
    assert sg.counters().launches == launches


@pytest.mark.parametrize("config", [LLAMA, GPT2])
def test_a_quantised_blank_model_is_near_the_plain_one(config):
    plain = logits(seeded(config))
    assert 0 < (logits(seeded(config, quantize="int8")) - plain).std() < 0.05 * plain.std()
