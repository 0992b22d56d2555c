"""Time inference beside ONNX Runtime, which runs nntcli's export, and print Markdown tables."""

import os
import sys
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from timeit import repeat

import click
import numpy as np
from compare import NNTCLI, measure, write_model
from models import chosen, for_inference
from onnx_peer import open_session

import nntcli

PEER = [sys.executable, Path(__file__).with_name("onnx_peer.py")]
THREADS = len(os.sched_getaffinity(0))
ROUNDS, BATCHES = 5, (1, 32)


def exported(folder, name, batch):
    """Writes the model, its weights and its ONNX file. Returns its path and number of batches."""
    batches, description = for_inference(name, batch)
    path = write_model(folder, description, batches)
    with nntcli.Network(path) as network:
        network.export(path.with_suffix(".safetensors"))
        network.export(path.with_suffix(".onnx"))
    return path, batches


def time_commands(name, batch):
    """For nntcli and for ONNX Runtime: milliseconds for a batch in the median run, and MiB."""
    with TemporaryDirectory() as folder:
        path, batches = exported(Path(folder), name, batch)
        data, output = path.with_name("data.dat"), path.with_name("out.npy")
        ours = *NNTCLI, "infer", path, "--json", f"--set=test_set.path={data}", "--output", output
        theirs = *PEER, path.with_suffix(".onnx"), data, batch, batches, THREADS, output
        measure(*ours)  # compiles the kernels
        rounds = [(measure(*ours), measure(*theirs)) for _ in range(ROUNDS)]
    return [
        (1e3 * median(report["seconds"] for report, _ in runs) / batches, runs[-1][1])
        for runs in zip(*rounds, strict=True)
    ]


def time_calls():
    """Microseconds for one row of `mlp`, through each Python interface."""
    with TemporaryDirectory() as folder:
        path, _ = exported(Path(folder), "mlp", 32)
        session = open_session(path.with_suffix(".onnx"), THREADS)
        (port,) = session.get_inputs()
        row = np.random.default_rng(0).random((1, *port.shape[1:]), np.float32)
        with nntcli.Network(path, path.with_suffix(".safetensors")) as network:
            calls = lambda: network.predict(row), lambda: session.run(None, {port.name: row})
            np.testing.assert_allclose(calls[0](), calls[1]()[0], atol=1e-4)
            return [1e3 * median(repeat(call, number=1000, repeat=31)) for call in calls]


@click.command(help=__doc__ + " NAMES are models, or the sets `main` (the default) and `odd`.")
@click.argument("names", nargs=-1)
def main(names):
    ratios = []
    print("| Model | Batch | nntcli, ms | ONNX Runtime, ms | Speed | nntcli, MiB | Its MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in chosen(names):
        for batch in BATCHES:
            (time, peak), (their_time, their_peak) = time_commands(name, batch)
            ratios.append(their_time / time)
            times = f"{time:.3g} | {their_time:.3g} | {ratios[-1]:.2f}x"
            print(f"| {name} | {batch} | {times} | {peak:.0f} | {their_peak:.0f} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    print("\nOne row of `mlp`: `predict` {:.1f} µs, ONNX Runtime {:.1f} µs".format(*time_calls()))


if __name__ == "__main__":
    main()
