"""Time whole models with nntcli, PyTorch and JAX, one process each, and print a Markdown table."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import click
import numpy as np
from models import MODELS, chosen, for_inference

from nntcli.config.load import load_spec
from nntcli.training.model import Model

NNTCLI = [sys.executable, "-m", "nntcli"]
PEER = [sys.executable, Path(__file__).with_name("peer.py")]
PEERS = "torch", "torch-nhwc", "torch-bf16", "torch-compile", "jax"
EPOCHS = 4


def write_model(folder, description, batches):
    """Writes the model file, and random training data beside it. Returns the model's path."""
    path, random = folder / "model.yaml", np.random.default_rng(0)
    path.write_text(json.dumps(description | {"train_set": {"path": "data.dat"}}))
    (x,), (y,), *_ = Model(load_spec(path), None, 1).ports
    with (folder / "data.dat").open("wb") as file:
        for _ in range(batches * description["model"]["batch_size"]):
            values = random.random(x.shape.size, np.float32)
            if x.limits is not None:  # the inputs are token numbers
                values = np.float32(np.floor(values * (x.limits - 1)))
            file.write(values)
            file.write(np.float32(np.arange(y.shape.size) == random.integers(y.shape.size)))
    return path


def measure(*command):
    """Runs a command. Returns its JSON report, and its peak resident size in MiB."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        report, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{' '.join(map(str, command))} failed")
    # Prefer the command's own figure: `ru_maxrss` starts at this process's size, which may be more.
    report = json.loads(report) | {"peak_with_children": 1024 * usage.ru_maxrss}
    return report, report.get("peak_rss_bytes", report["peak_with_children"]) / 2**20


def report_in(folder, command):
    """Runs a line of nntcli's arguments in that folder, and returns its JSON report."""
    arguments = [*NNTCLI, *command.split(), "--json"]
    return json.loads(subprocess.run(arguments, cwd=folder, capture_output=True, check=True).stdout)


def time_epochs(batches, *command):
    """Milliseconds for a step in the median epoch after the first, and the peak in MiB."""
    report, peak = measure(*command)
    return 1e3 * median(epoch["seconds"] for epoch in report["epochs"][1:]) / batches, peak


def time_nntcli(command, path, batches, kind):
    options = path, "--json", f"--set=model.model_tensor_type={kind}"
    measure(*NNTCLI, "train", *options)  # compiles the kernels, and saves weights for `infer`
    if command == "train":
        return time_epochs(batches, *NNTCLI, "train", *options, "--epochs", EPOCHS)
    files = (
        "--set",
        f"test_set.path={path.with_name('data.dat')}",
        "--output",
        path.with_name("out.npy"),
    )
    runs = [measure(*NNTCLI, "infer", *options, *files) for _ in range(EPOCHS)]
    return 1e3 * median(report["seconds"] for report, _ in runs[1:]) / batches, runs[-1][1]


@click.command(help=__doc__ + " NAMES are models, or the sets `main` (the default) and `odd`.")
@click.argument("names", nargs=-1)
@click.option("--peers", default="torch,torch-nhwc,jax", help=f"Some of: {', '.join(PEERS)}.")
@click.option("--type", "kind", default="FP32-FP32", help="nntcli's model_tensor_type.")
@click.option(
    "--infer", "infer_batch", type=int, help="Time inference at this batch, beside PyTorch."
)
def main(names, peers, kind, infer_batch):
    if unknown := set(peers.split(",")) - set(PEERS):
        raise click.BadParameter(f"there is no peer {min(unknown)}", param_hint="--peers")
    command, ratios = "infer" if infer_batch else "train", []
    peers = [peer for peer in peers.split(",") if not (infer_batch and peer == "jax")]
    print("| Model | nntcli, ms | Fastest peer, ms | Speed | nntcli, MiB | Leanest peer, MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in chosen(names):
        batches, description = for_inference(name, infer_batch) if infer_batch else MODELS[name]
        with TemporaryDirectory() as folder:
            path = write_model(Path(folder), description, batches)
            theirs = {p: time_epochs(batches, *PEER, p, command, path, EPOCHS) for p in peers}
            time, peak = time_nntcli(command, path, batches, kind)
        fastest, leanest = min(theirs, key=theirs.get), min(peak for _, peak in theirs.values())
        ratios.append(theirs[fastest][0] / time)
        figures = (
            f"{time:.3g}",
            f"{theirs[fastest][0]:.3g} ({fastest})",
            f"{ratios[-1]:.2f}x",
            f"{peak:.0f}",
            f"{leanest:.0f}",
        )
        print(f"| {name} | {' | '.join(figures)} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
