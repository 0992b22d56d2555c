"""The header must tell a program how to make the inputs from tables, pictures and sounds."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from nntcli.config.values import Shape
from nntcli.data.ports import Port
from nntcli.data.preparation import Preparation
from nntcli.data.resizing import Resizing
from nntcli.data.scaling import Scale
from nntcli.exchange.c.preprocessing import preprocessing_notes
from tests.exchange.c.library import Library, check_model, check_predictions, open_model
from tests.exchange.c.programs import export_object, link, needs
from tests.exchange.c.test_training import write_model
from tests.harness import dense, nntcli, source, write_columns

pytestmark = needs("cc")

# Prints the sample for a missing depth, that town and a flow of 2.5.
ENCODER = """
#include <stdio.h>
#include <string.h>
#include "net.h"

int main(void) {
    const char *names[] = NET_INPUT0_COLUMN_NAMES, *towns[] = NET_INPUT0_COLUMN1_CATEGORIES;
    int starts[NET_INPUT0_COLUMN_COUNT] = NET_INPUT0_COLUMN_STARTS;
    float row[NET_INPUT0_SIZE] = {0};
    row[starts[0]] = NET_INPUT0_COLUMN0_FILL;
    for (int i = 0; i < NET_INPUT0_COLUMN1_CATEGORY_COUNT; i++)
        row[starts[1] + i] = !strcmp(towns[i], "Zürich */");
    row[starts[2]] = 2.5;
    for (int i = 0; i < NET_INPUT0_SIZE; i++) printf("%g ", row[i]);
    return printf("%s", names[2]) < 0;
}
"""


def header_text():
    return " ".join(Path("net.h").read_text().split())


def test_a_table_is_encoded_as_the_header_says(folder, random):
    towns, numbers = ["Bern", "Genf", "Zürich */"], random.integers(-99, 0, (2, 18)) / 4
    town, label, median = np.arange(18) % 3, np.arange(18) // 9, np.median(numbers[0, 1:])
    columns = {"depth": ["", *numbers[0, 1:]], "town": np.take(towns, town), "flow": numbers[1]}
    write_columns("train.csv", columns | {"state": np.take(["dry", "wet"], label)})
    layers = [source(5), dense("out", 2, activation="softmax")]
    write_model(layers, train_set={"path": "train.csv", "standardize": True, "missing": "median"})
    numbers[0, 0] = median
    x = np.column_stack([numbers[0], np.eye(3)[town], numbers[1]])
    check_model([x], [np.eye(2)[label]])

    Path("encoder.c").write_text(ENCODER)
    printed = subprocess.run([link("encoder.c")], capture_output=True, text=True).stdout
    assert printed == f"{median:g} 0 0 1 2.5 flow"


def test_the_header_describes_dates_markers_and_indices(folder):
    days = ["1970-01-02 06:30", "", "1970-03-01 00:00", "1970-01-05 12:00"]
    write_columns("train.csv", {"shop": [*"aaab"], "day": days, "y": [0, 1, 0, 1]})
    layers = [
        source(12),
        {"name": "shop", "type": "embedding", "input_shape": 1, "in_dim": 2, "out_dim": 2},
        {"name": "all", "type": "concat", "input_layers": "in, shop"},
        dense("out", 2, activation="softmax"),
    ]
    keys = {"path": "train.csv", "dates": "day", "indices": "shop", "missing": "mark"}
    write_model(layers, {"batch_size": 4}, keys | {"standardize": "robust"})
    # The second row has each part's FILL.
    numbers = [[1, 1, 2, 6.5], [4, 1, 2, 6.5], [59, 3, 1, 0], [4, 1, 5, 12]]
    x = np.column_stack([numbers, np.eye(7)[[4, 0, 6, 0]], [0, 1, 0, 0]])
    check_model([x, np.array([[0], [0], [0], [1]])], [np.eye(2)[[0, 1, 0, 1]]])
    for line in (
        "NET_INPUT0_COLUMN_STARTS {0, 1, 2, 3, 4, 11}",
        'NET_INPUT0_COLUMN3_NAME "day"',
        'NET_INPUT0_COLUMN3_PART "hour" #define NET_INPUT0_COLUMN3_FILL 6.5',
        'NET_INPUT0_COLUMN4_CATEGORIES {"Monday",',
        'NET_INPUT0_COLUMN5_PART "missing"',
        'NET_INPUT1_COLUMN0_CATEGORIES {"a", "(other)"} #define NET_INPUT1_COLUMN0_FILL 1',
    ):
        assert line in header_text()


def test_windows_and_values_that_float32_would_round(folder, random):
    times, levels = 1.8e9 + np.arange(20), random.normal(size=20)
    write_columns("train.csv", {"time": times, "level": levels})
    keys = {"path": "train.csv", "standardize": True, "window": 3, "horizon": 1}
    write_model([source("3:2") | {"flatten": True}, dense("out", 1)], train_set=keys)
    assert any("loses much of the values of [in]:" in notice for notice in export_object())
    assert "3 consecutive rows of a table, oldest first" in header_text()
    assert '_NAMES {"time", "level"}' in header_text()
    assert "#define NET_HORIZON 1" in header_text()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["forecast", "anomaly", "classification"])
def test_the_starters_for_recordings(folder, random, task):
    rows = np.float32(np.resize([0, 4, 1, 2], (2, 100)).T + random.normal(0, 0.1, (100, 2)))
    columns = {"a": rows[:, 0].tolist(), "b": rows[:, 1].tolist(), "class": np.arange(100) // 50}
    write_columns("t.csv", columns)
    keys = {"forecast": ["label=b", "steps=6", "ignore=class"]}.get(task, [])
    settings = ["model.epochs=1", *(f"train_set.{key}" for key in ("window=8", *keys))]
    nntcli("init", "t.csv", "--task", task, *(f"--set={setting}" for setting in settings))
    nntcli("train")
    export_object(weights="model.safetensors")
    with Library() as net:
        check_predictions(net, [rows[:96].reshape(12, 1, 8, 2)], "model.safetensors")
    assert ("#define NET_STEPS 6" in header_text()) == (task == "forecast")
    assert ("#define NET_ERROR_SCALES {" in header_text()) == (task == "anomaly")


def test_sounds_are_given_as_raw_samples(folder, random):
    samples = np.zeros((12, 600), np.float32)
    for number, clip in enumerate(samples):
        path = Path("sounds", ["hum", "knock"][number // 6], f"{number:02}.wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        clip[:500] = random.uniform(-1, 1, 500)
        soundfile.write(path, clip[:500], 8000, "FLOAT")
    spectrogram = {"type": "log_mel", "sample_rate": 8000, "bands": 8, "dynamic_range": 60}
    augment = {"type": "preprocess_spectrogram", "time_shift": 0.2, "flatten": True}
    layers = [source(600), spectrogram, augment, dense("out", 2, activation="softmax")]
    write_model(layers, train_set={"path": "sounds"})
    check_model([samples], [np.eye(2)[np.arange(12) // 6]])
    assert "a clip of 600 values of sound" in header_text()
    assert "#define NET_SOUND_RATE 8000" in header_text()


def test_pictures_are_prepared_as_the_header_says(folder, random):
    samples = []
    for number in range(12):
        path = Path("pictures", ["cat", "dog"][number // 6], f"{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8))
        picture.save(path)
        cropped = picture.resize((8, 6), Image.Resampling.BICUBIC).crop((2, 1, 6, 5))
        samples.append(np.transpose(cropped, (2, 0, 1)).ravel())
    keys = {"path": "pictures", "scale": 0.01, "resize": 6, "resize_filter": "bicubic"}
    layers = [source("3:4:4") | {"flatten": True}, dense("out", 2, activation="softmax")]
    write_model(layers, train_set=keys)
    check_model([np.array(samples)], [np.eye(2)[np.arange(12) // 6]])
    assert (
        "its shorter side is resized to 6 with Pillow's bicubic filter, and 4 rows of 4 are cut "
        "from its centre. Its planes are red, green and blue, from 0 to 255. */"
    ) in header_text()
    assert '#define NET_CLASS_NAMES {"cat", "dog"}' in header_text()


@pytest.mark.parametrize(
    ("mode", "steps"),
    [("crop", "just cover 4 rows of 5.*cut from its centre"), ("pad", "fit within.*among zeros")],
)
def test_the_header_says_how_a_picture_is_fitted(folder, mode, steps):
    write_model([source("3:4:5"), dense("out", 2)])
    preparation = Preparation(resizing=Resizing(mode=mode))
    (note,) = preprocessing_notes(open_model().spec, preparation, Port("in", Shape(3, 4, 5)))
    assert re.search(steps, note.about)


def test_a_scale_that_is_only_for_picture_files_is_left_to_the_program(folder):
    write_model([source("3:4:4"), dense("out", 2)])
    preparation = Preparation(picture_scale=Scale(0.5, [1, 2, 3], [4]))
    (note,) = preprocessing_notes(open_model().spec, preparation, Port("in", Shape(3, 4, 4)))
    assert note.values == {"PICTURE_SCALE": 0.5, "PICTURE_MEAN": [1, 2, 3], "PICTURE_STD": [4]}
