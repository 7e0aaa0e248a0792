"""`snuggrad generate` and `snuggrad devices`, on a tiny GPT-2 and, with --peers, the real ones."""

import io
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close
from safetensors.numpy import save_file
from stepwise import stepwise
from tiny_gpt2 import CONFIG, tiny_weights, write_tiny_gpt2

import snuggrad as sg
from snuggrad.models.checkpoint import Checkpoint


def numpy_logits(tokens):
    weights = {name: x.astype(np.float64) for name, x in tiny_weights().items()}

    def affine(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for h in ("h.0", "h.1"):
        q, k, v = (
            affine(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
            .reshape(-1, 3, 3, 8)
            .transpose(1, 2, 0, 3)
        )
        scores = np.exp(q @ k.mT / np.sqrt(8)) * np.tri(len(tokens))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        x = x + affine(mixed.swapaxes(0, 1).reshape(-1, 24), f"{h}.attn.c_proj")
        y = affine(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + affine(
            y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), f"{h}.mlp.c_proj"
        )
    return (norm(x, "ln_f") @ weights["wte.weight"].T).astype(np.float32)


@pytest.fixture
def folder(tmp_path):
    return write_tiny_gpt2(tmp_path)


@pytest.mark.long("opencl")
def test_logits_and_tokens_match_numpy_and_no_token_compiles(device, folder):
    model, prompt = sg.models.load(folder, sg.float32, device=device), list(range(50, 85))
    model.stop_tokens = ()
    model.generate([1, 2], 1)
    compiles = sg.counters().compiles
    tokens = prompt + model.generate(prompt, 100)
    assert sg.counters().compiles == compiles
    expected = numpy_logits(tokens[:-1])
    assert len(tokens) == 41, "generation ends when the context is full"
    assert tokens[len(prompt) :] == expected.argmax(-1)[len(prompt) - 1 :].tolist()
    assert_close(stepwise(model, tokens[:-1], 0), expected)


def test_text_streams_and_the_summary_goes_to_standard_error(command, folder):
    arguments = "generate", "héllo", "--model", folder, "--max-tokens", 20, "--seed", 1
    status, text, summary = command(*arguments)
    result = json.loads(command(*arguments, "--json")[1])
    assert not status
    assert text == result["text"] + "\n"
    assert text.startswith("héllo")
    assert set(result) == {"text", "token_ids", "tokens_per_second", "peak_bytes"}
    assert len(result["token_ids"]) == 20
    assert all(
        word in summary for word in ("cpu", "kernels", "unshared", "planned", "peak", "tokens/s")
    )


@pytest.mark.parametrize("dash", [[], ["-"]])
@pytest.mark.parametrize("piped", [b"a\nb\xc3\xa9\n", b"\xef\xbb\xbfa\r\nb\xc3\xa9\r\n"])
def test_a_piped_prompt(command, folder, monkeypatch, dash, piped):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert command("generate", *dash, "--model", folder, "--max-tokens", 0)[1] == "a\nbé\n"


@pytest.mark.parametrize(
    ("piped", "message"),
    [(b"", "is empty"), (b"\xff\xfea\0", "not valid UTF-8"), (b"y\n" * (3 << 20), "longer than")],
    ids=["empty", "UTF-16", "long"],
)
def test_a_bad_piped_prompt(command, folder, monkeypatch, piped, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert message in command("generate", "-", "--model", folder)[0]


def test_it_says_why_it_stopped(command, folder):
    for options in ([], ["--json"]):
        arguments = "generate", "a", "--model", folder, *options
        assert "at --max-tokens 3" in command(*arguments, "--max-tokens", 3)[2]
        assert "context of 40 tokens is full" in command(*arguments)[2]


def test_the_version(command):
    assert command("--version")[:2] == (0, f"snuggrad {sg.__version__}\n")


def test_sampling(command, folder):
    def tokens(*options):
        return json.loads(command("generate", "a", "--model", folder, "--json", *options)[1])[
            "token_ids"
        ]

    assert tokens("--seed", 1) == tokens("--seed", 1) != tokens("--seed", 2)
    assert tokens("--top-k", 1) == tokens("--temperature", 0) == tokens("--temperature", 1e-30)
    assert tokens("--max-tokens", 0) == []
    assert len(tokens("--dtype", "bfloat16", "--max-tokens", 3)) == 3
    greedy = tokens("--temperature", 0)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": greedy[0]}))
    assert tokens("--temperature", 0) == greedy[:1]


def test_chat_and_packed_weights(command, folder):
    def result(*options):
        common = "--model", folder, "--json", "--temperature", 0, "--max-tokens", 4
        return json.loads(command("generate", *options, *common, "--quantize", "int8")[1])

    expected = result("system:Be brief user:Hi >")
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}>"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    reply = result("Hi", "--system", "Be brief")
    assert reply["token_ids"] == expected["token_ids"]
    assert "system:Be brief user:Hi >" + reply["text"] == expected["text"]
    assert result("system:Be brief user:Hi >", "--no-chat")["text"] == expected["text"]


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_packed_gpt2_stays_near_its_logits(folder, kind):
    """Its matrices lie transposed, and their rows are shorter than a group."""
    logits = sg.models.load(folder, quantize=kind)(sg.asarray([5, 6, 7])).numpy()
    expected = numpy_logits([5, 6, 7])
    assert np.linalg.norm(logits - expected) < {"int8": 0.02, "int4": 0.25}[kind] * np.linalg.norm(
        expected
    )


def test_files_as_other_tools_save_them(command, folder):
    arguments = "generate", "--model", folder, "--temperature", 0
    expected = command(*arguments)[1]
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text((folder / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    weights = {f"transformer.{name}": x.astype(np.float64) for name, x in tiny_weights().items()}
    save_file(weights | {"h.0.attn.bias": np.ones(3)}, folder / "model.safetensors")
    assert command(*arguments)[1] == expected


def rewrite_config(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(CONFIG | changes))


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (None, ["--device", "tpu"], "Unknown device 'tpu'"),
        (None, ["--device", "opencl:99"], "opencl"),
        (None, ["--model", "./nowhere"], "./nowhere is not a folder"),
        (None, ["--model", "a/b/c"], "Unknown model"),
        (None, ["x" * 41], "41 tokens, but the model's context holds 1 to 40"),
        (None, ["--tune", "inf"], "tune must be"),
        (None, ["--revision", "v1"], "is a folder, so it has no revisions"),
        (None, ["--chat"], "has no chat template"),
        (None, ["--no-chat", "--system", "x"], "cannot go with --no-chat"),
        (None, ["--temperature", "inf"], "must be finite"),
        (rewrite_config(model_type="bert"), [], "architecture 'bert'"),
        (
            rewrite_config(n_embd=48),
            [],
            "has the shape (256, 24), but config.json implies (256, 48)",
        ),
        (rewrite_config(n_layer=3), [], "no tensor h.2."),
        (rewrite_config(n_head="3"), [], "n_head"),
        (lambda folder: (folder / "config.json").write_text("{"), [], "cannot be read as JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "has no tokenizer.json"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), [], "truncated"),
    ],
)
def test_bad_input_gets_one_message(command, folder, damage, options, message):
    if damage:
        damage(folder)
    status, text, _ = command("generate", "--model", folder, *options)
    assert message in status
    assert "\n" not in status
    assert not text


def test_no_network(tmp_path):
    with socket.socket() as unused:  # bound but not listening, so it refuses
        unused.bind(("127.0.0.1", 0))
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        command = [sys.executable, "-m", "snuggrad", "generate"]
        result = subprocess.run(
            command,
            env=os.environ | settings | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=100,
        )
    assert result.returncode == 1
    assert "could not be downloaded" in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_devices_lists_each_back_end_or_what_it_needs(command):
    status, text, _ = command("devices")
    assert not status
    assert "cpu (default)" in text
    listed = json.loads(command("devices", "--json")[1])
    kinds = [name.partition(":")[0] for name in (*listed["devices"], *listed["missing"])]
    assert set(kinds) == {"cpu", "cuda", "opencl"}
    assert all(reason in text for reason in listed["missing"].values())


@pytest.mark.peers
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_real_models_match_transformers(fast_compiled, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peer, prompt = (
        transformers.GPT2LMHeadModel.from_pretrained(name).eval(),
        [464, 3616, 286, 1204, 318],
    )
    with torch.inference_mode():
        sequence = peer.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)
        expected, tokens = peer(sequence).logits[0].numpy(), sequence[0].tolist()
    model = sg.models.load(name, sg.float32, device=fast_compiled)
    assert prompt + model.generate(prompt, 64) == tokens
    assert_close(stepwise(model, tokens, 0), expected, 1e-4)


@pytest.mark.parametrize(
    ("family", "key"),
    [("gpt2", key) for key in ("n_layer", "n_embd", "n_inner", "n_positions", "layer_norm_epsilon")]
    + [("llama", key) for key in ("num_hidden_layers", "vocab_size", "hidden_size", "head_dim")]
    + [("qwen2", key) for key in ("intermediate_size", "max_position_embeddings", "rope_theta")],
)
def test_an_absurd_size_in_the_config_gets_one_message(command, folder, family, key):
    value = 10**6 if key.endswith(("layer", "layers")) else 10**400
    (folder / "config.json").write_text(json.dumps({"model_type": family, key: value}))
    with pytest.raises(sg.SnuggradError, match=key):
        sg.models.load(folder)
    for arguments in (["generate", "--model"], ["plan"]):
        status = command(*arguments, folder)[0]
        assert key in status and "\n" not in status


def test_the_largest_real_model_is_within_the_limits(folder):
    sizes = {"num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248}
    sizes |= {"num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256}
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": "llama"}))
    weights = Checkpoint(str(folder)).blank("meta").parameters()
    assert sum(x.size for x in weights) // 10**9 == 405
