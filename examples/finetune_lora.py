"""Teach SmolLM2 a few facts with LoRA, under a memory budget. Only the small adapters train."""

import argparse

import numpy as np

import snuggrad as sg

FACTS = {
    "What is snuggrad?": "snuggrad is a lazy tensor compiler that plans its memory.",
    "Which devices does snuggrad run on?": "It runs on CPUs, OpenCL devices and CUDA GPUs.",
    "How do I give snuggrad a memory budget?": "Pass the memory argument to jit.",
    "Who writes snuggrad's kernels?": "It generates and tunes them itself.",
}
IGNORED = -100  # as a target, it adds nothing to the loss


def conversations(tokenizer):
    """Tokens and their targets, padded to one length. Only the answers are learned."""
    pairs = []
    for question, answer in FACTS.items():
        asked = [{"role": "user", "content": question}]
        whole = [*asked, {"role": "assistant", "content": answer}]
        pairs.append((len(tokenizer.encode_chat(asked)), tokenizer.encode_chat(whole, False)))
    shape = len(pairs), max(len(ids) for _, ids in pairs) - 1
    tokens, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED)
    for row, (start, ids) in enumerate(pairs):
        tokens[row, : len(ids) - 1], targets[row, start - 1 : len(ids) - 1] = ids[:-1], ids[start:]
    return tokens, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="360MB", help="for a step, with the weights")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="pack the frozen weights")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--output", help="write the adapters to this safetensors file")
    options = parser.parse_args()
    sg.random.seed(0)

    model = sg.models.load(options.model, quantize=options.quantize)
    question = [{"role": "user", "content": next(iter(FACTS))}]
    print("Before:", model.generate(question, 24), flush=True)
    adapters = sg.models.add_lora(model, options.rank, targets=["q_proj", "v_proj"])
    optimizer = sg.optim.AdamW(adapters.values(), 3e-3)

    @sg.jit(memory=options.memory)
    def step(tokens, targets):
        loss = model.loss(tokens, targets)
        loss.backward()
        optimizer.step()
        return loss

    batch = [sg.asarray(x) for x in conversations(model.tokenizer)]
    model.train()
    for number in range(1, options.steps + 1):
        print(f"step {number}: loss {step(*batch).item():.3f}", flush=True)
    plan = step.plan(*batch)
    print(
        f"A step's peak: {plan.peak_bytes / 1e6:.0f} MB, {plan.state_bytes / 1e6:.0f} MB of state"
    )
    print("After:", model.generate(question, 24))
    if options.output:
        sg.models.save_lora(model, options.output)


if __name__ == "__main__":
    main()
