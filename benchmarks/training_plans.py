"""Plans of real fine-tuning steps for an H100, made on the `meta` device, so with no GPU.

python benchmarks/training_plans.py [qlora] [dynamic] [clipping] [bfloat16]

Each step is AdamW, with autocast to bfloat16 and no offloading. A peak counts weights and optimizer
state. Step times are the plans' predictions. Planning is in CPU seconds, with the capture and
without the disk cache.
"""

import itertools
import time

from harness import chosen_parts
from rich.console import Console
from rich.table import Table

import snuggrad as sg

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
QWEN_1_5B = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
BATCH, LENGTH, RANK = 2, 2048, 16


def training_step(config, dtype, quantize=None, *, lora=True, clips=False):
    model = sg.models.blank(config, dtype, quantize, device="meta").train()
    trained = list(sg.models.add_lora(model, RANK).values() if lora else model.parameters())
    optimizer = sg.optim.AdamW(trained)

    def step(tokens, targets):
        with sg.autocast(sg.bfloat16):
            loss = model.loss(tokens, targets)
        loss.backward()
        if clips:
            sg.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss

    return step


def add_plan(table, work, step, budget=None, *, is_dynamic=False, length=LENGTH):
    """A budget that is refused gives the plan for the least that works, and both are timed."""
    ids, axes = sg.Spec((BATCH, length), sg.int64, "meta"), {1: sg.Dim("length", max=length)}
    dynamic = {"tokens": axes, "targets": axes} if is_dynamic else None
    start, shown = time.process_time(), budget or "none"
    try:
        plan = sg.jit(step, memory=budget, dynamic=dynamic).plan(ids, ids, target="h100")
    except sg.OutOfMemoryError as error:
        shown = "the least"
        least = sg.jit(step, memory=error.required_bytes, dynamic=dynamic)
        plan = least.plan(ids, ids, target="h100")
    table.add_row(
        work,
        f"{BATCH} x {'up to ' * is_dynamic}{length}",
        shown,
        *(f"{x / 1e9:.2f} GB" for x in (plan.peak_bytes, plan.resident_bytes)),
        f"{plan.seconds * 1e3:.0f} ms",
        f"{time.process_time() - start:.1f} s",
    )


def qlora(table):
    step = training_step(LLAMA_8B, sg.bfloat16, "int4")
    for is_dynamic, budget in itertools.product((True, False), (None, "8GB")):
        add_plan(table, "8B QLoRA", step, budget, is_dynamic=is_dynamic)


def dynamic(table):
    step = training_step(QWEN_1_5B, sg.bfloat16)
    for budget, is_dynamic in itertools.product(("5GB", "3GB"), (True, False)):
        add_plan(table, "1.5B LoRA", step, budget, is_dynamic=is_dynamic)


def clipping(table):
    """The gradients alone would take 6.2 GB."""
    for work, clips in (("1.5B in full", False), ("1.5B in full, clipped", True)):
        add_plan(table, work, training_step(QWEN_1_5B, sg.float32, lora=False, clips=clips), "22GB")


def bfloat16(table):
    """With 16-bit weights the arena is smaller, but their residuals make the state larger."""
    for length, dtype in itertools.product((LENGTH, 128), (sg.float32, sg.bfloat16)):
        step = training_step(QWEN_1_5B, dtype, lora=False)
        add_plan(table, f"1.5B in full, {dtype} weights", step, length=length)


if __name__ == "__main__":
    columns = "Work", "Tokens", "Budget", "Peak", "Resident", "Step", "Planning"
    table = Table(*columns, title="Training steps planned for an H100", box=None)
    with sg.config(cache=False):
        for part in chosen_parts(__doc__, [qlora, dynamic, clipping, bfloat16])[0]:
            part(table)
    Console(width=140).print(table)
