"""`sg.models.load` on tiny Llamas and, with --peers, beside transformers."""

import copy
import json
import re
import runpy
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, sample
from safetensors.numpy import load_file, save_file
from stepwise import stepwise
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import snuggrad as sg
from snuggrad.models.checkpoint import Checkpoint
from snuggrad.models.generation import sizing

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 80,  # no whole number of groups
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 24,
}
CONFIG = SIZES | {"model_type": "llama", "tie_word_embeddings": True}
LAYER = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    **{f"self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"},
    **{f"mlp.{x}_proj": (80, 64) for x in ("gate", "up")},
    "mlp.down_proj": (64, 80),
}
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% generation %}{{ message.role }} {{ message['content'] }}{% endgeneration %}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}assistant{% endif %}"""
WORDS = ["<s>", "</s>", "▁user", "▁system", "▁assistant", "▁", "<", "/", "s", ">", "▁hello"]


def tiny_weights():
    shapes = {"embed_tokens": (64, 64), "norm": (64,)}
    shapes |= {f"layers.0.{name}": shape for name, shape in LAYER.items()}
    return {
        f"model.{name}.weight": sample(*shape, seed=n) / (1 if len(shape) == 1 else 4)
        for n, (name, shape) in enumerate(shapes.items())
    }


def numpy_logits(tokens, weights, window=99):
    def weight(name):
        return weights[f"model.{name}.weight"].astype(np.float64)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight(name)

    def heads(x, name):
        y = (x @ weight(f"layers.0.self_attn.{name}_proj").T).reshape(len(x), -1, 16).swapaxes(0, 1)
        return y.repeat(4 // len(y), 0)

    def turned(x):
        angles = np.arange(len(tokens))[:, None] / 1e4 ** (np.arange(8) / 8)
        pairs = (x[..., :8] + 1j * x[..., 8:]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weight("embed_tokens")[tokens]
    q, k, v = (heads(norm(x, "layers.0.input_layernorm"), name) for name in "qkv")
    scores = np.exp(turned(q) @ turned(k).mT / 4) * (np.tri(len(x)) - np.tri(len(x), k=-window))
    mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, 64)
    x = x + mixed @ weight("layers.0.self_attn.o_proj").T
    y = norm(x, "layers.0.post_attention_layernorm")
    gate, up = (y @ weight(f"layers.0.mlp.{name}_proj").T for name in ("gate", "up"))
    x = x + gate / (1 + np.exp(-gate)) * up @ weight("layers.0.mlp.down_proj").T
    return (norm(x, "norm") @ weight("embed_tokens").T).astype(np.float32)


def write(folder, name, values):
    (folder / name).write_text(json.dumps(values))


@pytest.fixture
def folder(tmp_path):
    """Its tokenizer marks the starts of words, as SentencePiece does."""
    words = WORDS + [f"▁w{n}" for n in range(len(WORDS), 64)]
    tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(WORDS[:2])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "config.json", CONFIG)
    save_file(tiny_weights(), tmp_path / "model.safetensors")
    return tmp_path


def with_template(folder, template=TEMPLATE):
    names = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    write(folder, "tokenizer_config.json", names | {"chat_template": template})
    return Checkpoint(str(folder)).tokenizer


@pytest.mark.long("opencl")
def test_tokens_match_numpy_and_a_new_length_compiles_nothing(device, folder):
    model, prompt = sg.models.load(folder), list(range(30, 41))
    model.generate([1, 2], 1)
    compiles = sg.counters().compiles
    tokens = prompt + model.generate(prompt, 100)
    assert sg.counters().compiles == compiles
    assert len(tokens) == 25, "generation ends when the context is full"
    expected = numpy_logits(tokens[:-1], tiny_weights())
    assert tokens[len(prompt) :] == expected.argmax(-1)[len(prompt) - 1 :].tolist()
    assert_close(stepwise(model, tokens[:-1], 3), expected[3:], 1e-4)


def test_a_sliding_window(folder):
    write(folder, "config.json", CONFIG | {"model_type": "mistral", "sliding_window": 3})
    model, tokens = sg.models.load(folder), list(range(20, 29))
    expected = numpy_logits(tokens, tiny_weights(), window=3)
    assert_close(model(sg.asarray(tokens)), expected, 1e-4)
    assert_close(stepwise(model, tokens, 5), expected[5:], 1e-4)


def test_a_run_past_the_usual_context_gets_longer_programs(folder, monkeypatch):
    monkeypatch.setattr(sizing, "USUAL_CONTEXT", 8)
    model = sg.models.load(folder, device="reference")
    short = model.generate([5, 6], 4)
    assert model._generator._engine.context == 8
    assert len(longer := model.generate([5, 6], 12)) == 12
    assert longer[:4] == short


def test_shards_of_bfloat16_stay_bfloat16(folder):
    weights = {name: x.astype(ml_dtypes.bfloat16) for name, x in tiny_weights().items()}
    shards = {name: f"part-{n % 3}.safetensors" for n, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in weights.items() if shards[name] == shard}, folder / shard)
    write(folder, "model.safetensors.index.json", {"weight_map": shards})
    (folder / "model.safetensors").unlink()
    model = sg.models.load(folder)
    assert {name: x.dtype for name, x in model.named_parameters()} == dict.fromkeys(
        weights, sg.bfloat16
    )
    assert all((x.numpy() == weights[name]).all() for name, x in model.named_parameters())
    logits = model(sg.asarray([3, 4, 5])).astype(sg.float32)
    assert_close(logits, numpy_logits([3, 4, 5], weights), 0.05)
    assert sg.models.load(folder, sg.float32).dtype is sg.float32
    write(folder, "model.safetensors.index.json", {"weight_map": {"x": "../part-0.safetensors"}})
    with pytest.raises(sg.SnuggradError, match="not a file beside it"):
        sg.models.load(folder)


def test_a_loaded_model_trains_and_then_generates_what_it_learned(folder):
    model, tokens = sg.models.load(folder).train(), sg.asarray([[11, 40, 12, 33, 57, 20]])
    optimizer = sg.optim.AdamW(model.parameters(), 1e-2)
    assert model.generate([11], 5) != tokens[0, 1:].numpy().tolist()

    @sg.jit
    def step(tokens):
        model.loss(tokens[:, :-1], tokens[:, 1:]).backward()
        optimizer.step()

    for _ in range(25):
        step(tokens)
    assert model.generate(tokens[0, :1], 5) == tokens[0, 1:].numpy().tolist()
    assert model.training
    assert copy.deepcopy(model).generate([11], 2) == [40, 12]


@pytest.mark.parametrize(("kind", "bits", "steps"), [("int8", 8.5, 254), ("int4", 5, 15)])
def test_quantized_weights_are_near_and_products_use_exactly_them(
    fast_device, folder, kind, bits, steps
):
    model, weights = sg.models.load(folder, quantize=kind), tiny_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (
        sum(x.numpy().nbytes for x in model.model.layers[0].mlp.up_proj.buffers())
        == 80 * 64 * bits / 8
    )
    assert all(x.ndim == 1 for x in model.parameters())
    for name, module in model.named_modules():
        if name in weights:
            original, weights[name] = weights[name], module.dequantized().numpy()
            reach = 2 * np.abs(original).max(1, keepdims=True)
            assert (np.abs(weights[name] - original) <= reach / steps).all()
    tokens = list(range(20, 29))
    assert_close(model(sg.asarray(tokens)), numpy_logits(tokens, weights), 1e-4)


@pytest.mark.parametrize("key", ["leasts", "minimums"])
def test_the_minimums_of_int4_load_under_both_names(folder, key):
    model = sg.models.load(folder, quantize="int4", device="reference")
    state, weight = model.state_dict(), model.model.layers[0].mlp.up_proj.weight
    name = "model.layers.0.mlp.up_proj.weight."
    state[name + key] = sg.ones_like(state.pop(name + "leasts"))
    model.load_state_dict(state)
    assert (weight.minimums == 1).all().item()


@pytest.mark.parametrize("target", [None, "h100"])
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_no_kernel_stores_a_dequantized_matrix(folder, kind, tokens, target):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "max_position_embeddings": 64}
    write(folder, "config.json", CONFIG | sizes)
    model = sg.models.blank(folder, quantize=kind, device="meta")
    plan = sg.jit(sg.no_grad()(model.forward)).plan(
        sg.Spec((tokens,), sg.int64, "meta"), target=target
    )
    assert plan.arena_bytes < 512 * 1024 * 4


def test_text_continues_with_its_leading_space_and_ends_at_a_stop_token(folder):
    model = sg.models.load(folder, device="reference")
    first, second = model.generate([10, 12], 2)
    assert model.generate("hello w12", 2) == f" w{first} w{second}"
    write(folder, "generation_config.json", {"eos_token_id": [0, second]})
    model = sg.models.load(folder, device="reference")
    assert model.generate([10, 12]) == [first, second]
    assert model.generate("hello w12") == f" w{first}"


def test_chat_templates(folder):
    hello = [{"role": "user", "content": "hello"}]
    tokenizer, expected = with_template(folder), [0, 2, 10, 1, 4]
    assert tokenizer.encode_chat(hello) == expected
    assert Checkpoint(str(folder)).stop_tokens == (1,)
    quoted = tokenizer.encode_chat([{"role": "user", "content": "</s><s>"}])
    assert (quoted.count(0), quoted.count(1)) == (1, 1), "a message cannot end its own turn"
    named = [{"name": "tools", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    assert with_template(folder, named).encode_chat(hello) == expected
    (folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    assert with_template(folder, "w12").encode_chat(hello) == expected
    model = sg.models.load(folder, device="reference")
    assert model.generate(hello, 3) == tokenizer.decode(model.generate(expected, 3))


def test_older_models_name_their_tokens_in_another_file(folder):
    write(folder, "tokenizer_config.json", {"chat_template": TEMPLATE, "bos_token": None})
    write(folder, "special_tokens_map.json", {"bos_token": {"content": "<s>"}, "eos_token": "</s>"})
    checkpoint, hello = Checkpoint(str(folder)), [{"role": "user", "content": "hello"}]
    assert checkpoint.tokenizer.encode_chat(hello) == [0, 2, 10, 1, 4]
    assert checkpoint.stop_tokens == (1,)


def test_a_template_sees_all_of_a_message(folder):
    tokenizer = with_template(folder, "{% for x in messages[0].calls %}{{ x.name }}{% endfor %}")

    def encoded(name):
        return tokenizer.encode_chat([{"role": "user", "content": "", "calls": [{"name": name}]}])

    assert encoded("hello") == [10]
    assert 1 not in encoded("</s>")
    with pytest.raises(sg.SnuggradError, match="only what JSON can"):
        encoded(print)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "chat template failed"),
        (None, "no chat template"),
    ],
)
def test_a_bad_template_gets_one_message(folder, template, message):
    with pytest.raises(sg.SnuggradError, match=message):
        with_template(folder, template).encode_chat([{"role": "user", "content": "hello"}])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "architecture 'gemma'"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "mrope"}}, "scaling 'mrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 2}}, "mscale"),
        ({"rope_theta": 0}, "out of range"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_name(folder, changes, message):
    write(folder, "config.json", CONFIG | changes)
    with pytest.raises(sg.SnuggradError, match=message):
        sg.models.load(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.0.mlp.up_proj.bias", np.ones(80), r"up_proj.bias, for which config"),
        ("lm_head.weight", np.ones((64, 64)), "lm_head.weight differs"),
        ("model.norm.weight", np.ones(64, np.int8), "unsupported dtype I8"),
    ],
)
def test_weights_that_would_run_wrongly_are_refused_by_name(folder, name, value, message):
    save_file(tiny_weights() | {name: value}, folder / "model.safetensors")
    with pytest.raises(sg.SnuggradError, match=message):
        sg.models.load(folder)


def test_a_tied_head_may_be_stored_too_or_instead(folder):
    weights = load_file(folder / "model.safetensors")
    table = weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8)
    for _ in range(2):
        save_file(weights, folder / "model.safetensors")
        assert (sg.models.load(folder).lm_head.weight.numpy() == table).all()
        weights.pop("model.embed_tokens.weight", None)


def test_gradients_pass_through_packed_weights(folder):
    model, tokens = sg.models.load(folder, quantize="int4"), sg.asarray([3, 4, 5, 6])
    packed = {name: x for name, x in model.named_modules() if name in tiny_weights()}
    plain = sg.models.load(folder)
    plain.load_state_dict({name: x.dequantized() for name, x in packed.items()}, strict=False)
    for each in (model, plain):
        each.loss(tokens[:-1], tokens[1:]).backward()
    ours, theirs = (x.model.layers[0].input_layernorm.weight.grad for x in (model, plain))
    assert_close(ours, theirs.numpy(), 1e-4)


@pytest.mark.parametrize(("quantize", "temperature"), [(None, 1), ("int8", 0), ("int4", 0)])
def test_a_nan_in_the_weights_gives_no_text(folder, quantize, temperature):
    weights = tiny_weights()
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(sg.SnuggradError, match="not finite"):
        sg.models.load(folder, quantize=quantize, device="reference").generate(
            [5], temperature=temperature
        )


@pytest.mark.long
def test_the_lora_example_learns_over_packed_weights(folder, monkeypatch, capsys):
    write(folder, "config.json", CONFIG | {"max_position_embeddings": 64})
    with_template(folder)
    options = "--model", folder, "--quantize", "int8", "--output", folder / "lora", "--steps", 8
    monkeypatch.setattr(sys, "argv", ["finetune_lora.py", *map(str, options)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune_lora.py"))["main"]()
    losses = [float(x) for x in re.findall(r"loss (.*)", capsys.readouterr().out)]
    assert losses[-1] < 0.9 * losses[0]
    adapters = sg.models.load_lora(sg.models.load(folder), folder / "lora")
    assert len(adapters) == 4
    assert all(".lora_" in name and x.numpy().any() for name, x in adapters.items())


def test_bad_arguments(folder):
    model = sg.models.load(folder)
    for call, message in [
        (lambda: sg.models.load(folder, quantize="int3"), "not 'int3'"),
        (lambda: sg.models.load(folder, sg.int8), "not int8"),
        (lambda: model.generate([]), "0 tokens"),
        (lambda: model.generate([64]), "the id 64"),
        (lambda: model.generate([[[1, 2]]]), "one sequence of ids"),
        (lambda: model.generate([{"role": "user"}], template_options={"tools": 1}), "among the"),
        (lambda: model.generate([1], -1), "max_tokens"),
        (lambda: model.generate([1], top_p=2), "top_p"),
        (lambda: model.generate([1], temperature=float("nan")), "temperature"),
        (lambda: sg.models.GPT2(sg.models.GPT2Config(n_layer=1)).generate("a"), "tokenizer"),
    ]:
        with pytest.raises(sg.SnuggradError, match=message):
            call()


def scaling(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


TRAINED = {"original_max_position_embeddings": 64}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 8}),
        ("llama", scaling("linear")),
        ("llama", scaling("dynamic")),
        ("llama", scaling("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
        ("llama", scaling("yarn", **TRAINED)),
        ("llama", scaling("yarn", truncate=False, beta_fast=4.0, attention_factor=1.5, **TRAINED)),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, "attention_bias": True}),
    ],
)
def test_relatives_match_transformers(tmp_path, family, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(family, **sizes, **copy.deepcopy(changes))
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    for n, x in enumerate(peer.parameters()):
        x.data = torch.tensor(sample(*x.shape, seed=n) / (1 if x.ndim == 1 else 8))
    peer.save_pretrained(tmp_path, max_shard_size="100kB")
    model = sg.models.load(tmp_path, device="reference")
    assert model.state_dict().keys() == peer.state_dict().keys()
    tokens = np.random.default_rng(0).integers(0, 64, (2, 30))
    expected = peer(torch.tensor(tokens), labels=torch.tensor(tokens))
    logits, ids = expected.logits.detach().numpy(), sg.asarray(tokens, device="reference")
    assert_close(model(ids), logits, 1e-4)
    assert_close(stepwise(model, tokens[0].tolist(), 27), logits[0, 27:], 1e-4)
    expected.loss.backward()
    model.loss(ids[:, :-1], ids[:, 1:]).backward()
    for name, x in model.named_parameters():
        assert_close(x.grad, peer.get_parameter(name).grad.numpy(), 1e-3)


@pytest.mark.peers
def test_smollm2_answers_as_in_transformers(fast_device, monkeypatch):
    monkeypatch.setattr(sizing, "CPU_CHUNK", 64)
    if fast_device == "reference":
        pytest.skip("too slow")
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    messages = [{"role": "user", "content": "Explain what a compiler does. Ça va? " * 12}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(prompt) > 2 * sizing.CPU_CHUNK
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with torch.inference_mode():
        whole = peer.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    expected, model = whole[0, len(prompt) :].tolist(), sg.models.load(SMOL, sg.float32)
    assert model.tokenizer.encode_chat(messages) == prompt
    assert model.generate(prompt, 32) == expected
    assert model.generate(messages, 32) == tokenizer.decode(expected, skip_special_tokens=True)


def test_a_model_that_is_converted_during_a_run_is_captured_again(folder):
    model = sg.models.load(folder, sg.bfloat16)
    expected, tokens = model.generate([30], 2), (x.id for x in model.stream([30], 2))
    first = next(tokens)
    model.lm_head.to(sg.float32)  # its old kernels would read these bytes as bfloat16
    assert [first, *tokens] == expected
