import gzip
import os
import struct
from contextlib import ExitStack
from itertools import count, repeat
from pathlib import Path

import numpy as np
import pytest

from nntcli import Network
from nntcli.data.arrays.source import open_dataset, open_input
from nntcli.data.loader import Batching
from nntcli.engine import Engine
from nntcli.errors import InputError, RunError
from nntcli.graph.lowering import Mode
from nntcli.training.session import Session
from tests.data.reader import copy_batch, network
from tests.harness import build, dense, model_text, source

LAYERS = [
    {"name": "in", "type": "input", "input_shape": "2:3:4", "flatten": True},
    {"name": "out", "type": "fully_connected", "unit": 5, "activation": "softmax"},
]
X = np.random.default_rng(0).integers(0, 256, (37, 2, 3, 4)).astype(np.uint8)
Y = np.arange(37) % 5
ONE_HOT = np.eye(5)[Y]
RECORDS = np.float32(np.hstack([X.reshape(37, -1), ONE_HOT]))


def idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def read(folder, engine):
    """The inputs and labels as a step receives them."""

    def read(*settings, name="train_set", inputs=()):
        model = build(model_text(LAYERS, model={"loss": "cross"}), *settings)
        with ExitStack() as files:
            if inputs:
                return open_input(*inputs, *model.ports.inputs, model.ports, False, files).count
            dataset = open_dataset(model.spec.data[name], model.ports, files)
            batches = (
                Session(model, engine, {name: (Mode.EVALUATE, dataset)}).passes[name].batches()
            )
            loaded = [copy_batch(batch, model.ports.labels) for batch in batches]
        x, y = map(np.concatenate, zip(*loaded, strict=True))
        return x, y.reshape(len(y), -1)

    return read


def check(loaded, x=X):
    np.testing.assert_allclose(loaded[0], x, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(loaded[1], ONE_HOT)


def test_raw_records(read):
    RECORDS.tofile("a.dat")
    check(read("train_set.path=a.dat"))


@pytest.mark.parametrize("dtype", ["u1", "<f4", "<f8", ">f4", "<i8", "<f2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy(read, dtype, order):
    np.save("x", np.array(X, dtype, order=order))
    np.save("y", np.array(ONE_HOT, dtype, order=order))
    check(read("train_set.path=x.npy", "train_set.label_path=y.npy"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("y", [Y, Y[:, None] * 1.0, ONE_HOT.astype(bool)])
def test_npz(read, save, y):
    save("a", x=X.reshape(37, -1), y=y)
    check(read("train_set.path=a.npz"))


def test_idx(read):
    Path("x-idx4-ubyte.gz").write_bytes(gzip.compress(idx(X)))
    Path("y").write_bytes(idx(Y.astype(">i4"), code=12))
    check(read("train_set.path=x-idx4-ubyte.gz", "train_set.label_path=y"))


def test_scaling_is_for_each_channel_and_inherited_from_the_training_set(read):
    np.savez("a", x=X, y=Y)
    settings = [f"train_set.{key}" for key in ("path=a.npz", "scale=0.5", "mean=1,2", "std=4")]
    expected = (X * 0.5 - np.reshape([1, 2], (2, 1, 1))) / 4
    check(read(*settings), expected)
    check(read(*settings, "test_set.path=a.npz", name="test_set"), expected)
    own = [f"test_set.{key}" for key in ("path=a.npz", "scale=1", "mean=0", "std=1")]
    check(read(*settings, *own, name="test_set"))
    with pytest.raises(InputError, match="sets 'scale' but not 'mean'"):
        read(*settings, *own[:2])
    with pytest.raises(InputError, match="'std' has 3 values"):
        read(*settings, "train_set.std=1,2,3")


def changed(array, row, value):
    array = array.astype(np.float64)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x": changed(X, 20, np.nan), "y": Y},
            r"a.npz\[x\], row 21: the value nan is not a finite",
        ),
        ({"x": changed(X, 3, 1e300), "y": Y}, r"row 4: the value 1e\+300 is not a finite"),
        (
            {"x": X, "y": changed(Y, 36, 5)},
            r"a.npz\[y\], row 37: the value 5 is not a class of \[out\]",
        ),
        ({"x": X, "y": changed(Y, 0, -1)}, "row 1: the value -1 is not a class"),
        ({"x": X, "y": changed(Y, 1, 0.5)}, "row 2: the value 0.5 is not a class"),
        ({"x": X, "y": changed(ONE_HOT, 2, 1)}, "row 3: the label adds up to 5"),
        ({"x": X, "y": ONE_HOT * 255}, "row 1: the value 255 is outside 0 to 1"),
        ({"x": X, "y": ONE_HOT[:, :4]}, r"shape \(4,\), but \[out\] outputs 1:1:5"),
        ({"x": X.transpose(0, 2, 1, 3), "y": Y}, "a sample has the shape"),
        ({"x": X, "y": Y[1:]}, "it has 36 samples, but"),
        ({"x": X[:0], "y": Y[:0]}, "holds no samples"),
        ({"x": X, "y": Y.astype(object)}, "holds object, not numbers"),
        ({"x": X, "labels": Y}, "there is no array 'y', only: x, labels"),
    ],
)
def test_samples_that_do_not_fit_are_refused(read, arrays, message):
    np.savez("a", **arrays)
    with pytest.raises(InputError, match=message):
        read("train_set.path=a.npz")


@pytest.mark.parametrize("name", ["a.dat", "a.npz", "a.npy", "a.gz"])
def test_damaged_files_are_refused(read, name):
    RECORDS.tofile("a.dat")
    np.savez("a", x=X, y=Y)
    np.save("a", X)
    np.save("y", Y)
    Path("a.gz").write_bytes(gzip.compress(idx(X)))
    whole = Path(name).read_bytes()
    labels = ["train_set.label_path=y.npy"] * (name in ("a.npy", "a.gz"))
    for content in (b"", whole[:3], whole[:30], whole[:-5], b"x,y\n1,2\n" * 9):
        Path(name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            read(f"train_set.path={name}", *labels)


def test_inputs_to_predict(read):
    np.save("one", X[0])
    RECORDS.tofile("labelled.dat")
    np.float32(X).tofile("bare.dat")
    assert [read(inputs=[Path(name)]) for name in ("one.npy", "labelled.dat", "bare.dat")] == [
        1,
        37,
        37,
    ]
    RECORDS[:24].tofile("either.dat")
    with pytest.raises(InputError, match="may have 24 values, or 29 with labels"):
        read(inputs=[Path("either.dat")])


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_next_batch_is_asked_for_while_samples_come_from_a_disk(folder, monkeypatch, is_cached):
    RECORDS.tofile("data.dat")
    asked, blocks = [], repeat(0) if is_cached else count()
    monkeypatch.setattr("nntcli.system.blocks_read", blocks.__next__)

    def request(pipe, file, starts, size):
        asked.extend((start, size) for start in starts)

    monkeypatch.setattr("nntcli.data.loader.request", request)
    text = model_text(LAYERS, model={"loss": "cross", "batch_size": 10})
    model = build(text, f"train_set.path={folder}/data.dat")
    with ExitStack() as files, Engine(threads=1) as engine:
        dataset = open_dataset(model.spec.data["train_set"], model.ports, files)
        data = Session(model, engine, {"all": (Mode.EVALUATE, dataset)}).passes["all"]
        loaded = np.concatenate([batch.inputs[0].copy() for batch in data.batches((0, 1))])
        rows = [int((sample == X).all((1, 2, 3)).argmax()) for sample in loaded]
        ahead = [] if is_cached else rows[10:]
        fields = [(116 * row + start, size) for row in ahead for start, size in ((0, 96), (96, 20))]
    assert sorted(rows) == list(range(37))
    assert sorted(asked) == sorted(fields)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
def test_channels_last_arrays_are_turned(reader, random, dtype):
    x = random.integers(255, size=(4, 3, 5, 6)).astype(dtype)
    last = x.transpose(0, 2, 3, 1)
    np.savez("a", x_train=last, y_train=[0, 1, 2, 0], x_test=last[:2], y_test=[1, 1])
    np.save("one", last[3])
    loaded = reader.train(None, network("3:5:6"), "test_set.path=a.npz", path="a.npz")
    assert loaded.x == x.reshape(4, -1).tolist()
    assert reader.sets["test_set"].x == reader.infer(paths=[Path("a.npz")]).x == loaded.x[:2]
    assert reader.infer(paths=[Path("one.npy")]).x == loaded.x[3:]


@pytest.mark.parametrize("suffix", ["dat", "npy"])
def test_a_file_that_is_rewritten_during_a_run_ends_it(folder, suffix):
    def write(name, value):
        records = np.full((9, 2), value, np.float32)
        records.tofile(name) if suffix == "dat" else np.save(name, records[:, :1])
        os.utime(name, (1, 1))

    write(path := f"a.{suffix}", 1)
    keys = {"path": path} | ({"label_path": path} if suffix == "npy" else {})
    Path("model.yaml").write_text(network(1, 1, "none", train_set=keys))

    def replace_it(epoch):
        Path(path).touch()
        write(f"b.{suffix}", 2)
        Path(f"b.{suffix}").replace(path)

    with Network("model.yaml") as trained:
        assert len(trained.fit(epochs=2, on_epoch=replace_it)) == 2
        with pytest.raises(RunError, match=f"{path}: the file was rewritten"):
            trained.fit(epochs=2, on_epoch=lambda epoch: write(path, 3))


@pytest.mark.parametrize("size", [2, 3, 4, 32])
def test_batch_norm_never_gets_a_lone_last_sample(size):
    for samples in range(2, 100):
        batching = Batching(samples, size, avoids_lone_sample=True)
        assert [sample for batch in batching for sample in batch] == list(range(samples))
        assert set(map(len, batching)) == set(batching.sizes) <= set(range(2, max(size, 3) + 1))
        if samples % size != 1:
            assert list(batching) == list(Batching(samples, size))


def test_a_lone_last_sample_does_not_ruin_batch_norm(folder, random):
    z = random.normal(size=(65, 2))
    layers = [source(2), {"type": "batch_normalization"}, dense("y", 1)]
    sections = {"model": {"loss": "mse", "epochs": 60}, "optimizer": {"learning_rate": 0.03}}
    Path("model.yaml").write_text(model_text(layers, **sections))
    with Network("model.yaml") as trained:
        assert {epoch.samples for epoch in trained.fit(z + 100, z @ [1, -2])} == {65}
        assert trained.evaluate(z + 100, z @ [1, -2]).loss < 0.1
        with pytest.raises(InputError, match="cannot normalize a batch of one sample"):
            trained.fit(z[:1], z[:1, 0])
