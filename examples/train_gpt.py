"""Trains a small GPT on the bytes of Python's own help texts. Run it again to resume.

Under `mpiexec -n N`, the ranks share each batch and the optimizer's state.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import snuggrad as sg
from snuggrad import distributed, nn, optim
from snuggrad.models import GPT2, GPT2Config
from snuggrad.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {
        "steps": 1000,
        "batch": 16,
        "context": 256,
        "layers": 4,
        "width": 256,
        "save-every": 100,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--stop-at", type=positive, help="save and stop early, after this step")
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt.safetensors"))
    parser.add_argument("--bfloat16", action="store_true", help="train in mixed precision")
    parser.add_argument("--state-dtype", choices=["bfloat16", "int8"], help="of Adam's moments")
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    options = parse_options()
    distributed.init()
    rank, ranks = distributed.rank(), distributed.size()
    if options.batch % ranks:
        raise SystemExit(f"{ranks} ranks cannot share a batch of {options.batch} evenly.")
    say = print if rank == 0 else lambda *words, **options: None
    text = sg.asarray(np.frombuffer("\n".join(topics.values()).encode(), np.uint8))

    sg.random.seed(0)
    model = GPT2(GPT2Config(256, options.context, options.width, options.layers, n_head=4))
    rates = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
    optimizer = optim.AdamW(model.parameters(), **rates, state_dtype=options.state_dtype)
    optimizer = distributed.DataParallel(optimizer, shard=True)
    warm_up = options.steps // 20 + 1
    phases = LinearLR(optimizer, 0.05, 1, warm_up), CosineAnnealingLR(optimizer, options.steps)
    schedule = SequentialLR(optimizer, phases, milestones=[warm_up])
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    if options.checkpoint.exists():
        saved = sg.load(options.checkpoint)
        sg.random.set_state(saved["random"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        say(f"resuming after step {schedule.last_epoch}")

    @sg.jit
    def step():
        starts = sg.random.randint(0, len(text) - options.context, (options.batch, 1))
        tokens = text[starts[rank::ranks] + sg.arange(options.context + 1)]
        with sg.autocast(sg.bfloat16, enabled=options.bfloat16):
            loss = model.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return distributed.all_reduce(loss.detach(), "mean")

    last = min(options.stop_at or options.steps, options.steps)
    for number in range(schedule.last_epoch + 1, last + 1):
        loss = step()
        if number % 10 == 0 or number == last:
            say(f"step {number}: loss {loss:.4f}", flush=True)
        if number % options.save_every == 0 or number == last:
            state = {name: part.state_dict() for name, part in parts.items()}
            distributed.save(state | {"random": sg.random.get_state()}, options.checkpoint)
            del state  # a snapshot that is kept would make the next step copy the weights

    if rank == 0:
        print(write(model.eval(), b"The ", min(options.context, 200)))


def write(model, prompt, length):
    """Draws one byte after another, from one program that serves every position."""
    tokens = sg.asarray(list(prompt.ljust(length)[:length]))

    @sg.jit(dynamic={"position": sg.Dim("position", min=1, max=max(length - 1, 1))})
    @sg.no_grad()
    def draw(position):
        tokens[position] = sg.random.categorical(model(tokens)[position - 1] / 0.8)

    for position in range(len(prompt), length):
        draw(position)
    text = bytes(tokens.tolist()).decode("ascii", "ignore")
    return "".join(letter for letter in text if letter.isprintable() or letter == "\n")


if __name__ == "__main__":
    main()
