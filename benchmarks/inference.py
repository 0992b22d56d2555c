"""Time inference beside ONNX Runtime and OpenVINO, which run nntcli's float32 export."""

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
from onnx_peers import open_session

import nntcli

PEER = [sys.executable, Path(__file__).with_name("onnx_peers.py")]
PEERS = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
TYPES = "FP32-FP32", "BF16-BF16", "QINT8-BF16"
THREADS = len(os.sched_getaffinity(0))


def prepare(folder, name, batch):
    """Writes the model, its data, and in float32 its weights and its ONNX file.

    Returns the model's path and its number of batches.
    """
    batches, description = for_inference(name, batch)
    path = write_model(folder, description, batches)
    if not path.with_suffix(".onnx").exists():  # they serve every batch size
        with nntcli.Network(path) as network:
            network.export(path.with_suffix(".safetensors"))
            network.export(path.with_suffix(".onnx"))
    return path, batches


def time_commands(folder, name, batch, types, rounds):
    """For each peer and each of nntcli's types: ms for a batch in the median run, and MiB."""
    path, batches = prepare(folder, name, batch)
    data, output = path.with_name("data.dat"), path.with_name("out.npy")
    ours = *NNTCLI, "infer", path, "--json", f"--set=test_set.path={data}", "--output", output
    theirs = path.with_suffix(".onnx"), data, batch, batches, THREADS, output
    commands = {title: (*PEER, peer, *theirs) for title, peer in PEERS.items()}
    commands |= {kind: (*ours, f"--set=model.model_tensor_type={kind}") for kind in types}
    runs = {title: [] for title in commands}
    for _ in range(rounds):  # in turns, so that a busy moment does not fall on one alone
        for title, command in commands.items():
            runs[title].append(measure(*command))
    # The first run may compile kernels. That adds to its peak, but is not timed.
    times = {t: median(warm_time(r, batches) for r, _ in own) for t, own in runs.items()}
    return times, {title: own[-1][1] for title, own in runs.items()}


def warm_time(report, batches):
    """Milliseconds for a batch. The peers warm up first, so nntcli's first batch is left out."""
    if first := report.get("first_batch_seconds"):
        return 1e3 * (report["seconds"] - first) / (batches - 1)
    return 1e3 * report["seconds"] / batches


def time_calls():
    """Microseconds for one row of `mlp`, through each Python interface."""
    with TemporaryDirectory() as folder:
        path, _ = prepare(Path(folder), "mlp", 32)
        session = open_session(path.with_suffix(".onnx"), THREADS)
        (port,) = session.get_inputs()
        row = np.random.default_rng(0).random((1, *port.shape[1:]), np.float32)
        with nntcli.Network(path, path.with_suffix(".safetensors")) as network:
            calls = lambda: network.predict(row), lambda: session.run(None, {port.name: row})
            np.testing.assert_allclose(calls[0](), calls[1]()[0], atol=1e-4)
            return [1e3 * median(repeat(call, number=1000, repeat=31)) for call in calls]


@click.command(help=__doc__ + " NAMES are models, or the sets `main` (the default) and `odd`.")
@click.argument("names", nargs=-1)
@click.option("--type", "types", multiple=True, default=TYPES, help="nntcli's; repeatable.")
@click.option("--batch", "batches", multiple=True, default=(1, 32), help="Repeatable.")
@click.option("--rounds", default=3, help="The runs of each command.")
def main(names, types, batches, rounds):
    ratios = {kind: [] for kind in types}
    print("Times are in ms. In brackets are the speed over the faster peer's, and the peak.\n")
    print(f"| Model | Batch | {' | '.join([*PEERS, *types])} |")
    print(f"|---|--:|{'--:|' * (len(PEERS) + len(types))}")
    for name in chosen(names):
        with TemporaryDirectory() as folder:
            for batch in batches:
                times, peaks = time_commands(Path(folder), name, batch, types, rounds)
                cells = [f"{times[peer]:.3g} ({peaks[peer]:.0f} MiB)" for peer in PEERS]
                for kind in types:
                    speed = min(times[peer] for peer in PEERS) / times[kind]
                    ratios[kind].append(speed)
                    cells.append(f"{times[kind]:.3g} ({speed:.2f}x, {peaks[kind]:.0f} MiB)")
                print(f"| {name} | {batch} | {' | '.join(cells)} |", flush=True)
    print()
    for kind, own in ratios.items():
        print(f"{kind}: geometric mean {geometric_mean(own):.2f}x, worst {min(own):.2f}x")
    if "mlp" in chosen(names):
        ours, theirs = time_calls()
        print(f"\nOne row of `mlp`: `predict` {ours:.1f} µs, ONNX Runtime {theirs:.1f} µs")


if __name__ == "__main__":
    main()
