"""From a spreadsheet or a folder of photos to predictions, with `init`, `train` and `infer`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.harness import ROOT, model_text, nntcli, report
from tests.marks import sweep

PENGUINS = ROOT / "datasets" / "penguins" / "penguins.csv"
COLOURS = {"red": (200, 30, 30), "=green()": (30, 200, 30), "<b>blue": (30, 30, 200)}


pytestmark = pytest.mark.usefixtures("folder")


def write_table(path, header, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def read_table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_classes_from_a_table(random):
    x, site = random.normal(size=300), random.choice(["north", "south"], 300)
    kind = np.where((x > 0) == (site == "north"), "-yes", "no")
    columns = range(300), 1000 * x + 5000, kind, site, ["2024-01-02"] * 300, [1] * 300
    write_table(
        "t.csv", ["id", "size, in mm", "Kind", "site", "day", "one"], zip(*columns, strict=True)
    )
    assert report("init", "t.csv", "--label", "kind")["roles"] == {
        "id": "left out: an identifier",
        "size, in mm": "input: a number",
        "Kind": "label: 2 classes",
        "site": "input: 2 categories",
        "day": "left out: a date or a time",
        "one": "left out: always the same",
    }
    written = Path("model.yaml").read_text()
    assert "exists" in nntcli("init", "t.csv", status=2).stderr
    assert Path("model.yaml").read_text() == written
    nntcli("train", "--require", "valid_accuracy>=0.95")

    Path("t.csv").unlink()
    write_table(
        "new.csv", ["SITE", "size, in mm", "id"], [["north", 6500, "007"], ["south", 6500, "=1"]]
    )
    assert nntcli("infer", "--input", "new.csv").stdout.startswith("2  id 007  class -yes  probab")
    assert "none.csv: there is no such file or folder\n" in (
        nntcli("infer", "--input", "none.csv", status=2).stderr
    )
    for name in ("p.csv", "p.json", "p.npy"):
        nntcli("infer", "--input", "new.csv", "--output", name)
    rows, records = read_table("p.csv"), json.loads(Path("p.json").read_text())
    assert [row["label"] for row in rows] == ["'-yes", "no"]
    assert [record["label"] for record in records] == ["-yes", "no"]
    assert [each["id"] for each in (*rows, *records)] == ["007", "'=1", "007", "=1"]
    for row, record, values in zip(rows, records, np.load("p.npy").reshape(2, 2), strict=True):
        assert (
            np.float32([row["probability_-yes"], row["probability_no"]]).tolist() == values.tolist()
        )
        assert record["values"] == pytest.approx({"-yes": values[0], "no": values[1]})
        assert float(row["probability"]) == record["probability"] == pytest.approx(values.max())
    reported = report("infer", "--input", "new.csv")
    assert (reported["labels"][0][1]["label"], reported["identifiers"][1]) == ("no", {"id": "=1"})


@pytest.mark.slow
def test_a_large_number_to_predict():
    roles = report("init", PENGUINS, "--label", "body_mass_g")["roles"]
    assert roles["body_mass_g"] == "label: a number, 2 row(s) without it left out"
    assert report("train")["valid"]["rmse"] < 400  # the masses' own deviation is 800
    header, first, *_ = PENGUINS.read_text().splitlines()
    Path("new.csv").write_text(f"{header}\n{first}\n")
    nntcli("infer", "--input", "new.csv", "--output", "p.csv")
    assert float(read_table("p.csv")[0]["body_mass_g"]) == pytest.approx(3750, abs=500)


def test_classes_from_pictures(random):
    for name, colour in COLOURS.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(10):
            size = random.integers(90, 130), random.integers(180, 220), 3
            pixels = np.uint8(random.integers(50, size=size) + colour)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.jpg")
    assert report("init", "photos")["roles"]["red"] == "class: 10 pictures"
    nntcli("train", "--epochs", 20, "--require", "valid_accuracy>=1")
    Image.new("RGB", (640, 480), (60, 60, 220)).save("photo.png")
    assert nntcli("infer", "--input", "photo.png").stdout.startswith("photo.png  class <b>blue  ")
    several = ["photos/red/3.jpg", "photo.png", "photos/red/1.jpg"]
    labels = report("infer", "--input", *several)["labels"][0]
    assert [each["sample"] for each in labels] == several
    assert [each["label"] for each in labels] == ["red", "<b>blue", "red"]
    nntcli("infer", "--input", "photos/=green()", "--output", "p.csv")
    assert {(row["sample"][-6:], row["label"]) for row in read_table("p.csv")} == {
        (f"/{number}.jpg", "'=green()") for number in range(10)
    }


@pytest.mark.parametrize(
    ("labels", "role", "metric"),
    sweep(
        [
            (lambda x: (x > 0).astype(int), "label: 2 classes", "accuracy>0.9"),
            (lambda x: np.eye(2)[(x > 0).astype(int)], "label: 2 classes", "accuracy>0.9"),
            (lambda x: np.stack([300 * x, 100 * x], 1), "label: 2 number(s)", "rmse<30"),
        ],
        quick=1,
    ),
)
def test_arrays(random, labels, role, metric):
    x = random.normal(size=(400, 2, 3))
    np.savez("d.npz", x=x, y=labels(x[:, 0, 0]))
    assert report("init", "d.npz")["roles"]["y"] == role
    nntcli("train", "--epochs", 60, "--require", metric)


@pytest.mark.parametrize(
    ("arguments", "message"),
    sweep(
        [
            (["none.csv"], "no such file"),
            (["t.csv"], "neither classes nor numbers"),
            (["t.csv", "--label", "a"], "no column is left"),
            (["t.csv", "--label", "c"], "no column 'c'"),
            (["memos"], "only files such as memos/yes/1.m4a. Convert"),
            (["one.wav"], "Give the folder"),
        ],
        quick=2,
    ),
)
def test_what_init_cannot_use(arguments, message):
    write_table("t.csv", ["a", "id"], [(n % 2, n) for n in range(20)])
    Path("memos/yes").mkdir(parents=True)
    for name in "memos/yes/1.m4a", "one.wav":
        Path(name).touch()
    assert message in nntcli("init", *arguments, status=2).stderr
    assert not Path("model.yaml").exists()


@pytest.mark.parametrize(
    ("function", "unit"), sweep([("softmax", 3), ("sigmoid", 1), ("sigmoid", 2)], quick=1)
)
def test_balanced_classes_have_the_same_say(function, unit):
    """With nothing to tell them apart by, it predicts each class equally, whatever its share."""
    y = np.float32([0] * 34 + [1] * 5 + [2 % max(unit, 2)])
    y = np.stack([y, np.arange(40) < 10], 1) if unit == 2 else y
    np.savez("d.npz", x=np.ones((40, 1)), y=y)
    layers = [{"type": "fully_connected", "unit": unit, "input_shape": 1, "activation": function}]
    model = {"loss": "cross", "batch_size": 40, "epochs": 60, "class_weight": "balanced"}
    sections = {"optimizer": {"type": "sgd", "learning_rate": 1}, "train_set": {"path": "d.npz"}}
    Path("model.yaml").write_text(model_text(layers, model=model, **sections))
    classes = unit if function == "softmax" else 2
    assert report("train")["epochs"][-1]["train_loss"] == pytest.approx(np.log(classes), rel=1e-4)
    predicted = report("infer", "--input", "d.npz")["predictions"][0][0]
    assert predicted == pytest.approx([1 / classes] * unit, abs=1e-3)


@pytest.mark.slow
def test_eval_does_not_draw_the_held_out_rows_from_a_changed_table():
    header, *rows = PENGUINS.read_text().splitlines(keepends=True)
    Path("t.csv").write_text("".join([header, *rows]))
    nntcli("init", "t.csv", "--label=species")
    assert report("train", "--epochs=2")["valid"]["loss"] == report("eval")["loss"]
    nntcli("export", "--output=copy.bin")
    Path("t.csv").write_text("".join([header, *reversed(rows)]))
    for weights in ("model.safetensors", "copy.bin"):
        assert "not those of training" in nntcli("eval", "--weights", weights, status=2).stderr
    assert report("eval", "--set=test_set.path=t.csv")["set"] == "test_set"


@pytest.mark.slow
def test_compile_checks_the_monitored_metric():
    nntcli("init", PENGUINS, "--label=species")
    nntcli("compile", "--set=model.monitor=recall[Gentoo]")
    nntcli("compile", "--set=model.monitor=recal[Gentoo]", status=2)
    assert "no metric 'rmse'" in nntcli("compile", "--set=model.monitor=rmse", status=2).stderr
