"""Follow the photo tutorial on Fashion-MNIST, and compare picture folders with raw records."""

import re
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import numpy as np
from compare import NNTCLI, time_epochs
from overheads import timed
from PIL import Image

from nntcli.config.load import load_spec

ROOT = Path(__file__).parents[1]
DATA = ROOT / "datasets" / "fashion-mnist"
TUTORIAL = ROOT / "docs" / "tutorials" / "photos.md"
IMAGENET = "--scale=0.00392157", "--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"
PER_CLASS = 20  # pictures to train on
PAIRS = 7


def write_pictures(folder, part, per_class=None):
    """Writes the `train` or `test` part as PNG files, with a folder for each class."""
    with np.load(DATA / f"{part}.npz") as data:
        x, y = data["x"], data["y"]
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
        for number in np.flatnonzero(y == label)[:per_class]:
            Image.fromarray(x[number]).save(folder / str(label) / f"{number}.png")
    return x, y


def tutorial_figures(scratch, network, tensor_type):
    """Yields a description and a result for each training run of the tutorial."""
    write_pictures(scratch / "pictures" / "train", "train", PER_CLASS)
    write_pictures(scratch / "pictures" / "test", "test")
    timed("import", network, "--output", scratch / "resnet18.yaml", *IMAGENET)
    page, model = TUTORIAL.read_text(), scratch / "mine.yaml"
    model.write_text(re.search(r"(?s)# mine.yaml\n(.*?)```", page)[1])
    deeper = (
        *("--weights", scratch / "mine.safetensors", "--no-save", "--epochs=2"),
        *("--set=model.freeze_before=layer4.0.conv1", "--set=optimizer.learning_rate=1e-5"),
        "--memory-budget=160MiB",
    )
    quantized = f"--set=model.model_tensor_type={tensor_type}"
    runs = {
        "A new head": (),
        "Then the last stage, in 160 MiB": deeper,
        f"A new head, in {tensor_type}": (quantized, "--no-save"),
    }
    for what, options in runs.items():
        seconds, report, peak = timed("train", model, *options)
        yield what, f"{report['test']['accuracy']:.1%} in {seconds:.0f} s and {peak:.0f} MiB"
    # In turns, so that a busy moment does not fall on one type alone.
    variants = (), (quantized,), ("--set=model.augment=true",)
    rounds = [[uncached_step(model, *options) for options in variants] for _ in range(PAIRS)]
    plain, fast, augmented = np.transpose(rounds)
    yield "An uncached step in float32", f"{median(plain):.0f} ms"
    speed = ratio_text(plain / fast, "as fast")
    yield f"An uncached step in {tensor_type}", f"{median(fast):.0f} ms, {speed}"
    cost = ratio_text(augmented / plain, "as long")
    yield "An uncached step in float32 with `augment`", f"{median(augmented):.0f} ms, {cost}"


def ratio_text(ratios, words):
    return f"{median(ratios):.2f}x {words} ({min(ratios):.2f} to {max(ratios):.2f})"


def uncached_step(model, *options):
    """Milliseconds for a step that runs the frozen backbone too."""
    uncached = "--set=model.cache_features=false", "--epochs=4", "--no-save", "--json"
    batches = 10 * PER_CLASS // load_spec(model).model.batch_size
    return time_epochs(batches, *NNTCLI, "train", model, *uncached, *options)[0]


def folders_over_records(scratch):
    """The time of an epoch from a cached picture folder, over that from a file of raw records."""
    x, y = write_pictures(scratch / "all", "train")
    np.hstack([x.reshape(len(x), -1), np.eye(10)[y]]).astype("f4").tofile(scratch / "all.dat")
    model = scratch / "small.yaml"
    model.write_text(
        """
        model: {loss: cross, epochs: 30}
        layers:
          - {type: input, input_shape: 1:28:28, flatten: true}
          - {type: fully_connected, unit: 128, activation: relu}
          - {type: fully_connected, unit: 10, activation: softmax}
        """
    )

    def epoch(name):
        keys = f"--set=train_set.path={scratch / name}", "--set=train_set.scale=0.00392157"
        return time_epochs(1, *NNTCLI, "train", model, *keys, "--no-save", "--json")[0]

    return median(epoch("all") / epoch("all.dat") for _ in range(5))


@click.command(help=__doc__ + " NETWORK is the tutorial's resnet18.onnx.")
@click.argument("network")
@click.option("--type", "tensor_type", default="QINT8-BF16", help="Of the quantized runs.")
def main(network, tensor_type):
    print("| What | Figure |\n|---|--:|")
    with TemporaryDirectory() as folder:
        for what, figure in tutorial_figures(Path(folder), network, tensor_type):
            print(f"| {what} | {figure} |", flush=True)
        ratio = folders_over_records(Path(folder))
        print(f"| An epoch of a small MLP from cached pictures, over raw records | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
