"""One Trainer script under transformers' own class and under ours, each in its own process.

`gpu` fully fine-tunes Qwen2.5-1.5B's shape, with random weights, in 8 GB of a GPU. `plan` only
plans that for an H100. `cpu` fine-tunes DistilGPT-2 on padded batches in 400 MB, with evaluation
and a checkpoint, and then resumes from it.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from harness import Report

import snuggrad as sg
from snuggrad.transformers import Trainer

SMALL, CPU_BUDGET, GPU_BUDGET = "distilbert/distilgpt2", 400_000_000, 8_000_000_000
QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
ROWS, LENGTH, STEPS = 4, 2048, 6


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)


def made(budget, model, folder, data, options):
    """Our trainer if there is a `budget`, and otherwise transformers' own."""
    args = transformers.TrainingArguments(
        folder, max_steps=STEPS, logging_steps=1, disable_tqdm=True, **options
    )
    trainer = Trainer(model, args, memory=budget, **data) if budget else None
    trainer = trainer or transformers.Trainer(model, args, **data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def large(budget, folder, use_cpu=False):
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**QWEN))
    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, (ROWS * STEPS, LENGTH))
    data = {"train_dataset": [{"input_ids": x, "labels": x} for x in ids]}
    options = {"per_device_train_batch_size": ROWS, "bf16": True, "save_strategy": "no"}
    options |= {"activation_checkpointing": not budget, "use_cpu": use_cpu}
    return lambda: made(budget, model, folder, data, options)


def small(budget, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL, pad_token="<|endoftext|>")
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, **dropouts)
    texts = [x for x in "\n\n".join(topics.values()).split("\n\n") if len(x) > 60][:38]
    examples = [tokenizer(x, truncation=True, max_length=96) for x in texts]
    data = {"train_dataset": examples[:32], "eval_dataset": examples[32:]}
    data["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "use_cpu": True}
    options |= {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 4}
    return made(budget, model, folder, data, options)


def trained(trainer, checkpoint=None):
    """The losses of training and evaluation, and the median seconds of a step."""
    trainer.add_callback(clock := Clock())
    trainer.train(checkpoint)
    logs = trainer.state.log_history
    losses = [x[key] for x in logs for key in ("loss", "eval_loss") if key in x]
    return np.array(losses), statistics.median(clock.seconds[1:])


def peak_rss():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def on_cpu(budget, folder, checkpoint=None):
    trainer = small(budget, folder)
    before = peak_rss()  # with the libraries, and with weights that have not been read yet
    return *trained(trainer, checkpoint), peak_rss() - before


def on_gpu(is_ours, limit, folder):
    torch.manual_seed(0)
    if limit and not is_ours:
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    sg.set_defaults(device="cuda")
    try:
        result = trained(large(is_ours and limit, folder)())
    except torch.OutOfMemoryError:
        return None
    return *result, sg.memory.stats().peak_bytes if is_ours else torch.cuda.max_memory_reserved()


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(report, work, ours, theirs):
    error = np.abs(ours[0] / theirs[0] - 1).max()
    report.add(f"{work}: largest relative error of a loss", f"{error:.1e}")
    report.add_times(f"{work}: a step", ours[1], theirs[1], "transformers")
    peaks = (f"{x[2] / 1e6:,.0f} MB" for x in (ours, theirs))
    report.add(f"{work}: peak memory", *peaks, theirs[2] / ours[2])


def cpu(report, folder):
    theirs = apart(on_cpu, None, f"{folder}/theirs")
    compare(report, "DistilGPT-2 in 400 MB", apart(on_cpu, CPU_BUDGET, f"{folder}/ours"), theirs)
    resumed = apart(on_cpu, CPU_BUDGET, f"{folder}/resumed", f"{folder}/ours/checkpoint-4")
    compare(report, "Resumed", resumed, theirs)


def gpu(report, folder):
    starts = apart(on_gpu, False, GPU_BUDGET, folder)
    report.add("transformers' own in 8 GB", "", "trains" if starts else "runs out of memory")
    ours, theirs = apart(on_gpu, True, GPU_BUDGET, folder), apart(on_gpu, False, None, folder)
    compare(report, "1.5B in 8 GB, against no limit", ours, theirs)


def plan(report, folder):
    with torch.device("meta"):
        make = large(GPU_BUDGET, folder, use_cpu=True)
    print(found := make().plan("h100"))
    report.add("1.5B on an H100: planned peak", f"{found.peak_bytes / 1e9:.2f} GB")
    report.add("1.5B on an H100: predicted step", f"{found.seconds:.2f} s")


def main():
    parts = {x.__name__: x for x in (cpu, gpu, plan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    report = Report("transformers' Trainer")
    with tempfile.TemporaryDirectory(dir=".") as folder:  # the system's may lie in memory
        parts[parser.parse_args().part](report, folder)
    report.print()


if __name__ == "__main__":
    main()
