import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import nntcli
from tests import harness
from tests.harness import ROOT, dense, model_text, report, source
from tests.marks import sweep

LAYERS = [source(4), dense("hidden", 9, activation="tanh"), dense("out", 3, activation="softmax")]
DATA = {"path": "data.npz", "scale": 0.1, "mean": 1}
SWAPPING = {"model.fsu": True, "hidden.unit": 4000}


@pytest.fixture
def samples(folder, random):
    x = np.float32(10 + 10 * random.normal(size=(70, 4)))
    np.savez("data.npz", x=x, y=(y := x[:, :3].argmax(axis=1)))
    model = {"loss": "cross", "epochs": 3, "batch_size": 20}
    Path("model.yaml").write_text(model_text(LAYERS, model=model, train_set=DATA, test_set=DATA))
    return x, y


@pytest.fixture
def network(samples):
    with nntcli.Network("model.yaml") as network:
        yield network


def batches_of(x, y):
    return ((x[n : n + 16], y[n : n + 16]) for n in range(0, len(x), 16))


@pytest.mark.parametrize(
    "given",
    sweep(
        [
            lambda x, y: (),
            lambda x, y: (x, y),
            lambda x, y: [batches_of(x, y)],
            lambda x, y: [lambda: batches_of(x, y)],
        ],
        quick=2,
    ),
    ids=["the file's set", "arrays", "a generator", "a function"],
)
def test_it_trains_as_the_command_does(network, samples, given):
    trained = report("train")
    history = network.fit(*given(*samples))
    assert [epoch.train_loss for epoch in history] == [e["train_loss"] for e in trained["epochs"]]
    saved = load_file("model.safetensors")
    assert all((saved[name] == values).all() for name, values in network.get_weights().items())
    assert network.evaluate().loss == network.evaluate(*samples).loss == trained["test"]["loss"]
    expected = np.array(report("infer")["predictions"][0])
    for count in (0, 1, 3, 20, 70):
        predicted = network.predict(samples[0][:count])
        assert predicted.shape == (count, 1, 1, 3)
        np.testing.assert_allclose(predicted.reshape(-1, 3), expected[:count], atol=1e-6)


def test_files_are_predicted_as_by_the_command(folder, random):
    """The table has a category and a label in other units, and ends in a smaller batch."""
    rows = (f"{random.normal():.3f},{'ab'[n % 2]},{1000 + 10 * n}\n" for n in range(7))
    Path("t.csv").write_text("x,kind,y\n" + "".join(rows))
    model, data = {"loss": "mse", "batch_size": 4}, {"path": "t.csv", "standardize": True}
    layers = [source(3), dense("out", 1)]
    Path("model.yaml").write_text(model_text(layers, model=model, train_set=data))
    report("train")
    report("infer", "--input", "t.csv", "--output", "out.npy")
    with nntcli.Network("model.yaml", "model.safetensors") as network:
        for given in "t.csv", Path("t.csv"), ["t.csv"]:
            np.testing.assert_array_equal(network.predict(given), np.load("out.npy"), strict=True)


def test_a_function_gives_each_epoch_its_own_samples(network, samples):
    (x, y), asked = samples, []

    def shifted():
        asked.append(None)
        return [(x, (y + (len(asked) > 30)) % 3)]

    with nntcli.Network("model.yaml", settings={"optimizer.learning_rate": 0.02}) as network:
        history = network.fit(shifted, epochs=31)
    assert len(asked) == 31
    assert history[-1].train_loss > 5 * history[-2].train_loss
    sizes = iter([70, 69])
    with (
        nntcli.Network("model.yaml") as other,
        pytest.raises(nntcli.InputError, match="as many samples"),
    ):
        other.fit(lambda: [(x[: (n := next(sizes))], y[:n])])


def test_callbacks_see_each_epoch_and_can_stop(network, samples):
    seen, before = [], network.predict(samples[0])
    history = network.fit(
        *samples,
        validation=samples,
        epochs=50,
        on_epoch=seen.append,
        should_stop=lambda: len(seen) == 2,
    )
    assert seen == history
    assert [epoch.number for epoch in seen] == [1, 2]
    assert network.evaluate(*samples).loss == seen[-1].valid.loss
    assert (network.predict(samples[0]) != before).any()


def test_weights_go_in_and_out(network, samples):
    x = samples[0]
    first = network.predict(x[:1])
    network.predict(x[1:2])
    assert (first == network.predict(x[:1])).all()  # a result is the caller's own
    network.set_weights({"out:weight": np.zeros((9, 3)), "out:bias": np.log([1, 2, 5])})
    assert network.predict(x[:1]).ravel() == pytest.approx([1 / 8, 2 / 8, 5 / 8])
    network.export("saved.safetensors")
    with nntcli.Network("model.yaml", "saved.safetensors") as again:
        assert (again.predict(x) == network.predict(x)).all()
    assert network.plan()["arena_bytes"] == report("plan")["arena_bytes"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n, x, y: n.predict(x[0]), "takes samples of 1:1:4"),
        (lambda n, x, y: n.predict(x, x), "2 arrays were given"),
        (lambda n, x, y: n.predict(x.astype(str)), "not an array of numbers"),
        (lambda n, x, y: n.predict("absent.npy"), "absent.npy"),
        (lambda n, x, y: n.predict(["a.npy", "b.npy"]), "files: 2 given"),
        (lambda n, x, y: n.fit(x, y[:-1]), "69 samples"),
        (lambda n, x, y: n.fit(x, y + 1), "the label 3 is not a class"),
        (lambda n, x, y: n.fit(np.where(x == x[5, 1], np.nan, x), y), "row 6"),
        (lambda n, x, y: n.fit(x), "pairs"),
        (lambda n, x, y: n.fit(x, y, validation=x), "pairs"),
        (lambda n, x, y: n.fit(x, y, epochs=0), "epochs"),
        (lambda n, x, y: n.evaluate(x), "not an array of numbers: None"),
        (lambda n, x, y: n.predict([[1, 2, 3, 4], [1]]), "differ in length"),
        (lambda n, x, y: n.plan("training"), "not one of"),
        (lambda n, x, y: n.export("w.bin", lora="merged"), "not one of"),
        (lambda n, x, y: nntcli.Network("model.yaml", threads=-1), "not from 1"),
        (lambda n, x, y: n.set_weights({"out:bias": [1, 2]}), "has the shape"),
        (lambda n, x, y: n.set_weights({"out:bais": [1, 2, 3]}), "Did you mean 'out:bias'"),
        (lambda n, x, y: n.set_weights({"out:bias": [1, 2, np.nan]}), "NaN"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(network, samples, call, message):
    before = network.predict(samples[0])
    with pytest.raises(nntcli.NntcliError, match=message):
        call(network, *samples)
    assert (network.predict(samples[0]) == before).all()


def test_a_closed_network_says_so(network, samples):
    network.close()
    with pytest.raises(nntcli.InputError, match="closed"):
        network.fit(*samples)


def test_weights_keep_their_own_scaling(samples):
    harness.nntcli("train", "--set=train_set.scale=2")
    expected = report("infer", "--input=data.npz")["predictions"][0]
    with nntcli.Network("model.yaml", "model.safetensors") as network:
        np.testing.assert_allclose(
            network.predict(samples[0]).squeeze(), np.squeeze(expected), atol=1e-6
        )


def test_unsaved_statistics_come_from_the_training_set_everywhere(samples):
    x, y = samples
    keys = {"train_set.standardize": True}
    keys |= {f"{name}_set.{key}": "" for name in ("train", "test") for key in ("scale", "mean")}
    with nntcli.Network("model.yaml", settings=keys) as network:
        predicted = network.predict(x).reshape(-1, 3)
        assert -np.log(predicted[range(70), y]).mean() == pytest.approx(network.evaluate().loss)
        network.export("w.safetensors")
    with nntcli.Network("model.yaml", "w.safetensors") as network:
        assert (network.predict(x).reshape(-1, 3) == predicted).all()


def test_cached_features_follow_each_epochs_samples(samples):
    def losses(cached):
        parts = ([tuple(array[first::3][:20] for array in samples)] for first in range(3))
        keys = {"model.freeze_before": "out", "model.cache_features": cached}
        with nntcli.Network("model.yaml", settings=keys) as network:
            return [epoch.train_loss for epoch in network.fit(lambda: next(parts))]

    assert losses(True) == pytest.approx(losses(False))


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


def test_several_inputs_and_outputs_and_names(folder):
    data = np.load(ROOT / "datasets" / "toy" / "turning_train.npz")
    threads = thread_count()
    with nntcli.Network(ROOT / "configs" / "two_heads.yaml") as network:
        x = data["point"], data["angle"]
        network.fit(x, (data["place"], data["quadrant"]), epochs=10)
        place, quadrant = network.predict(*x)
    assert abs(place.reshape(-1, 2) - data["place"]).mean() < 0.2
    assert (quadrant.argmax(axis=3).ravel() == data["quadrant"]).mean() > 0.9
    assert thread_count() == threads

    config = ROOT / "configs" / "penguins.yaml"
    harness.nntcli("train", config, "--save", "p.safetensors")
    with nntcli.Network(config, "p.safetensors") as network:
        gentoo = [[1, 0, 0, 46.1, 13.2, 211, 4500, 1, 0]]
        assert network.classes[network.predict(gentoo).argmax()] == "Gentoo"
        network.fit(gentoo * 8, [2] * 8, epochs=1)
        assert network.classes[network.predict(gentoo).argmax()] == "Gentoo"


def test_a_dropped_network_frees_its_threads_and_files(samples):
    def resources():
        return thread_count(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    gc.collect()
    before = resources()
    network = nntcli.Network("model.yaml", settings=SWAPPING, threads=3)
    network.predict(samples[0])
    assert resources()[0] == before[0] + 3  # two more for the kernels, and the prefetcher
    del network
    assert resources() == before


FORKING = f"""
import os, sys
import numpy as np
import nntcli

data = np.load("data.npz")
x, y = data["x"], data["y"]
network = nntcli.Network("model.yaml", settings={SWAPPING}, threads=2)
weights, expected = network.get_weights(), network.predict(x)
"""
FORKS = {
    "the child trains, closes and exits": """
if not os.fork():
    assert (network.predict(x) == expected).all()
    network.fit(x, y)
    assert (network.predict(x) != expected).any()
    network.close()
    sys.exit()
assert os.wait()[1] == 0
np.testing.assert_equal(network.get_weights(), weights)
assert (network.predict(x) == expected).all()
""",
    "the parent trains and closes while the child lives": """
reader, writer = os.pipe()
if not os.fork():
    os.close(writer)
    os.read(reader, 1)
    np.testing.assert_equal(network.get_weights(), weights)
    assert (network.predict(x) == expected).all()
    os._exit(0)
network.fit(x, y)
network.close()
os.close(writer)
assert os.wait()[1] == 0
""",
    "a child exits in the middle of training": """
def batches():
    if not os.fork():
        sys.exit()
    assert os.wait()[1] == 0
    return [(x, y)]

assert len(network.fit(batches)) == 3
""",
    "a pool of workers": """
import multiprocessing

def work(bias):
    network.set_weights({"out:weight": 0 * weights["out:weight"], "out:bias": 9 * np.eye(3)[bias]})
    return network.predict(x[:1]).argmax()

with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(work, [0, 1, 2] * 4) == [0, 1, 2] * 4
np.testing.assert_equal(network.get_weights(), weights)
""",
}


@pytest.mark.parametrize("script", sweep(FORKS.values(), quick=2), ids=FORKS)
def test_forked_processes_have_networks_of_their_own(samples, folder, script):
    (scratch := folder / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    command = [sys.executable, "-c", FORKING + script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_an_index_that_float16_has_rounded_is_refused(folder):
    layers = [
        source(1),
        dense("half", 1, weight_initializer="ones", trainable=False),
        {"type": "embedding", "in_dim": 4000, "out_dim": 1},
    ]
    Path("model.yaml").write_text(model_text(layers, model={"model_tensor_type": "fp16-fp16"}))
    with nntcli.Network("model.yaml") as network:
        network.predict([[2047]])
        with pytest.raises(nntcli.InputError, match="from 0 to 2047"):
            network.predict([[2049]])
