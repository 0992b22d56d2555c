"""Numbers keep their meaning, whatever their size, from the file to the prediction."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from nntcli import Network
from nntcli.errors import InputError
from tests.data.reader import network
from tests.harness import dense, model_text, nntcli, report, source, write_columns
from tests.marks import sweep

pytestmark = pytest.mark.usefixtures("folder")

MEANS, DEVIATIONS = np.array([1.7e9, 0, -3e11]), np.array([17, 1e-42, 1e11])


def write_line(*last, **train_set):
    """A model of a straight line from three numbers to three."""
    sections = {
        "model": {"loss": "mse", "epochs": 30, "batch_size": 16, "validation_split": 0.2},
        "optimizer": {"type": "sgd", "learning_rate": 0.3},
        "train_set": {"path": "t.csv", "label": "p,q,r", "standardize": True} | train_set,
    }
    Path("model.yaml").write_text(model_text([source(3), dense("out", 3), *last], **sections))


@pytest.fixture
def samples(random):
    units = random.normal(size=(100, 3))
    x, y = MEANS + DEVIATIONS * units, MEANS + DEVIATIONS * units[:, ::-1]
    write_columns("t.csv", dict(zip("abcpqr", np.hstack([x, y]).T, strict=True)))
    return x, y


def assert_close(predicted, y):
    assert abs((np.reshape(predicted, y.shape) - y) / DEVIATIONS).max() < 1e-4


@pytest.mark.parametrize("kind", ["table", "float64", "int64", "float32"])
def test_inputs_are_standardized_before_float32_rounds_them(reader, random, kind):
    steps = random.integers(60, size=(20, 1))
    x = np.c_[
        steps + (16e6 if kind == "float32" else 1.7e9), np.full(20, 0.1 if kind != "int64" else 3)
    ]
    write_columns("t.csv", {"a": x[:, 0], "b": x[:, 1], "y": np.arange(20) % 3})
    np.savez("t.npz", x=x.astype(kind.replace("table", "f8")), y=np.arange(20) % 3)
    path = "t.csv" if kind == "table" else "t.npz"
    loaded = reader.train(None, network(2), path=path, standardize=True)
    expected = np.c_[(steps - steps.mean()) / steps.std(), np.zeros(20)]
    np.testing.assert_allclose(loaded.x, expected, atol=1e-6)


@pytest.mark.parametrize("path", ["t.csv", "t.npz"])
def test_data_that_differs_only_below_float32_shares_no_statistics(reader, path):
    for step in (1, 2):
        x, y = 2.0**31 + np.array([0, step, 2 * step]), range(3)
        write_columns("t.csv", {"a": x, "y": y})
        np.savez("t.npz", x=x, y=y)
        reader.train(None, network(1), path=path, standardize=True)
        assert reader.saved.statistics[0].mean == [2**31 + step]


def test_predictions_and_errors_are_in_the_labels_units(samples):
    write_line()
    assert report("train")["valid"]["mae"] == pytest.approx(0, abs=1e-4 * DEVIATIONS.max())
    _, y = samples
    nntcli("infer", "--input=t.csv", "--output=p.npy")
    nntcli("infer", "--input=t.csv", "--output=p.csv")
    assert_close(predicted := np.load("p.npy").reshape(-1, 3), y)
    assert_close([row[1:] for row in np.loadtxt("p.csv", delimiter=",", skiprows=1)], y)
    assert_close(report("infer", "--input=t.csv")["predictions"], y)
    lines = nntcli("infer", "--input=t.csv").stdout.splitlines()
    assert_close(np.float64([line.split()[2::2] for line in lines]), y)
    scored = report("eval", "--set=test_set.path=t.csv")
    assert scored["rmse"] == pytest.approx(np.sqrt(((predicted - y) ** 2).mean()))


@pytest.mark.parametrize("is_usual", sweep([True, False], quick=1))
def test_onnx_takes_and_gives_the_same_units(random, is_usual):
    means, deviations = (
        (np.array([500, 0, -3]), np.array([20, 1e-6, 1])) if is_usual else (MEANS, DEVIATIONS)
    )
    x, y = means + deviations * random.normal(size=(2, 40, 3))
    write_line()
    with Network("model.yaml", notice=(notices := []).append) as trained:
        trained.fit(x, y, epochs=2)
        trained.export("net.onnx")
        expected = trained.predict(x).reshape(-1, 3)
    assert any("float64: in, out:output" in notice for notice in notices) != is_usual
    given = x.reshape(-1, 1, 1, 3).astype("f4" if is_usual else "f8")
    [found] = onnxruntime.InferenceSession("net.onnx").run(None, {"in": given})
    assert abs((found.reshape(-1, 3) - expected) / deviations).max() < 1e-4
    nntcli("import", "net.onnx", "--output=again.yaml")
    with Network("again.yaml", "again.safetensors") as imported:
        np.testing.assert_array_equal(imported.predict(x).reshape(-1, 3), expected)


def test_a_network_keeps_the_units_too(samples):
    write_line()
    x, y = samples
    with Network("model.yaml") as trained:
        trained.fit(x, y)
        assert_close(predicted := trained.predict(x), y)
        errors = abs(predicted.reshape(-1, 3) - y)
        assert trained.evaluate(x, y).metrics["mae"] == pytest.approx(errors.mean())
        trained.fit(lambda: [(x[:50], y[:50])], epochs=2)  # in the units that it has learnt
        assert_close(trained.predict(x), y)


def test_weights_that_are_handed_over_keep_their_units(samples):
    write_line()
    settings, (x, y) = {"model.validation_split": ""}, samples
    with Network("model.yaml", settings=settings) as trained, Network("model.yaml") as other:
        trained.fit()
        other.set_weights(trained.get_weights())
        assert_close(other.predict(x), y)
        assert other.evaluate(x, y).loss < 1e-6


def test_each_head_has_its_own_name_and_units(samples):
    layers = [source(3), dense("first", 1, "in"), dense("second", 1, "in")]
    train_set = {"path": "t.csv", "label": "r,p", "ignore": "q", "standardize": True}
    sections = {
        "model": {"loss": "mse", "epochs": 30},
        "optimizer": {"type": "sgd", "learning_rate": 0.3},
    }
    Path("model.yaml").write_text(model_text(layers, train_set=train_set, **sections))
    nntcli("train")
    nntcli("infer", "--input=t.csv", "--output=r.csv", "--output=p.csv")
    for name, column in (("r", 2), ("p", 0)):
        predicted = np.genfromtxt(f"{name}.csv", delimiter=",", names=True)[name]
        assert abs(predicted - samples[1][:, column]).max() < 1e-4 * DEVIATIONS[column]


def test_each_quantity_of_a_sequence_is_standardized(reader, random):
    np.savez("t.npz", x=random.normal([0, 1e9], [1, 50], (30, 4, 2)), y=np.arange(30) % 3)
    loaded = reader.train(None, network("1:4:2"), path="t.npz", standardize=True)
    np.testing.assert_allclose(np.reshape(loaded.x, (-1, 2)).std(axis=0), 1, rtol=1e-5)


def test_errors_that_float32_would_round_away_are_counted(random):
    """The model states its own units, in which it cannot tell the labels apart."""
    x = random.uniform(-30, 30, 50)
    write_columns("t.csv", {"x": x, "y": 1.7e9 + x})
    layers = [source(1), dense("out", 1), {"type": "rescale", "scale": 1e-3, "offset": 1.7e9}]
    sets = {"train_set": {"path": "t.csv", "standardize": True}, "test_set": {"path": "t.csv"}}
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse"}, **sets))
    scored = report("train", "--require=mae<=0.001", status=3)["test"]
    assert scored["mae"] == pytest.approx(abs(x).mean())


@pytest.mark.parametrize(
    ("last", "keys", "is_standardized"),
    [
        ([], {}, True),
        ([{"type": "flatten"}], {}, True),
        ([], {"standardize_labels": False}, False),
        ([{"type": "activation", "activation": "relu"}], {}, False),
        ([{"type": "rescale", "scale": 2}], {}, False),
    ],
)
def test_labels_are_standardized_only_for_an_output_without_units(
    reader, last, keys, is_standardized
):
    model = model_text([source(1), dense("out", 1), *last], model={"loss": "mse"})
    loaded = reader.train("x,y\n0,3\n1,7\n", model, standardize=True, **keys)
    assert loaded.y == ([[-1], [1]] if is_standardized else [[3], [7]])


@pytest.mark.slow
def test_a_model_that_would_lose_the_labels_units_is_refused(samples):
    write_line()
    nntcli("train", "--epochs=1")
    nntcli("export", "--output=bare.bin")
    Path("bare.bin.safetensors").unlink()
    assert "bare.bin.safetensors" in nntcli("eval", "--weights=bare.bin", status=2).stderr
    with pytest.raises(InputError, match="standardize_labels"):
        Network("model.yaml", "bare.bin")
    nntcli("eval", "--weights=bare.bin", "--set=train_set.standardize_labels=false")
    write_line({"type": "rescale", "scale": 2})
    assert "labels of [out]" in nntcli("infer", "--input=t.csv", status=2).stderr
