"""Llama 3's shapes with random weights, in a fraction of their memory, on an H100.

Each row runs under `sg.memory.set_limit`. With `--crowded` it sets none, and the rest of the card's
memory is really taken. `--predict` only plans, and needs no GPU. `--tiny` shrinks the models and
the limits, to try the script on any device.
"""

import argparse
import contextlib
import gc
import sys
import time
from dataclasses import dataclass, replace

import numpy as np
from costs import LLAMA_8B, llama
from harness import Report, seconds

import snuggrad as sg
from snuggrad.core.named_targets import NAMED
from snuggrad.models.generation.stepper import Stepper
from snuggrad.runtime.registry import get_device

H100 = NAMED["h100"]
LLAMA_3B, TINY = llama(3072, 8192, 28, 24, 8), llama(128, 512, 16, 2, 1, 2048)
LENGTH, TINY_LENGTH, TINY_LIMIT, TIMED_CALLS = 2048, 16, 6e6, 3


@dataclass(frozen=True)
class Job:
    config: dict
    limit: float | None
    batch: int = 0  # of a training step. With 0, it decodes.
    state_dtype: str | None = None
    is_qlora: bool = False


JOBS = {
    "3b": Job(LLAMA_3B, 8e9, 4),
    "3b-large": Job(LLAMA_3B, 16e9, 16),
    "3b-resident": Job(LLAMA_3B, None, 4),
    "8b": Job(LLAMA_8B, 24e9, 16, "int8"),
    "8b-decoding": Job(LLAMA_8B, 8e9),
    "8b-qlora": Job(LLAMA_8B, 8e9, 2, is_qlora=True),
}


def training(job, length):
    """Like `decoding`, it gives a function under jit and its arguments."""
    stored = (sg.bfloat16, "int4") if job.is_qlora else (sg.float32,)
    model = sg.models.blank(job.config, *stored).train()
    trained = sg.models.add_lora(model, 16).values() if job.is_qlora else model.parameters()
    optimizer = sg.optim.AdamW(trained, 1e-4, state_dtype=job.state_dtype)
    axes = {1: sg.Dim("length", min=1, max=length)} if job.is_qlora else {}

    @sg.jit(dynamic={"ids": axes, "targets": axes})
    def step(ids, targets):
        with sg.autocast(sg.bfloat16):
            loss = model.loss(ids, targets)
        loss.backward()
        optimizer.step()
        return loss

    ids = np.random.default_rng(0).integers(0, model.vocabulary, (job.batch, length + 1))
    return step, (sg.asarray(ids[:, :-1]), sg.asarray(ids[:, 1:]))


def decoding(job, length):
    stepper = Stepper(sg.models.blank(job.config, sg.bfloat16), 128)
    return stepper.programs.decode, stepper.arguments(1, 5)


def predict(report, name, job):
    with sg.config(device="meta", offload=bool(job.limit) and not job.is_qlora):
        function, arguments = (training if job.batch else decoding)(job, LENGTH)
        target = replace(H100, memory_bytes=int(job.limit or H100.memory_bytes))
        start = time.process_time()
        plan = function.plan(*arguments, target=target)
    report_plan(report, name, plan, time.process_time() - start)


def report_plan(report, name, plan, planning):
    if not plan.fits:
        sys.exit(f"{name} does not fit:\n{plan}")
    sizes = f"{plan.peak_bytes / 1e9:.2f} GB, {plan.host_bytes / 1e9:.1f} GB on the host"
    report.add(f"{name}: the plan", sizes, f"made in {planning:.1f} s")
    report.add("  predicted", f"{plan.seconds * 1e3:.0f} ms", f"limited by its {plan.limited_by}")


def driver_bytes(device):
    """CUDA also counts what NVIDIA's OpenCL takes."""
    if "NVIDIA" not in get_device(device).target.name:
        return 0
    from cuda.bindings import driver

    with get_device(device.replace("opencl", "cuda")).queue:
        _, free, total = driver.cuMemGetInfo()
    return total - free


@contextlib.contextmanager
def only_free(nbytes, device, is_crowded):
    gc.collect()
    sg.memory.release_cache(device)
    sg.memory.reset_peak(device)
    sg.memory.set_limit(None if is_crowded else nbytes, device)
    if not (is_crowded and nbytes):
        yield
        return
    import torch

    driver_bytes(device)  # so that every context exists
    rest = torch.empty(torch.cuda.mem_get_info()[0] - int(nbytes), dtype=torch.uint8, device="cuda")
    yield
    del rest
    torch.cuda.empty_cache()


def measure(report, name, job, device, length):
    """Gives the time of a call."""
    before = driver_bytes(device)
    with sg.config(device=device, offload=bool(job.limit) and not job.is_qlora):
        function, arguments = (training if job.batch else decoding)(job, length)
        start = time.perf_counter()
        plan = function.plan(*arguments)
        report_plan(report, name, plan, time.perf_counter() - start)
        results = []

        def call():
            result = function(*arguments)
            results.append((result if job.batch else result[0].max()).item())

        first = seconds(call)
        took = float(np.median([seconds(call) for _ in range(TIMED_CALLS)]))
    if not np.isfinite(results).all() or (job.batch and results[-1] >= results[0]):
        sys.exit(f"{name} gave {results}")
    rate = f"{took * 1e3:.0f} ms, {(job.batch * length or 1) / took:.1f} tokens/s"
    report.add("  measured, and the prediction over it", rate, "", plan.seconds / took)
    held, taken = sg.memory.stats(device).peak_bytes, driver_bytes(device) - before
    report.add("  held, and the driver's growth", f"{held / 1e9:.3f} and {taken / 1e9:.3f} GB")
    report.add("  the first call", f"{first:.1f} s")
    if plan.fetched_bytes:
        report.add("  fetched", f"{plan.fetched_bytes / took / 1e9:.1f} GB/s")
    return took


def fsdp2(job):
    """Its time and memory, with `CPUOffloadPolicy`, fused AdamW and every block checkpointed."""
    import torch
    import transformers
    from torch.distributed import fsdp

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    values = {key: x for key, x in job.config.items() if key != "model_type"}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**values, use_cache=False))
        ids = torch.randint(0, values["vocab_size"], (job.batch, LENGTH))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    precision, offload = fsdp.MixedPrecisionPolicy(torch.bfloat16), fsdp.CPUOffloadPolicy()
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mp_policy=precision, offload_policy=offload)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    def call():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    times = [seconds(call) for _ in range(TIMED_CALLS + 1)]
    return float(np.median(times[1:])), torch.cuda.max_memory_reserved()


def compare(report, times, has_peer):
    if {"3b-large", "3b-resident"} <= times.keys():
        batches = JOBS["3b-large"].batch / JOBS["3b-resident"].batch
        share = batches * times["3b-resident"] / times["3b-large"]
        report.add("3b-large: tokens/s over the resident step's", "", "", share)
    if has_peer and "3b" in times:
        took, reserved = fsdp2(JOBS["3b"])
        report.add_times("3b", times["3b"], took, f"FSDP2, in {reserved / 1e9:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(JOBS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--predict", action="store_true")
    parser.add_argument("--crowded", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--peer", action="store_true", help="run FSDP2 beside 3b")
    options = parser.parse_args()
    report, times = Report("Llama 3's shapes under a limit"), {}
    try:
        for name in options.jobs or JOBS:
            job, length = JOBS[name], LENGTH
            if options.tiny:
                job = replace(job, config=TINY, limit=job.limit and TINY_LIMIT)
                length = TINY_LENGTH
            if options.predict:
                predict(report, name, job)
                continue
            with only_free(job.limit, options.device, options.crowded):
                times[name] = measure(report, name, job, options.device, length)
        compare(report, times, options.peer)
    finally:
        report.print()


if __name__ == "__main__":
    main()
