"""What the test of its indices costs the GPT-2 training step on a GPU."""

import numpy as np
from harness import Report, in_turns, seconds

import snuggrad as sg
from snuggrad.frontend.base.context import promise_valid_indices
from snuggrad.models import GPT2, GPT2Config

STEPS = 10


def timer(model, optimizer, tokens, is_tested):
    x, y = sg.asarray(tokens[:, :-1]), sg.asarray(tokens[:, 1:])

    @sg.jit
    def step():
        if not is_tested:
            promise_valid_indices()
        with sg.autocast(sg.bfloat16):
            loss = model.loss(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return lambda: seconds(lambda: [step() for _ in range(STEPS)][-1].item()) / STEPS


if __name__ == "__main__":
    sg.set_defaults(device="cuda")
    model = GPT2(GPT2Config(vocab_size=50304))
    optimizer = sg.optim.AdamW(model.parameters(), 1e-4)
    tokens = np.random.default_rng(0).integers(0, 50257, (8, 1025))
    timers = [timer(model, optimizer, tokens, is_tested) for is_tested in (True, False)]
    tested, untested = in_turns(timers, rounds=25)
    report = Report(f"The test costs {tested / untested - 1:.2%}")
    report.add_times("GPT-2 step, 8 x 1024", tested, untested, "with no test")
    report.print()
