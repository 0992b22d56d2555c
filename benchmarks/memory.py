"""Compare measured and predicted peak memory, and measure what a memory budget costs in time."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread

from compare import NNTCLI, measure, write_model
from models import MAIN

MIB = 2**20
EPOCHS, ROUNDS = 6, 3
TIMED = "resnet18", "vgg16"
PEAK_HEADERS = "Peak", "Predicted", "Arena over bound"


def run(command, path, *options):
    return measure(*NNTCLI, command, path, "--json", *options)[0]


def step_seconds(report):
    return median(epoch["seconds"] for epoch in report["epochs"][1:])


def peak_columns(path, *budget):
    """The figures under PEAK_HEADERS."""
    plan, trained = run("plan", path, *budget), run("train", path, "--epochs", 2, *budget)
    slack = plan["arena_bytes"] / plan["lower_bound_bytes"] - 1
    sizes = trained["peak_rss_bytes"], plan["predicted_peak_bytes"]
    return [*(f"{size / MIB:.1f}" for size in sizes), f"{slack:.1%}"]


def evict(pid, folder):
    """Keep writing out and dropping the pages of a process's swap file, for as long as it runs."""
    while Path(f"/proc/{pid}/fd/0").exists():
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                if link.readlink().is_relative_to(folder):
                    with link.open("rb") as file:
                        while link.exists():
                            os.fdatasync(file)
                            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def evicted_step_seconds(path, *options):
    """The time when the swap file is read from the disk, and not from the page cache."""
    with TemporaryDirectory(dir="/var/tmp") as folder:
        command = [*NNTCLI, "train", path, "--json", f"--set=model.fsu_path={folder}", *options]
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        with subprocess.Popen(list(map(str, command)), **streams) as process:
            Thread(target=evict, args=(process.pid, folder)).start()
            return step_seconds(json.load(process.stdout))


def slowdown_columns(path):
    """In 128 MiB: the peak, its prediction, and the expected, measured and evicted slowdowns."""
    usual, rounds = ("--no-save", "--epochs", EPOCHS), []
    tight = *usual, "--memory-budget", "128MiB"
    for _ in range(ROUNDS):
        plain, report = step_seconds(run("train", path, *usual)), run("train", path, *tight)
        rounds.append((step_seconds(report) / plain, evicted_step_seconds(path, *tight) / plain))
    plan = run("plan", path, *tight[-2:])
    ratios = plan["expected_slowdown"], *map(median, zip(*rounds, strict=True))
    sizes = report["peak_rss_bytes"], plan["predicted_peak_bytes"]
    return [*(f"{size / MIB:.1f}" for size in sizes), *(f"{ratio:.2f}x" for ratio in ratios)]


def inference_text(path):
    options = "--batch-size", 1, f"--set=test_set.path={path.with_name('data.dat')}"
    plain, tight = (run("infer", path, *options, *more) for more in ([], ["--memory-budget=64MiB"]))
    peak, ratio = tight["peak_rss_bytes"] / MIB, tight["seconds"] / plain["seconds"]
    return f"{peak:.1f} MiB, and {ratio:.1f}x the time"


def row(*columns):
    print(f"| {' | '.join(columns)} |", flush=True)


def main(names):
    row("Model", *PEAK_HEADERS, "Smallest budget", *PEAK_HEADERS)
    print("|---|" + "--:|" * 7)
    with TemporaryDirectory() as scratch:
        paths = {}
        for name in names:
            Path(scratch, name).mkdir()
            batches, description = MAIN[name]
            path = paths[name] = write_model(Path(scratch, name), description, batches)
            least = run("plan", path, "--show-memory")["smallest_budget_bytes"]
            row(
                name,
                *peak_columns(path),
                str(least // MIB),
                *peak_columns(path, "--memory-budget", least),
            )
        print(
            "\n| In 128 MiB | Peak | Predicted | Expected time | Time | Time with pages evicted |"
        )
        print("|---|" + "--:|" * 5)
        for name in (name for name in TIMED if name in paths):
            row(name, *slowdown_columns(paths[name]))
        if "resnet18" in paths:
            print(f"\n`resnet18` infers at batch 1 in 64 MiB: {inference_text(paths['resnet18'])}.")


if __name__ == "__main__":
    main(sys.argv[1:] or MAIN)
