"""Time everything but the steps themselves: starting, compiling, planning, and sharing the CPUs."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from compare import NNTCLI, measure, time_epochs, write_model
from models import MAIN, model, normed


def timed(*arguments):
    """Runs nntcli. Returns the seconds, the JSON report and the peak in MiB."""
    start = perf_counter()
    report, peak = measure(*NNTCLI, *arguments, "--json")
    return perf_counter() - start, report, peak


def outside_epochs(path, peak_key="peak_rss_bytes"):
    """The seconds that a training run spends outside its epochs, and its peak in MiB."""
    seconds, report, _ = timed("train", path, "--epochs", 4)
    return seconds - sum(epoch["seconds"] for epoch in report["epochs"]), report[peak_key] / 2**20


def help_seconds():
    start = perf_counter()
    subprocess.run([*NNTCLI, "--help"], capture_output=True, check=True)
    return perf_counter() - start


def step_time(path, *options):
    return time_epochs(1, *NNTCLI, "train", path, "--json", "--no-save", "--epochs", 8, *options)[0]


def figures(scratch):
    paths = {}
    for name in ("lenet", "mlp", "transformer", "resnet18"):
        (scratch / name).mkdir()
        batches, description = MAIN[name]
        paths[name] = write_model(scratch / name, description, batches)
        os.environ["NNTCLI_CACHE_DIR"] = str(scratch / name / "cache")
        seconds, peak = outside_epochs(paths[name], "peak_with_children")
        yield f"`{name}` on an empty cache, outside its epochs", f"{seconds:.1f} s, {peak:.0f} MiB"
    os.environ["NNTCLI_CACHE_DIR"] = str(scratch / "lenet" / "cache")
    yield "`nntcli --help`", f"{median(help_seconds() for _ in range(9)):.3f} s"
    seconds, peak = map(
        median, zip(*(outside_epochs(paths["lenet"]) for _ in range(5)), strict=True)
    )
    yield "`lenet` on a warm cache, outside its epochs", f"{seconds:.2f} s, {peak:.0f} MiB"
    test_set = f"--set=test_set.path={paths['lenet'].with_name('data.dat')}"
    yield (
        "`eval` of `lenet` on 3,200 samples",
        f"{median(timed('eval', paths['lenet'], test_set)[0] for _ in range(5)):.2f} s",
    )

    deep = scratch / "deep.yaml"
    deep.write_text(
        json.dumps(model("32:16:16", [n for _ in range(500) for n in normed(32)], 16, 1, "mse")[1])
    )
    yield (
        "`plan` of 1,000 convolution and batch norm layers",
        f"{median(timed('plan', deep)[0] for _ in range(3)):.2f} s",
    )

    gains = (
        step_time(paths["resnet18"], "--threads", 1) / step_time(paths["resnet18"], "--threads", 2)
        for _ in range(3)
    )
    yield "`resnet18`, two threads over one", f"{median(gains):.2f}x"
    for name in ("lenet", "resnet18"):
        with ThreadPoolExecutor() as pool:
            ratios = [
                max(pool.map(step_time, [paths[name]] * 2)) / step_time(paths[name])
                for _ in range(3)
            ]
        yield f"`{name}`, two runs at once over one alone", f"{median(ratios):.2f}x"
    # The model memorizes its few samples, so gradients and Adam's moments become denormal or zero.
    options = "--no-save", "--set=optimizer.learning_rate=0.003"
    (scratch / "few").mkdir()
    epochs = timed(
        "train", write_model(scratch / "few", MAIN["mlp"][1], 2), *options, "--epochs", 6000
    )[1]["epochs"]
    early, late = (
        median(epoch["seconds"] for epoch in part) for part in (epochs[:100], epochs[-100:])
    )
    yield (
        f"`mlp`, steps at a loss of {epochs[-1]['train_loss']:.0e} over the first ones",
        f"{late / early:.2f}x",
    )


if __name__ == "__main__":
    print("| What | Figure |\n|---|--:|")
    with TemporaryDirectory() as folder:
        for what, figure in figures(Path(folder)):
            print(f"| {what} | {figure} |", flush=True)
