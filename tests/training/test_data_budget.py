"""The budget while data is opened: in every process, and for data that takes much memory."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from nntcli import system
from nntcli.config.values import Shape
from nntcli.data.pictures.decoding import read_pixels
from tests.harness import dense, model_text, nntcli, report, source
from tests.marks import sweep

MIB = 2**20

# A process starts with the peak of its parent, so a small one stands between.
WATCHER = """
import json, resource, subprocess, sys
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
largest = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([done.returncode, done.stderr, largest, json.loads(done.stdout)]))
"""


class Run(NamedTuple):
    status: int
    errors: str
    largest_process: int
    report: dict


def watched(*arguments):
    command = [sys.executable, "-c", WATCHER, sys.executable, *map(str, arguments)]
    return Run(*json.loads(subprocess.check_output(command)))


def refused_and_then_held(budget, *arguments, program=("-m", "nntcli")):
    """The refused run, and the run with the budget that it names."""
    refused = watched(*program, *arguments, "--json", "--memory-budget", budget)
    assert refused.status == 2, refused.errors
    named = int(re.search(r"The smallest that can is (\d+)MiB", refused.errors)[1]) * MIB
    held = watched(*program, *arguments, "--json", "--memory-budget", named)
    assert held.status == 0, held.errors
    assert held.largest_process - MIB <= held.report["peak_rss_bytes"] <= named
    return refused, held


def photo(width, height, mode="RGB"):
    noise = np.random.default_rng(0).integers(256, size=(30, 40, 4), dtype=np.uint8)
    return Image.fromarray(noise).convert(mode).resize((width, height))


@pytest.fixture
def pictures(folder):
    """A trained model, and so its kernels. Then each set gets a large picture."""
    for name in ("train/a", "train/b", "valid/a", "valid/b"):
        Path(name).mkdir(parents=True)
        photo(8, 8).save(f"{name}/small.png")
    layers = [source("3:8:8") | {"flatten": True}, dense("y", 2, activation="softmax")]
    sets = {"train_set": {"path": "train"}, "valid_set": {"path": "valid"}}
    Path("model.yaml").write_text(model_text(layers, model={"loss": "cross"}, **sets))
    nntcli("train")
    nntcli("infer", "--input=train")
    photo(2400, 2000).save("train/a/large.png", compress_level=1)
    photo(3200, 2400).save("valid/b/larger.png", compress_level=1)


@pytest.mark.parametrize(
    "command", sweep(["train", "eval", "infer --input=valid/b/larger.png"], quick=1)
)
def test_a_picture_that_cannot_fit_is_refused_before_it_is_decoded(pictures, command):
    refused, held = refused_and_then_held(52 * MIB, *command.split())
    assert "valid/b/larger.png: decoding this picture takes" in refused.errors
    assert refused.largest_process <= 52 * MIB
    assert held.largest_process < refused.largest_process + 4 * 3200 * 2400 + 4 * MIB
    nntcli(*command.split(), "--memory-budget=52MiB")  # they are in the cache now


@pytest.mark.slow
def test_the_budget_that_is_named_for_a_picture_holds_the_model_too(pictures):
    """The batch is so large that even one piece of it takes more than the picture."""
    refused, _ = refused_and_then_held(52 * MIB, "train", "--set=model.batch_size=10000000")
    assert "larger.png" not in refused.errors


@pytest.mark.slow
def test_the_smallest_budget_of_a_plan_decodes_the_pictures(pictures):
    smallest = report("plan", "--show-memory")["smallest_budget_bytes"]
    assert 60 * MIB < report("train", "--memory-budget", smallest)["peak_rss_bytes"] <= smallest


@pytest.mark.slow
@pytest.mark.parametrize("call", ["fit()", "predict([[0] * 192])"])
def test_a_network_refuses_such_a_picture(pictures, call):
    program = """
import json, sys
from nntcli import InputError, Network, system
try:
    with Network("model.yaml", settings={"model.memory_budget": sys.argv[-1]}) as network:
        network.CALL
except InputError as error:
    print("{}")
    print(error, file=sys.stderr)
    sys.exit(2)
print(json.dumps({"peak_rss_bytes": system.peak_resident_bytes()}))
"""
    refused, _ = refused_and_then_held(56 * MIB, program=("-c", program.replace("CALL", call)))
    assert ".png: decoding" in refused.errors
    assert refused.largest_process <= 56 * MIB


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", "RGBA", {"compress_level": 1}),
        ("a.png", "P", {"compress_level": 1}),
        ("a.jpg", "RGB", {"progressive": True, "subsampling": 0}),
        ("a.tiff", "F", {}),
        ("a.tiff", "RGB", {"compression": "packbits", "strip_size": 2**30}),
        ("a.webp", "RGBA", {"method": 0}),
        ("a.gif", "L", {}),
    ],
)
def test_decoding_takes_no_more_than_was_foreseen(folder, name, mode, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(1600, 1200, mode).save(name, exif=exif, **options)

    def measure():
        foreseen = []
        system.bypass_heap_for_large_blocks()
        read_pixels(
            name, Shape(3, 64, 64), lambda size: foreseen.append(system.resident_bytes() + size)
        )
        return system.peak_resident_bytes() - foreseen[0]

    assert system.run_in_child(measure) <= 0


def write_table(inputs, classes, rows, name):
    values = np.random.default_rng(0).integers(1000, size=(rows, inputs)).tolist()
    lines = [[*map(name.format, range(inputs)), "y"]]
    lines += [[*row, name.format(number % classes)] for number, row in enumerate(values)]
    Path("data.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    layers = [source(inputs), dense("y", classes, activation="softmax")]
    keys = {"loss": "cross", "batch_size": 8, "validation_split": 0.25}
    data = {"path": "data.csv", "label": "y", "standardize": True}
    Path("model.yaml").write_text(model_text(layers, model=keys, train_set=data))


@pytest.mark.slow
@pytest.mark.parametrize(
    "table",
    [(16_000, 2, 16, "column {}"), (2, 9000, 18_000, "{} " + "größer " * 15)],
    ids=["columns", "classes"],
)
def test_many_names_are_refused_in_time_with_a_budget_that_holds(folder, table):
    write_table(*table)
    nntcli("compile")
    smallest = report("plan", "--show-memory")["smallest_budget_bytes"]
    for command in ("train", "eval"):
        refused, held = refused_and_then_held(48 * MIB, command)
        assert refused.largest_process <= 48 * MIB < held.largest_process
    assert report("train", "--memory-budget", smallest)["peak_rss_bytes"] <= smallest


@pytest.mark.slow
def test_dates_and_indices_keep_to_the_budget_that_is_named(folder):
    days = (np.datetime64("1950-01-01") + np.arange(24_000)).tolist()
    rows = (f"{day:%d/%m/%Y},shop {n % 8000},{n % 7}\n" for n, day in enumerate(days))
    Path("data.csv").write_text("day,shop,y\n" + "".join(rows))
    embedding = {"name": "shop", "type": "embedding", "in_dim": 8001, "out_dim": 2}
    joined = {"type": "concat", "input_layers": "in, shop"}
    layers = [source(10), embedding | {"input_shape": 1}, joined, dense("y", 1)]
    data = {"path": "data.csv", "dates": "day", "indices": "shop", "standardize": "robust"}
    keys = {"loss": "mse", "batch_size": 500}
    Path("model.yaml").write_text(model_text(layers, model=keys, train_set=data))
    nntcli("compile")
    refused, _ = refused_and_then_held(48 * MIB, "train")
    assert refused.largest_process <= 48 * MIB


@pytest.mark.slow
def test_the_search_for_a_plan_counts(folder):
    """With so many small layers, it would take more than the plain plan does."""
    layers = [source(8), *[{"type": "fully_connected", "unit": 8, "activation": "tanh"}] * 300]
    sets = {name: {"path": "data.dat"} for name in ("train_set", "valid_set")}
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse"}, **sets))
    np.ones((70, 16), np.float32).tofile("data.dat")
    nntcli("compile")
    refused, _ = refused_and_then_held(56 * MIB, "train")
    assert refused.largest_process <= 56 * MIB


@pytest.mark.slow
def test_a_prediction_that_is_too_low_is_corrected(folder, random):
    """Binding the steps takes 6 MiB more than nntcli knows, as it might with another Python."""
    program = """
from nntcli.cli.main import main
from nntcli.engine import Engine
load, held = Engine.load, {}
Engine.load = lambda *args: (held or held.update(a=b"x" * (6 << 20)), load(*args))[1]
main()
"""
    layers = [source(500), *(dense(name, 500) for name in "abcdefghijklmnopqrst")]
    sections = {"model": {"loss": "mse", "batch_size": 4}, "train_set": {"path": "data.dat"}}
    Path("model.yaml").write_text(model_text(layers, **sections))
    random.random((4, 1000), np.float32).tofile("data.dat")
    budget = report("plan")["predicted_peak_bytes"]
    run = watched("-c", program, "train", "--json", "--memory-budget", budget)
    assert run.status == 0, run.errors
    assert run.errors.count("To stay within") == 1
    assert run.report["peak_rss_bytes"] <= budget
