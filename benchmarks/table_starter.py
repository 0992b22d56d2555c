"""Profile the starter for tables at several sizes, and print a Markdown table.

The times are those of one thread. PyTorch runs the same network, with the same optimizer.
"""

import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from compare import report_in
from torch.nn import functional

from nntcli.exchange.starters.tables import MEMBERS, UNITS
from nntcli.layers.numbers import NumberEmbedding

SIZES = (256, 20), (256, 200), (2560, 20)  # the samples in a batch, and the numbers in each
STEPS = 20
LAYERS = {
    "clipped": "smooth_clip",
    "embedded": "number_embedding",
    "feature_scale": "feature_scale",
    "ensemble_dense": "ensemble_dense",
    "head": "head",
}


def own_milliseconds(folder, batch, numbers):
    """By layer."""
    x = np.random.default_rng(0).normal(size=(STEPS * batch, numbers)).astype(np.float32)
    np.savez(folder / "rows.npz", x=x, y=x[:, 0] * x[:, 1])

    report_in(folder, "init rows.npz --set model.validation_split=0")
    options = f"--batch-size {batch} --epochs 3 --threads 1 --no-save --profile"
    trained = report_in(folder, f"train {options}")
    times = Counter()
    for row in trained["profile"]:
        kind = next((LAYERS[name] for name in LAYERS if row["layer"].startswith(name)), "other")
        times[kind] += 1e3 * row["seconds_per_step"]
    return times


def torch_milliseconds(batch, numbers):
    waves, out_dim = NumberEmbedding.waves, NumberEmbedding.out_dim
    width = numbers * (1 + out_dim)
    shapes = [(numbers, waves, out_dim), (width,)]
    for inputs, units in (width, UNITS), (UNITS, UNITS), (UNITS, 1):
        shapes += [(MEMBERS, inputs, units), (MEMBERS, 1, units)]
    weights = [(0.05 * torch.randn(shape)).requires_grad_() for shape in shapes]
    embedding, scale, *dense = weights
    optimizer = torch.optim.AdamW(weights, fused=True)
    rows, labels, rates = torch.randn(batch, numbers), torch.randn(batch, 1), torch.rand(waves) + 1

    def step():
        x = rows / torch.sqrt(1 + (rows / 3) ** 2)
        embedded = torch.einsum("bnw,nwe->bne", torch.sin(x[..., None] * rates) / rates, embedding)
        x = (torch.cat([x, embedded.flatten(1)], 1) * scale).expand(MEMBERS, -1, -1)
        for matrix, bias in dense[:2], dense[2:4]:
            x = functional.dropout(torch.baddbmm(bias, x, matrix).relu(), 0.1)
        optimizer.zero_grad()
        ((torch.baddbmm(dense[5], x, dense[4]) - labels) ** 2).mean().backward()
        optimizer.step()

    step()
    start = time.process_time()
    for _ in range(STEPS):
        step()
    return 1e3 * (time.process_time() - start) / STEPS


def main():
    torch.set_num_threads(1)
    kinds = [*LAYERS.values(), "other"]
    print(f"| Batch | Numbers | {' | '.join(kinds)} | ms for a step | PyTorch's |")
    print("|--:" * (len(kinds) + 4) + "|")
    for batch, numbers in SIZES:
        with TemporaryDirectory() as name:
            own = own_milliseconds(Path(name), batch, numbers)
        times = *(own[kind] for kind in kinds), own.total(), torch_milliseconds(batch, numbers)
        print(f"| {batch} | {numbers} | {' | '.join(f'{each:.2f}' for each in times)} |")


if __name__ == "__main__":
    main()
