"""Train each model from a C program and with `nntcli train`, and print a Markdown table."""

import json
import subprocess
import time
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import click
from compare import EPOCHS, NNTCLI, measure, time_epochs, write_model
from models import MODELS, chosen
from safetensors.numpy import load_file

DRIVER = Path(__file__).parents[1] / "tests/exchange/c/driver.c"
ROUNDS, STARTS = 3, 15


def build_driver(path, *options):
    """Exports the model, and links the driver with it, in the model's folder."""
    measure(*NNTCLI, "export", path, "--output", path.with_name("net.o"), "--json", *options)
    link = ["cc", "-O2", "-I.", DRIVER, "net.o", "-pthread", "-o", "driver"]
    subprocess.run(link, cwd=path.parent, check=True)


def drive(folder, commands):
    """Returns all the values that the driver reports under each key."""
    output = subprocess.check_output([folder / "driver", *commands.split()], cwd=folder, text=True)
    values = {}
    for line in output.splitlines():
        for key, value in json.loads(line).items():
            values.setdefault(key, []).append(value)
    return values


def train_from_c(folder, batches):
    """Milliseconds for a step in the median epoch after the first, and the peak in MiB."""
    steps = EPOCHS * batches
    report = drive(folder, f"open net.safetensors 0 train data.dat {steps} save c.safetensors peak")
    epochs = [sum(report["step_seconds"][start:][:batches]) for start in range(0, steps, batches)]
    return 1e3 * median(epochs[1:]) / batches, report["peak_bytes"][0] / 2**20


def first_prediction(folder):
    """Milliseconds for a whole process that opens the model and predicts one sample."""
    times = []
    for _ in range(STARTS):
        start = time.perf_counter()
        drive(folder, "open net.safetensors 0 predict data.dat 1 /dev/null")
        times.append(time.perf_counter() - start)
    return 1e3 * median(times)


def bits_of(path):
    return {name: values.tobytes() for name, values in load_file(path).items()}


def compare(path, batches):
    """The model's training set is data.dat beside it. Returns the speed and the table's cells."""
    folder, saved = path.parent, path.with_name("python.safetensors")
    build_driver(path)
    train = *NNTCLI, "train", path, "--json", "--no-shuffle", "--epochs", EPOCHS, "--save", saved
    rounds = [(train_from_c(folder, batches), time_epochs(batches, *train)) for _ in range(ROUNDS)]
    speed = median(python[0] / c[0] for c, python in rounds)
    return speed, (
        "same" if bits_of(saved) == bits_of(folder / "c.safetensors") else "DIFFERENT",
        f"{median(c[0] for c, _ in rounds):.3g}",
        f"{speed:.2f}x",
        f"{max(c[1] for c, _ in rounds):.1f}",
        f"{max(python[1] for _, python in rounds):.0f}",
        f"{(folder / 'net.o').stat().st_size / 1000:.0f}",
        f"{first_prediction(folder):.1f}",
    )


@click.command(help=__doc__ + " NAMES are models, or the sets `main` (the default) and `odd`.")
@click.argument("names", nargs=-1)
def main(names):
    columns = "Bits | Step, ms | Speed | C, MiB | Python, MiB | Object, KB | First prediction, ms"
    print(f"| Model | {columns} |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    speeds = []
    for name in chosen(names):
        batches, description = MODELS[name]
        with TemporaryDirectory() as folder:
            speed, cells = compare(write_model(Path(folder), description, batches), batches)
        speeds.append(speed)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(speeds):.2f}x, worst {min(speeds):.2f}x")


if __name__ == "__main__":
    main()
