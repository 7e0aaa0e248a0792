"""GPT-2's greedy decoding, beside compiled PyTorch with a static cache in a CUDA graph."""

import sys
import tempfile

import gpt2
import torch
from gpu_kernels import labelled
from harness import in_turns
from torch.nn import functional as F

import snuggrad as sg
from snuggrad.models.generation.engine import STEPS_AHEAD

LENGTH = len(gpt2.PROMPT) + gpt2.TOKENS


class GraphedPeer:
    """The graph feeds each token back by itself. Like ours, it is read several steps at a time."""

    @torch.no_grad()
    def __init__(self, model):
        self.model, config = model.transformer, model.config
        self.heads = config.n_head, config.n_embd // config.n_head
        shape = (2, 1, self.heads[0], LENGTH, self.heads[1])
        self.cache = [torch.zeros(shape, dtype=model.dtype, device="cuda") for _ in self.model.h]
        self.tokens = torch.zeros(LENGTH + 1, dtype=torch.long, device="cuda")
        self.position = torch.zeros(1, dtype=torch.long, device="cuda")
        step = torch.compile(self.step, fullgraph=True)
        for _ in range(3):
            step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            step()

    def step(self):
        model, position = self.model, self.position
        x = model.wte(self.tokens[position]) + model.wpe(position)
        seen = (torch.arange(LENGTH, device="cuda") <= position).view(1, 1, 1, -1)
        for block, cache in zip(model.h, self.cache, strict=True):
            parts = block.attn.c_attn(block.ln_1(x)).view(3, 1, self.heads[0], 1, self.heads[1])
            cache[:, :, :, position] = parts[1:]
            mixed = F.scaled_dot_product_attention(parts[0], cache[0], cache[1], seen)
            x = x + block.attn.c_proj(mixed.reshape(1, -1))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        self.tokens[position + 1] = F.linear(model.ln_f(x), model.wte.weight).argmax(-1)
        position += 1

    def steps(self):
        self.position.zero_()
        for at, token in enumerate(gpt2.PROMPT):
            self.tokens[at] = token
            self.graph.replay()
        yield self.tokens[len(gpt2.PROMPT)].item()
        for start in range(len(gpt2.PROMPT) + 1, LENGTH, STEPS_AHEAD):
            stop = min(start + STEPS_AHEAD, LENGTH)
            for _ in range(start, stop):
                self.graph.replay()
            yield from self.tokens[start:stop].tolist()


def measure(report, devices, tunes):
    with tempfile.TemporaryDirectory() as folder:
        name = gpt2.save_random(folder)
        oracle = gpt2.load_peer(name, device="cuda")
        peer = GraphedPeer(gpt2.load_peer(name, torch.bfloat16, "cuda"))
        if next(peer.steps()) != next(gpt2.peer_steps(oracle)):
            sys.exit("The peer's graph gives another token than transformers")
        for device in devices:
            exact = sg.models.load(name, sg.float32, device=device)
            error = gpt2.check_against(exact, oracle, 1e-4)
            report.add(f"{device}: GPT-2's float32 logits, largest error", f"{error:.1e}")
            for tune in tunes if device == "cuda" else [0]:
                model = sg.models.load(name, sg.bfloat16, device=device)
                steps = gpt2.our_steps(model, tune), peer.steps
                ours, theirs = in_turns([lambda s=s: gpt2.tokens_per_second(s()) for s in steps], 7)
                gpt2.check_against(model, oracle, 0.1, same_tokens=False)
                work = labelled(f"{device}: GPT-2 decoding, bf16", tune)
                speeds = f"{ours:.0f} tokens/s", f"{theirs:.0f} (compiled, in a graph)"
                report.add(work, *speeds, ours / theirs)
