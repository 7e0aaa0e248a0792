"""The long mode of the graph fuzzer: checks random float programs in parallel processes.

python tests/support/fuzz.py --device cuda --programs 1000 --jobs 16 --seconds 200
"""

import argparse
import collections
import contextlib
import faulthandler
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait


def serve(connection, device):
    """Answers each seed with a verdict and its details. Odd ones also take random decisions."""
    from float_programs import FloatProgram
    from random_decisions import random_decisions
    from rounding import wrong_value

    faulthandler.enable()
    for seed in iter(connection.recv, None):
        program = None
        try:
            program = FloatProgram(seed)
            with random_decisions(seed) if seed % 2 else contextlib.nullcontext():
                actual = program.run(device)
            problem = wrong_value(program, actual)
            connection.send(("wrong" if problem else "right", f"{program}\n{problem}"))
        except Exception:
            connection.send(("crashed", f"{program}\n{traceback.format_exc(limit=-4).strip()}"))


class Worker:
    def __init__(self, target, device):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=target, args=(theirs, device), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, seed):
        self.seed, self.began = seed, time.monotonic()
        self.connection.send(seed)

    def verdict(self, timeout):
        """None while it is at work."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "crashed", f"its process ended with status {self.process.exitcode}"
        if time.monotonic() - self.began > timeout:
            return "crashed", f"it gave no answer in {timeout:g} s"
        return None

    def stop(self):
        self.process.kill()
        self.process.join()


def fuzz(device, seeds, jobs, seconds, timeout, target=serve):
    """Prints each failure, and counts the verdicts. After `seconds` it begins no more programs."""
    waiting, counts = collections.deque(seeds), collections.Counter()
    busy, idle, deadline = [], [], time.monotonic() + seconds
    while True:
        while waiting and len(busy) < jobs and time.monotonic() < deadline:
            busy.append(idle.pop() if idle else Worker(target, device))
            busy[-1].begin(waiting.popleft())
        if not busy:
            break
        wait([worker.connection for worker in busy], timeout=1)
        for worker in list(busy):
            if not (answer := worker.verdict(timeout)):
                continue
            verdict, details = answer
            counts[verdict] += 1
            busy.remove(worker)
            if verdict == "crashed":  # its device may be unusable now
                worker.stop()
            else:
                idle.append(worker)
            if verdict != "right":
                again = (
                    f"tests/support/fuzz.py --device {device} --start {worker.seed} --programs 1"
                )
                print(f"seed {worker.seed} {verdict}: {details}\n  python {again}", flush=True)
    for worker in idle:
        worker.stop()
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin none after this")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one program")
    options = parser.parse_args()
    for library in ("SNUGGRAD", "OMP_NUM", "OPENBLAS_NUM", "MKL_NUM"):
        os.environ[f"{library}_THREADS"] = "1"
    os.environ["SNUGGRAD_CACHE"] = "0"
    seeds, began = range(options.start, options.start + options.programs), time.monotonic()
    counts = fuzz(options.device, seeds, options.jobs, options.seconds, options.timeout)
    print(
        f"{options.device}: {counts.total()} of {len(seeds)} programs run in "
        f"{time.monotonic() - began:.0f} s, {counts['wrong']} wrong, {counts['crashed']} crashed"
    )
    return 1 if counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
