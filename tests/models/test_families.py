"""Gemma 3, Phi-3 and the mixtures of experts: their files and, with --peers, their results."""

import copy
import json

import numpy as np
import pytest
from helpers import assert_close, sample
from safetensors.numpy import save_file

import snuggrad as sg
from snuggrad.models.generation.engine import Engine
from snuggrad.models.sampling import Sampling

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 3,
    "eos_token_id": None,
}
LONGROPE = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
# As transformers 4 wrote them, which is how the Hub has most.
CONFIGS = {
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"model_type": "phi3", "sliding_window": 5, "rope_scaling": None},
    "phi4": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 16,
        "rope_scaling": {"type": "longrope", **LONGROPE},
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 16,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
}
TOKENS = np.random.default_rng(0).integers(0, 64, (2, 20))
TOKENS[0, 5] = SIZES["pad_token_id"]


def config_for(family, **changes):
    return copy.deepcopy(SIZES | CONFIGS[family] | changes)


def random_weights(config):
    shapes = sg.models.blank(config, device="meta").named_parameters()
    return {
        name: sample(*x.shape, seed=n) / (1 if x.ndim == 1 else 4)
        for n, (name, x) in enumerate(shapes)
    }


def saved(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    words = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": words}))
    return folder


def one_by_one(weights, names=None):
    """Experts as the Hub stores them."""
    stored = {name: x for name, x in weights.items() if x.ndim < 3}
    for name in weights.keys() - stored.keys():
        block, projection, _ = name.rsplit(".", 2)
        for n, x in enumerate(weights[name]):
            stored[f"{block}.{n}.{names[projection] if names else projection}.weight"] = x
    return stored


def as_mixtral(weights):
    stored = one_by_one(weights, {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"})
    return {name.replace(".mlp.", ".block_sparse_moe."): x for name, x in stored.items()}


def fused(weights):
    """Experts as transformers 5 holds them."""
    stored = {name: x for name, x in weights.items() if x.ndim < 3}
    for block in {name.rsplit(".", 2)[0] for name in weights.keys() - stored.keys()}:
        gate, up, down = (weights[f"{block}.{x}_proj.weight"] for x in ("gate", "up", "down"))
        stored |= {f"{block}.gate_up_proj": np.hstack([gate, up]), f"{block}.down_proj": down}
    return stored


def assert_holds(model, weights):
    assert dict(model.named_parameters()).keys() == weights.keys()
    for name, x in model.named_parameters():
        np.testing.assert_array_equal(x.numpy(), weights[name].astype(x.dtype.numpy), name)


@pytest.mark.parametrize("dtype", [sg.float32, sg.bfloat16])
@pytest.mark.parametrize("layout", [dict, one_by_one, as_mixtral, fused])
def test_experts_load_however_they_are_stored(tmp_path, layout, dtype):
    config = config_for("mixtral", num_local_experts=12)  # 10 sorts before 2 as text
    weights = random_weights(config)
    assert_holds(sg.models.load(saved(tmp_path, config, layout(weights)), dtype), weights)


@pytest.mark.parametrize(
    ("expert", "value", "message"),
    [
        (1, None, "no expert 1 of"),
        (3, None, r"shape \(3, 32, 48\), but config.json implies \(4, 32, 48\)"),
        (4, np.ones((32, 48), np.float32), r"shape \(5, 32, 48\)"),
        (2, np.ones((32, 48), np.float16), "experts must be alike"),
        (2, np.ones((48, 32), np.float32), "experts must be alike"),
    ],
)
def test_a_stack_of_experts_with_a_fault_is_refused(tmp_path, expert, value, message):
    config = config_for("mixtral")
    stored = as_mixtral(random_weights(config))
    stored[f"model.layers.1.block_sparse_moe.experts.{expert}.w2.weight"] = value
    with pytest.raises(sg.SnuggradError, match=message):
        sg.models.load(saved(tmp_path, config, {k: x for k, x in stored.items() if x is not None}))


@pytest.mark.parametrize(
    ("text", "others"), [("language_model.model.", ""), ("model.language_model.", "model.")]
)
def test_the_text_part_of_a_multimodal_gemma_loads(tmp_path, text, others):
    config = {"model_type": "gemma3", "text_config": config_for("gemma3"), "eos_token_id": [1, 9]}
    weights = random_weights(config)
    stored = {name.replace("model.", text): x for name, x in weights.items()}
    stored[f"{others}vision_tower.vision_model.post_layernorm.bias"] = np.ones(3)
    stored[f"{others}multi_modal_projector.mm_input_projection_weight"] = np.ones((3, 32))
    assert_holds(model := sg.models.load(saved(tmp_path, config, stored)), weights)
    assert model.config == sg.models.blank(config["text_config"], device="meta").config
    assert model.stop_tokens == (1, 9)


def test_the_code_that_phi3_names_is_not_needed():
    names = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "microsoft/Phi-4-mini-instruct--modeling_phi3.Phi3ForCausalLM",
        "AutoTokenizer": "Xenova/gpt-4o",
    }
    plain, named = (config_for("phi4", auto_map=x) for x in (None, names))
    assert sg.models.blank(plain).config == sg.models.blank(named).config


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "mish"}, "activation 'mish'"),
        ("gemma3", {"sliding_window": None}, "sliding_window"),
        ("gemma3", {"layer_types": ["full_attention", {}]}, "layer_types"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "by layer type"),
        ("gemma3", {"rope_scaling": [8]}, "not an object"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gemma3", {"model_type": "gemma3", "text_config": {"model_type": "gpt2"}}, "text_config"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("phi3", {"partial_rotary_factor": 0.4}, "leaves 3 features"),
        ("phi4", {"partial_rotary_factor": 1.0}, "short_factor has 3 numbers, but a head has 4"),
        ("phi4", {"rope_scaling": {"type": "longrope"}}, "needs short_factor, long_factor"),
        ("phi4", {"rope_scaling": {"type": "su", **LONGROPE, "long_mscale": 1.2}}, "long_mscale"),
        ("phi4", {"rope_scaling": {"type": "su", **LONGROPE, "long_factor": 2}}, "must be a list"),
        ("mixtral", {"num_experts_per_tok": 5}, "there are 4 experts"),
        ("mixtral", {"num_local_experts": 10**9}, "at most 4,096"),
        ("mixtral", {"output_router_logits": True}, "output_router_logits"),
        ("qwen3_moe", {"mlp_only_layers": "all"}, "mlp_only_layers"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_name(family, changes, message):
    with pytest.raises(sg.SnuggradError, match=message):
        sg.models.blank(config_for(family, **changes), device="meta")


@pytest.mark.parametrize("ahead", [1, 5])
def test_longrope_reads_a_sequence_again_when_it_passes_the_first_context(tmp_path, ahead):
    """The prompts share a page, which must not serve both sides of that point."""
    config = config_for("phi4", original_max_position_embeddings=21, num_hidden_layers=2)
    model = on_reference(saved(tmp_path, config, random_weights(config)))
    engine = Engine(model, max_batch=4)
    engine.ahead, ids = ahead, TOKENS.reshape(-1).tolist()
    requests = [engine.submit(ids[:n], 7, Sampling()) for n in (18, 22, 21, 9)]
    while not engine.is_idle:
        engine.step()
    for request in requests:
        tokens = list(request.prompt)
        for _ in range(7):
            tokens.append(int(logits_of(model, tokens)[-1].argmax()))
        assert request.ids == tokens


def on_reference(folder, **options):
    return sg.models.load(folder, device="reference", **options)


def logits_of(model, tokens=TOKENS):
    return model(sg.asarray(tokens, device=model.device)).numpy()


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(x, marks=pytest.mark.long) for x in ("gemma3", "phi4"))]
)
def test_compiled_programs_agree_with_the_reference(tmp_path, family):
    """With dynamic lengths, and through the cache in a batch."""
    config = config_for(family)
    saved(tmp_path, config, random_weights(config))
    model, expected = sg.models.load(tmp_path, device="cpu"), on_reference(tmp_path)
    forward = sg.jit(sg.no_grad()(model.forward), dynamic={"tokens": {1: sg.Dim("n", max=20)}})
    for tokens in (TOKENS, TOKENS[:, :1], TOKENS[:, :9]):
        assert_close(forward(sg.asarray(tokens, device="cpu")), logits_of(expected, tokens), 1e-4)
    prompts = [TOKENS[0, :9].tolist(), TOKENS[1, :4].tolist()]
    assert model.generate(prompts, 6) == [expected.generate(x, 6) for x in prompts]


@pytest.mark.parametrize("family", ["gemma3", "phi4", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_adapters_train_save_and_merge(tmp_path, family, quantize):
    config = config_for(family)
    saved(tmp_path, config, random_weights(config))
    model, other = (on_reference(tmp_path, quantize=quantize) for _ in range(2))
    for module in (*model.modules(), *other.modules()):
        module.rounds_activations = False  # which a merged layer does not
    before, adapters = logits_of(model), sg.models.add_lora(model, 2)
    assert not any(".gate." in name for name in adapters), "routers are left alone"
    assert any(".experts." in name for name in adapters) == bool(model.config.mixture)
    ids = sg.asarray(TOKENS, device="reference")
    model.loss(ids[:, :-1], ids[:, 1:]).backward()
    assert all(x.grad.numpy().any() for name, x in adapters.items() if "lora_B" in name)
    sg.optim.SGD(adapters.values(), 0.1).step()
    after = logits_of(model)
    assert not np.allclose(after, before, atol=1e-3)
    sg.models.save_lora(model, tmp_path / "lora")
    sg.models.load_lora(other, tmp_path / "lora")
    sg.models.merge_lora(other)
    assert_close(logits_of(other), after, 1e-3)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantized_experts_are_used_exactly_and_their_router_is_kept(tmp_path, kind):
    config = config_for("mixtral", num_hidden_layers=1)
    saved(tmp_path, config, weights := random_weights(config))
    model, plain = sg.models.load(tmp_path, quantize=kind, device="cpu"), on_reference(tmp_path)
    assert [x for x, y in model.named_parameters() if y.ndim > 1] == [
        "model.layers.0.mlp.gate.weight"
    ]
    packed = {name: x for name, x in model.named_modules() if name in weights}
    plain.load_state_dict({k: x.dequantized().numpy() for k, x in packed.items()}, strict=False)
    for x in packed.values():
        x.rounds_activations = False
    ours, theirs = (x.model.layers[0].mlp for x in (model, plain))
    for x in (sample(1, 32), sample(30, 32)):
        expected = theirs(sg.asarray(x, device="reference")).numpy()
        assert_close(sg.jit(ours)(sg.asarray(x, device="cpu")), expected, 1e-4)


WIDE = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 32, "mlp_only_layers": []}


@pytest.mark.parametrize("target", [None, "h100"])
@pytest.mark.parametrize("tokens", [1, 4, 256])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_no_kernel_copies_an_expert(quantize, tokens, target):
    config = config_for("qwen3_moe", **WIDE)
    mlp = sg.models.blank(config, sg.bfloat16, quantize, device="meta").model.layers[0].mlp
    x = sg.Spec((tokens, 512), sg.bfloat16, "meta")
    plan = sg.jit(sg.no_grad()(mlp.forward)).plan(x, target=target)
    assert plan.arena_bytes < tokens * 3 * 8 * 512 * 4, "a few rows for each choice"


@pytest.mark.long
def test_offloaded_experts_are_fetched_only_when_chosen(tmp_path):
    config = config_for("qwen3_moe", **WIDE | {"hidden_size": 128, "num_hidden_layers": 1})
    saved(tmp_path, config, one_by_one(random_weights(config)))
    expected, stack = on_reference(tmp_path), 32 * 512 * 128 * 4
    model = sg.models.load(tmp_path, device="cpu", offload=tmp_path)
    forward = sg.jit(sg.no_grad()(model.forward), memory=2 * stack, offload=tmp_path)
    for tokens in (TOKENS[:1, :1], TOKENS):
        assert_close(forward(sg.asarray(tokens, device="cpu")), logits_of(expected, tokens), 1e-4)
    plan = forward.plan(sg.asarray(TOKENS[:1, :1], device="cpu"))
    assert plan.disk_bytes >= 2 * stack and plan.fetched_bytes + plan.arena_bytes < stack / 4


def peer_for(config, folder):
    """A random model of transformers, which writes its own config and names to `folder`."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    saved(folder, config, {})
    peer = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    for n, x in enumerate(peer.parameters()):
        x.data = torch.tensor(sample(*x.shape, seed=n) / (1 if x.ndim == 1 else 4))
    peer.save_pretrained(folder)
    return peer.eval()


def greedy(peer, prompt, count):
    import torch

    whole = peer.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()


@pytest.mark.peers
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in CONFIGS),
        ("gemma3", {"final_logit_softcapping": 2.0, "attention_bias": True, "rope_scaling": None}),
        ("phi4", {"original_max_position_embeddings": 32}),
        ("mixtral", {"sliding_window": 5, "num_experts_per_tok": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "num_experts": 64}),
    ],
)
def test_families_match_transformers(tmp_path, family, changes):
    torch, config = pytest.importorskip("torch"), config_for(family, **changes)
    peer = peer_for(config, tmp_path)
    model = sg.models.load(tmp_path, device="reference")
    assert model.config == sg.models.blank(config, device="meta").config, "both forms read alike"
    expected = peer(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))
    ids = sg.asarray(TOKENS, device="reference")
    assert_close(model(ids), expected.logits.detach().numpy(), 1e-4)
    expected.loss.backward()
    model.loss(ids[:, :-1], ids[:, 1:]).backward()
    gradients = fused({name: x.grad.numpy() for name, x in model.named_parameters()})
    assert gradients.keys() == dict(peer.named_parameters()).keys()
    for name, x in peer.named_parameters():
        np.testing.assert_allclose(gradients[name], x.grad.numpy(), 1e-3, 1e-5, err_msg=name)
    prompt = TOKENS[1, :7].tolist()
    assert model.generate(prompt, 13) == greedy(peer, prompt, 13)


@pytest.mark.peers
def test_a_multimodal_gemma_matches_transformers(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "gemma3", "text_config": config_for("gemma3"), "vision_config": vision}
    peer, prompt = peer_for(config | {"mm_tokens_per_image": 4}, tmp_path), TOKENS[1].tolist()
    model = sg.models.load(tmp_path, device="reference")
    expected = peer(pytest.importorskip("torch").tensor(TOKENS)).logits.detach().numpy()
    assert_close(model(sg.asarray(TOKENS, device="reference")), expected, 1e-4)
    assert model.generate(prompt, 4) == greedy(peer, prompt, 4)
