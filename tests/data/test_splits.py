from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import Scale
from nntcli.data.sets import open_sets
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.training.session import Session
from tests.data.reader import network
from tests.harness import build, model_text

CLASSES = np.repeat([0, 1, 2], [50, 30, 10])
SORTED = "n,y\n" + "".join(f"{n},{'abc'[number]}\n" for n, number in enumerate(CLASSES))
SERIES = "t,y\n" + "".join(f"{n},{100 + n}\n" for n in range(20))
ONLY_INPUTS = {"standardize": True, "standardize_labels": False}
FIFTH, TAIL = "model.validation_split=0.2", "model.split=tail"


def save_pictures(folder, names, values):
    for name, value in zip(names, values, strict=True):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), int(value)).save(f"{folder}/{name}/{value}.png")


def held_out(reader):
    return np.ravel(reader.sets["valid_set"].x).tolist()


@pytest.mark.parametrize("path", ["t.csv", "a.npz", "a.dat", "pictures"])
def test_a_split_is_stratified_and_loses_no_sample(reader, path):
    np.savez("a", x=np.arange(90), y=CLASSES)
    np.float32(np.c_[np.arange(90), np.eye(3)[CLASSES]]).tofile("a.dat")
    save_pictures("pictures", np.array([*"abc"])[CLASSES], range(90))
    kept = reader.train(SORTED, network(1), FIFTH, path=path)
    assert reader.counts == [40, 24, 8]
    assert sorted([*np.ravel(kept.x), *held_out(reader)]) == list(range(90))
    for loaded in reader.sets.values():
        assert np.argmax(loaded.y, 1).tolist() == CLASSES[np.int64(loaded.x).ravel()].tolist()


def test_the_saved_seed_decides_the_split(reader):
    other = reader.train(SORTED, network(1), FIFTH, seed=1).fingerprint, held_out(reader)
    own = reader.train(SORTED, network(1), FIFTH, seed=2).fingerprint, held_out(reader)
    assert own[0] != other[0] and own[1] != other[1]
    reader.open("valid_set", seed=1, settings=["model.validation_split=0.5"])
    assert held_out(reader) == own[1]
    assert reader.open(seed=1)["train_set"].fingerprint == own[0]


def test_shuffling_visits_each_training_sample_once(reader, engine):
    kept = np.ravel(reader.train(SORTED, network(1), FIFTH).x).tolist()
    model = build(reader.text, *reader.settings, "model.batch_size=7")
    with ExitStack() as files:
        sets = open_sets(model.spec, model.ports, ["train_set"], None, 0, Listener(), files)
        data = Session(model, engine, {"set": (Mode.EVALUATE, sets.by_name["train_set"])})
        for epoch in range(3):
            batches = data.passes["set"].batches(shuffled_by=(0, epoch))
            seen = [value for batch in batches for value in batch.inputs[0].ravel().tolist()]
            assert sorted(seen) == kept != seen
        assert data.passes["set"].loader.place_of(1) == f"t.csv, line {seen[-1] + 2:.0f}"


def test_a_rare_class_keeps_a_sample_to_train_on(reader):
    reader.train("n,y\n1,a\n2,b\n3,c\n4,c\n", network(1), "model.validation_split=0.9")
    assert reader.counts == [1, 1, 1]


@pytest.mark.parametrize("kind", ["random", "tail"])
def test_only_the_training_rows_are_measured(reader, random, kind):
    values = random.normal(1000, 5, 90).round(1)
    cells = ["", *values[1:]]
    table = "v,kind,y\n" + "".join(f"{cell},{'pq'[n % 2]},{n}\n" for n, cell in enumerate(cells))
    model, keys = network(3, 1, "none"), {"missing": "median", **ONLY_INPUTS}
    kept = np.int64(reader.train(table, model, FIFTH, f"model.split={kind}", **keys).y).ravel()
    assert kind == "random" or kept.tolist() == list(range(72))
    values[0] = np.median(values[kept[kept > 0]])
    expected = np.c_[
        (values - values[kept].mean()) / values[kept].std(), np.tile(np.eye(2), (45, 1))
    ]
    for loaded in reader.sets.values():
        np.testing.assert_allclose(loaded.x, expected[np.int64(loaded.y).ravel()], atol=5e-5)


def test_arrays_are_standardized_by_channel(reader, random):
    x = np.float32(random.normal([[[5]], [[-3]], [[0]]], [[[2]], [[9]], [[0]]], (40, 3, 30, 40)))
    np.savez("a", x=x, y=np.arange(40))
    model = network("3:30:40", 1, "none")
    loaded = reader.train(None, model, FIFTH, path="a.npz", **ONLY_INPUTS)
    kept = np.float64(x[np.int64(loaded.y).ravel()])
    [scale] = reader.saved.statistics
    np.testing.assert_allclose(scale.mean, kept.mean((0, 2, 3)))
    np.testing.assert_allclose(scale.std, [*kept.std((0, 2, 3))[:2], 1])
    np.testing.assert_allclose(
        np.reshape(loaded.x, kept.shape).std((0, 2, 3)), [1, 1, 0], atol=1e-6
    )


def test_the_saved_scale_wins_unless_the_set_states_its_own(reader):
    np.savez("a", x=[2, 4], y=[0, 1])
    reader.train(None, network(1), "test_set.path=a.npz", path="a.npz", scale=0.5)
    assert reader.saved == Preparation(scale=Scale(0.5, [0], [1]))
    changed = ["train_set.scale=3"]
    assert reader.open("test_set", settings=changed)["test_set"].x == [[1], [2]]
    assert reader.infer(paths=[Path("a.npz")], settings=["train_set.scale="]).x == [[1], [2]]
    assert reader.open("test_set", settings=["test_set.scale=2"])["test_set"].x == [[4], [8]]
    reader.saved = None
    assert reader.infer(settings=changed).x == [[6], [12]]


def test_picture_classes_keep_their_numbers(reader):
    save_pictures("train", "abc", [1, 2, 3])
    save_pictures("valid", "c", [4])
    reader.train(None, network(1), "valid_set.path=valid", path="train")
    assert (reader.saved.classes, reader.sets["valid_set"].y) == ([*"abc"], [[0, 0, 1]])
    found = reader.infer(paths=[Path("valid")])
    assert (found.x, found.names) == ([[4]], ["valid/c/4.png"])
    save_pictures("digits", "02", [1, 2])
    assert reader.train(None, network(1), path="digits").y == [[1, 0, 0], [0, 0, 1]]
    with pytest.raises(InputError, match=r"there are 3 classes.*unit = 3"):
        reader.train(None, network(1, 4), path="train")


def test_no_window_straddles_a_tail_split(reader):
    model, half = network("1:3:1", 1, "none"), "model.validation_split=0.4"
    kept = reader.train(SERIES, model, half, TAIL, window=3, hop=2)
    assert kept.x == [[n, n + 1, n + 2] for n in range(0, 10, 2)]
    assert kept.y == [[102 + n] for n in range(0, 10, 2)]
    assert reader.sets["valid_set"].x == [[12, 13, 14], [14, 15, 16], [16, 17, 18]]
    found = reader.infer("t\n5\n6\n7\n8\n9\n")
    assert (found.x, found.names) == ([[5, 6, 7], [7, 8, 9]], ["4", "6"])


def test_a_forecast_sees_the_past_of_its_label(reader):
    model = network("1:2:2", 1, "none")
    kept = reader.train(SERIES, model, FIFTH, TAIL, window=2, horizon=2)
    assert (kept.x[0], kept.y) == ([0, 100, 1, 101], [[n] for n in range(103, 116)])
    assert reader.sets["valid_set"].arrays == [[[16, 116, 17, 117]], [[119]]]
    assert reader.infer(SERIES).x[-1] == [18, 118, 19, 119]


def test_separate_windows_may_be_split_at_random_and_label_each_row(reader):
    layers = [{"type": "fully_connected", "input_shape": "1:4:1", "unit": 1}]
    model = model_text(layers, model={"loss": "mse"})
    kept = reader.train(SERIES, model, FIFTH, window=4, hop=4, **ONLY_INPUTS)
    times = np.subtract(kept.y, 100)
    assert times.shape == (4, 4) and (times % 4 == range(4)).all()
    np.testing.assert_allclose(kept.x, (times - times.mean()) / times.std(), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([FIFTH], "the windows overlap"),
        ([TAIL, "model.validation_split=0.1"], "leaves no sample to validate on"),
        ([TAIL, "model.validation_split=0.9"], "leaves no sample to train on"),
        (["train_set.hop=3", "model.validation_split=0.01"], "leaves no sample to validate on"),
        ([FIFTH, "valid_set.path=t.csv"], "there is a valid_set too"),
        (["train_set.missing=drop"], "would join rows"),
        (["train_set.window=4"], "input_shape = 1:4:1"),
        (["train_set.window=21", "in.input_shape=21"], "20 row.s., but a sample takes 21"),
    ],
)
def test_what_cannot_be_cut_soundly_is_refused(reader, settings, message):
    with pytest.raises(InputError, match=message):
        reader.train(SERIES, network("1:3:1", 1, "none"), *settings, window=3)
