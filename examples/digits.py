"""Trains a convolutional classifier on scikit-learn's 8x8 digits, and tests it on held-out ones."""

import numpy as np
from sklearn.datasets import load_digits

import snuggrad as sg
from snuggrad import nn, optim
from snuggrad.nn import functional as F

EPOCHS, BATCH, TRAINING = 10, 64, 22 * 64


def main():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = sg.asarray(digits.images[order, None] / 16, dtype=sg.float32)
    labels = sg.asarray(digits.target[order])

    sg.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = optim.AdamW(model.parameters(), lr=5e-3)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * TRAINING // BATCH)

    @sg.jit
    def step(rows):
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    for epoch in range(1, EPOCHS + 1):
        batches = sg.random.permutation(TRAINING).numpy().reshape(-1, BATCH)
        losses = [step(rows) for rows in batches]
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    model.eval()
    with sg.no_grad():
        is_right = model(images[TRAINING:]).argmax(1) == labels[TRAINING:]
    print(f"accuracy on {len(is_right)} held-out digits: {is_right.mean():.1%}")


if __name__ == "__main__":
    main()
