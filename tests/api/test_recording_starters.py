"""What `init` makes of recordings and series, and how well its starters do."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from nntcli.errors import InputError
from tests.api.test_starter import init, written
from tests.harness import nntcli, report, write_columns

pytestmark = pytest.mark.usefixtures("folder")

SPEEDS = {"run": 0.9, "walk": 0.3}
WEEK = np.array([0, 8, 10, 8, 4, -16, -14])
GROUPING = ("label", "subject", "recording", "time")


def signal(random, kind, rows):
    angles = SPEEDS[kind] * np.arange(rows) + random.uniform(0, 6)
    noise = random.normal(0, 0.1, (2, rows))
    return {"x": np.sin(angles) + noise[0], "y": np.cos(angles) + noise[1]}


def session(random, rows=120, **constants):
    """Someone walks, and then runs."""
    parts = [signal(random, kind, rows) | {"activity": [kind] * rows} for kind in ("walk", "run")]
    columns = {name: [value] * 2 * rows for name, value in constants.items()}
    return columns | {"time": np.arange(2 * rows) / 50} | stacked(parts)


def stacked(tables):
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def write(path, columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_columns(path, columns)


def write_classes(random, folder, files=4, rows=60):
    for kind in SPEEDS:
        for number in range(files):
            write(f"{folder}/{kind}/{number}.csv", signal(random, kind, rows))


def days(count):
    return np.datetime64("2022-01-03") + np.arange(count)


def chosen():
    """The keys that group the rows, and the kind of split."""
    keys = written()["train_set"]
    return {key: keys[key] for key in GROUPING if key in keys}, written()["model"].get("split")


def predictions(data, *options):
    nntcli("infer", "--input", data, "--output", "out.csv", *options)
    return list(csv.DictReader(Path("out.csv").read_text().splitlines()))


def check_onnx(data, first_sample):
    nntcli("infer", "--input", data, "--output", "out.npy")
    nntcli("export", "--output", "model.onnx")
    peer = onnxruntime.InferenceSession("model.onnx")
    [own] = peer.run(None, {"input": np.float32(first_sample)[None, None]})
    np.testing.assert_allclose(own[0], np.load("out.npy")[0], rtol=1e-4, atol=1e-4)


def test_folders_of_classes_and_of_sets(random):
    write_classes(random, "data/train")
    write_classes(random, "data/val", files=1)
    write("data/test/0.csv", signal(random, "run", 60))
    task = init("data")
    assert (task.shape, task.samples, [*task.sets]) == ((1, 60, 2), 8, ["train_set", "valid_set"])
    assert task.roles["test/"] == "left out: it has no labels"
    init("data/train")
    assert chosen() == ({"label": "folder"}, "random")


def test_tables_that_are_named_by_words_are_classes(random):
    for kind in SPEEDS:
        write(f"kinds/{kind}.csv", signal(random, kind, 300))
        write(f"people/{kind}.csv", session(random))
        write(f"rows/{kind}.csv", {name: random.normal(size=50) for name in "xy"})
    for folder, label in {"kinds": "file", "people": "activity", "rows": "y"}.items():
        init(folder)
        assert chosen()[0]["label"] == label


def test_numbered_days_do_not_make_a_signal_of_rows_sorted_by_class(random):
    write(
        "t.csv", {"day": range(200), "a": random.normal(size=200), "kind": [*"p" * 99, *"q" * 101]}
    )
    assert not init().is_sequence


def test_a_test_file_is_not_trained_on(random):
    for name in "train", "test":
        write(f"data/{name}.csv", {"a": random.normal(size=30), "b": random.normal(size=30)})
    task = init("data")
    assert (task.samples, task.sets["test_set"]) == (30, {"path": Path("data/test.csv")})


def test_subjects_in_a_column_or_in_folders(random):
    write("t.csv", stacked([session(random, user_id=number) for number in range(3)]))
    assert init().shape == (1, 32, 2)
    assert chosen() == ({"label": "activity", "subject": "user_id", "time": "time"}, "random")
    for name in "ann", "bo":
        write(f"people/{name}/monday.csv", session(random))
    init("people")
    assert chosen() == ({"label": "activity", "subject": "folder", "time": "time"}, "random")


def test_clocks_and_counters_are_no_inputs(random):
    rows = np.arange(240)
    write("t.csv", session(random) | {"packet": rows % 100, "unix_time": 1.7e9 + rows // 50})
    assert init().shape.width == 2
    assert written()["train_set"]["identifiers"] == ["packet", "unix_time"]


def test_anomalies_are_found_in_rows_unless_those_form_a_signal(random):
    noise = {name: random.normal(size=300) for name in "abc"}
    write("t.csv", noise | {"label": random.integers(2, size=300)})
    assert init(job="anomaly").shape == (1, 1, 3)
    for columns in signal(random, "walk", 300), {"a": noise["a"]}:
        write("t.csv", columns)
        assert init(job="anomaly").is_sequence


def test_one_recording_is_cut_so_that_each_class_is_on_both_sides(random):
    write("t.csv", session(random))
    init()
    assert chosen() == ({"label": "activity", "recording": "activity", "time": "time"}, "tail")


@pytest.mark.parametrize(
    ("name", "names", "is_subject"),
    [("patient", "abcde", True), ("subject", range(5), True), ("subject", "abcde", False)],
)
def test_the_rows_of_a_plain_table_stay_samples(random, name, names, is_subject):
    who = np.repeat(list(names), 40)
    write("t.csv", {name: who, "a": random.normal(size=200), "kind": np.repeat(["p", "q"], 100)})
    assert not init().is_sequence
    assert written()["train_set"].get("subject") == (name if is_subject else None)


def test_several_series_in_one_table(random):
    dates, shops, items = np.repeat(days(70), 4), [1, 1, 2, 2] * 70, ["tea", "jam"] * 140
    sales = np.repeat(np.tile(WEEK, 10), 4) + random.normal(size=280)
    columns = {"date": dates, "shop": shops, "offer": random.integers(2, size=280), "item": items}
    write("t.csv", columns | {"sales": sales})
    task = init("t.csv", "train_set.steps=10")
    assert (task.season, task.shape.width, task.label_start) == (7, 2, 1)
    assert chosen() == ({"label": "sales", "recording": ["shop", "item"], "time": "date"}, "future")


def test_holidays_do_not_break_a_series_and_disorder_is_refused(random):
    dates = np.delete(days(300), np.s_[10::11])
    write("t.csv", {"date": dates, "price": random.normal(size=len(dates)).cumsum()})
    assert (init().season, written()["train_set"]["max_gap"]) == (1, 5)
    write("t.csv", {"date": random.permutation(dates), "price": random.normal(size=len(dates))})
    with pytest.raises(InputError, match="sort it by time"):
        init()


@pytest.mark.parametrize(
    ("labels", "settings"),
    [("c,a", ["steps=9", "horizon=3"]), ("a", ["window=9"]), ("kind", ["steps=2"])],
)
def test_any_forecast_gets_a_model(random, labels, settings):
    numbers = {name: np.tile(WEEK, 20) + random.normal(size=140) for name in "abc"}
    write("t.csv", {"date": days(140), **numbers, "kind": random.choice(["p", "q"], 140)})
    settings = [f"train_set.{each}" for each in (f"label={labels}", *settings)]
    assert init("t.csv", *settings, job="forecast").is_sequence


@pytest.mark.slow
def test_a_forecast_follows_a_trend_past_the_end_despite_useless_columns(random):
    truth = 100 + 0.5 * np.arange(219) + np.resize(WEEK, 219)
    sales = truth[:210] + random.normal(0, 0.2, 210)
    useless = {name: random.normal(size=210) for name in "abcdef"}
    write("t.csv", {"date": days(210), **useless, "sales": sales})
    window = init("t.csv", "train_set.steps=9").shape.height
    nntcli("train")
    last = predictions("t.csv")[-9:]
    assert [row["date"] for row in last] == days(219)[210:].astype(str).tolist()
    assert [row["step"] for row in last] == list("123456789")
    # Repeating the last week would be off by 3.5 or 7.
    assert [float(row["sales"]) for row in last] == pytest.approx(truth[210:], abs=1)
    check_onnx("t.csv", np.column_stack([*useless.values(), sales])[:window])


@pytest.mark.slow
def test_recordings_are_classified(random):
    write_classes(random, "data", files=6)
    init("data")
    assert report("train")["valid"]["accuracy"] == 1
    write("new.csv", new := signal(random, "walk", 60))
    assert [row["label"] for row in predictions("new.csv")] == ["walk"]
    check_onnx("new.csv", np.column_stack([*new.values()]))
    nntcli("infer", "--input", "new.csv", "--output", "data/run/0.csv", status=2)


@pytest.mark.slow
def test_an_anomaly_has_the_largest_error(random):
    write("t.csv", {"time": np.arange(600), **signal(random, "walk", 600)})
    window = init(job="anomaly").shape.height
    nntcli("train")
    new = signal(random, "walk", 200)
    new["y"][100:104] += 2
    write("new.csv", {"time": np.arange(200), **new})
    rows = predictions("new.csv")
    odd = [row for row in rows if 103 <= int(row["time"]) < 100 + window]
    usual = [row for row in rows if not 100 <= int(row["time"]) < 103 + window]
    assert min(float(row["times_usual"]) for row in odd) > 5
    assert max(float(row["times_usual"]) for row in usual) < 5
    assert {row["worst_column"] for row in odd} == {"y"}
    nntcli("export", "--output", "exported.safetensors")
    assert predictions("new.csv", "--weights", "exported.safetensors") == rows
    check_onnx("new.csv", np.column_stack([*new.values()])[:window])
    score = report("eval", "--set", "test_set.path=new.csv")["loss"]
    assert np.mean([float(row["error"]) for row in rows]) == pytest.approx(score, rel=1e-4)
