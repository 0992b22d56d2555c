"""`net_continue` against the same model on whole sequences, and against `infer --generate`."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from nntcli import Network
from nntcli.api.weights import saved_weights
from nntcli.config.load import load_spec
from nntcli.executable.status import Status
from nntcli.graph.lowering import Mode
from nntcli.training.generator import reusable_generator
from nntcli.training.model import Model
from tests.exchange.c.programs import drive, export_object, link, needs
from tests.harness import dense, model_text, source
from tests.marks import slow
from tests.training.test_generator import ATTENTION, EMBEDDING, LENGTH, MIXERS, VOCABULARY

pytestmark = [needs("cc"), pytest.mark.usefixtures("folder")]

SPLITS = [0, LENGTH], [0, 1, 2, 11, 76, LENGTH], [0, 65, 73, LENGTH]
OPEN = "open net.safetensors 2"


def write_language_model(random, mixer, types="FP32-FP32"):
    """With a batch to train on."""
    tokens = random.integers(VOCABULARY, size=(2, LENGTH + 1))
    labels = np.eye(VOCABULARY)[tokens[:, 1:]].reshape(2, -1)
    np.float32(np.hstack([tokens[:, :-1], labels])).tofile("train.dat")
    layers = [EMBEDDING, *MIXERS[mixer], dense("head", VOCABULARY, activation="softmax")]
    layers = [source(LENGTH), *(layer | {"weight_initializer": "he_normal"} for layer in layers)]
    keys = {"loss": "cross", "batch_size": 2, "model_tensor_type": types}
    Path("model.yaml").write_text(model_text(layers, model=keys, optimizer={"learning_rate": 0.01}))


def assert_any_split_agrees(weights, sequence):
    """One instance reads the sequence in each way, so each starts on the caches of the last."""
    np.float32(sequence).tofile("sequence.dat")
    runs = [run for split in SPLITS for run in pairwise(split)]
    commands = (f"continue sequence.dat {start} {end - start} outputs.dat" for start, end in runs)
    drive(f"open {weights} 2 {' '.join(commands)}")
    with Network("model.yaml", weights, threads=1) as network:
        expected = network.predict(np.float32(sequence)[None, None])[0, 0]
    actual = np.fromfile("outputs.dat", np.float32).reshape(len(runs), -1)
    for (_, end), output in zip(runs, actual, strict=True):
        wanted = expected[end - 1]
        assert np.linalg.norm(output - wanted) <= 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize("mixer", ["adapted", "recurrent", slow("learned")])
def test_a_trained_model_continues_a_prompt_as_in_python(random, mixer):
    write_language_model(random, mixer)
    export_object()
    link()
    tokens = random.integers(VOCABULARY, size=(1, LENGTH))
    np.float32(tokens).tofile("sequence.dat")
    generated = drive(
        f"{OPEN} continue sequence.dat 0 20 unused.dat train train.dat 2 save device.safetensors "
        "continue sequence.dat 0 75 unused.dat generate 15"
    )["token"]
    with Network("model.yaml", "device.safetensors", threads=1) as network:
        assert generated == list(network.generate(tokens[0, :75].tolist(), 15))
    assert_any_split_agrees("device.safetensors", tokens)


@pytest.mark.slow
def test_a_quantized_model_has_the_bits_of_generate(random, engine):
    write_language_model(random, "adapted", "QINT8-FP32")
    export_object()
    Path("net.safetensors").replace("first.safetensors")
    export_object(weights="first.safetensors", mode="infer")
    link()
    tokens = random.integers(VOCABULARY, size=75)
    np.float32(tokens).tofile("sequence.dat")
    drive(f"{OPEN} continue sequence.dat 0 75 outputs.dat")
    model = Model(load_spec(Path("model.yaml")), Mode.INFER, engine.threads)
    weights = saved_weights(model, Path("net.safetensors"), print)
    generator = reusable_generator(model, engine, LENGTH, weights)
    for start, end in pairwise([0, 64, 72, 73, 74, 75]):
        outputs = generator.run(start, [tokens[None, None, None, start:end]])
    assert outputs[0].tobytes() == Path("outputs.dat").read_bytes()


@pytest.mark.parametrize(
    "mixer",
    [
        {"type": "lstm", "unit": 8, "return_sequences": True},
        slow({"type": "rnn", "unit": 8, "return_sequences": True}),
        slow(ATTENTION),
    ],
)
def test_rows_of_numbers_are_scaled_and_continued(random, mixer):
    layers = [source(f"1:{LENGTH}:4"), mixer, dense("out", 2)]
    data = {"path": "train.npz", "standardize": True}
    model = {"loss": "mse", "batch_size": 2, "epochs": 1}
    Path("model.yaml").write_text(model_text(layers, model=model, train_set=data))
    rows = np.float32(random.normal([0, 5, -20, 100], [1, 2, 3, 40], size=(4, 1, LENGTH, 4)))
    np.savez("train.npz", x=rows, y=3 * rows[..., 2:])
    export_object()
    link()
    assert_any_split_agrees("net.safetensors", rows[0, 0])


def test_a_sequence_goes_on_only_from_its_end(random):
    write_language_model(random, "recurrent")
    export_object()
    link()
    np.float32(random.integers(VOCABULARY, size=2 * LENGTH)).tofile("tokens.dat")
    np.float32([3, VOCABULARY]).tofile("unknown.dat")

    def read(start, count, tokens="tokens.dat"):
        return f"continue {tokens} {start} {count} outputs.dat"

    for commands in [
        read(1, 1),
        read(0, LENGTH + 1),
        f"{read(0, 5)} {read(4, 1)}",
        f"{read(0, 5)} {read(6, 1)}",
        f"{read(0, LENGTH)} {read(LENGTH, 1)}",
        f"{read(0, 5)} train train.dat 1 {read(5, 1)}",
        f"{read(0, 5)} predict tokens.dat 1 outputs.dat {read(5, 1)}",
    ]:
        drive(f"{OPEN} {commands}", Status.BAD_POSITION)
    drive(f"{OPEN} {read(0, 0)}", Status.BAD_ARGUMENT)
    drive(f"{OPEN} {read(0, 2, 'unknown.dat')}", Status.OUT_OF_RANGE)


def test_a_model_that_looks_ahead_cannot_continue():
    layers = [source(LENGTH), EMBEDDING, ATTENTION | {"causal_mask": False}]
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse"}))
    export_object()
    assert "net_continue" not in Path("net.h").read_text()
