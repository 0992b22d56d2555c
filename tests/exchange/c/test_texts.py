"""Models with a tokenizer take padded token numbers from C, and agree with nntcli on the texts."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli import Network
from nntcli.api.fine_tuning import write_fine_tuner
from nntcli.api.starting import InitRequest
from nntcli.config.overrides import parse_override
from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.exchange.c import planning
from nntcli.executable.status import Status
from nntcli.memory import budget
from nntcli.ops.arguments import PADDING
from nntcli.ops.loss import UNSCORED
from nntcli.training.jobs import PlanOptions
from tests import pretrained_models as tiny
from tests.exchange.c.programs import drive, export_object, link, needs
from tests.harness import report, write_columns
from tests.marks import slow
from tests.tiny_tokenizer import END_OF_TURN

pytestmark = [needs("cc"), pytest.mark.usefixtures("folder")]

LENGTH, STEPS = 24, 3
TEXTS = ["a cat", "the dog is in the garden", "owl"]
"""One batch, so that `train` has the same texts in each step."""


def init(data, types, *settings):
    settings += f"model.model_tensor_type={types}", f"model.batch_size={len(TEXTS)}"
    settings += f"model.epochs={STEPS}", "model.validation_split=0", "optimizer.learning_rate=0.002"
    overrides = list(map(parse_override, settings))
    request = InitRequest.checked(Path(data), None, None, overrides, Path("model.yaml"))
    write_fine_tuner(request, "pretrained", Shape(1, 1, LENGTH), Listener(lambda message: None))
    # What is dropped depends on where in its batch a text lies, and `train` chooses that.
    path = Path("model.yaml")
    path.write_text(path.read_text().replace("dropout_rate: 0.1", "dropout_rate: 0"))


def padded(texts, padding=PADDING):
    return np.float32([[*text, *[padding] * (LENGTH - len(text))] for text in texts])


def tokens_of_texts():
    return list(map(Tokenizer(Path("model.tokenizer")).encode, TEXTS))


def language_records(tokens):
    """The labels of padding do not count, whatever they are."""
    inputs = padded([*text, END_OF_TURN] for text in tokens)
    return inputs, padded([[*text[1:], END_OF_TURN, UNSCORED] for text in tokens], padding=7)


def train_both(records, tolerance, *settings):
    """The loss of each step and the change of each weight, against those of `nntcli train`."""
    np.float32(np.hstack(records)).tofile("train.dat")
    export_object("model.yaml", *settings)
    link()
    losses = drive(f"open net.safetensors 2 train train.dat {STEPS} save device.safetensors")[
        "loss"
    ]
    epochs = report("train", "--no-shuffle", "--threads=1")["epochs"]
    assert losses == pytest.approx([epoch["train_loss"] for epoch in epochs], rel=tolerance)
    assert losses[-1] < losses[0]
    first, actual, expected = (
        Network("model.yaml", f"{name}.safetensors", threads=1).get_weights()
        for name in ("net", "device", "model")
    )
    trained = [name for name in load_file("model.safetensors") if name in first]
    error = np.concatenate([(actual[name] - expected[name]).ravel() for name in trained])
    change = np.concatenate([(first[name] - expected[name]).ravel() for name in trained])
    assert np.linalg.norm(error) < 30 * tolerance * np.linalg.norm(change)


def assert_same_predictions(weights, tokens):
    padded(tokens).tofile("inputs.dat")
    drive(f"open {weights} 2 predict inputs.dat {len(tokens)} outputs.dat")
    with Network("model.yaml", weights, threads=1) as network:
        expected = [network.predict(text)[0, 0] for text in TEXTS]
    actual = np.fromfile("outputs.dat", np.float32).reshape(len(TEXTS), -1, expected[0].shape[1])
    for rows, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(rows[: len(wanted)], wanted)
        assert not rows[len(wanted) :].any()
    return actual


@pytest.mark.parametrize(
    ("types", "tolerance"),
    [("FP32-FP32", 1e-5), slow("QINT8-BF16", 2**-8), slow("Q4_0-FP32", 2**-8)],
)
def test_a_language_model_trains_and_predicts_as_in_python(types, tolerance):
    tiny.language_model("pretrained")
    tiny.json_lines("texts.jsonl", ({"text": text} for text in TEXTS))
    init("texts.jsonl", types)
    tokens = tokens_of_texts()
    train_both(language_records(tokens), tolerance)
    if "BF16" in types:  # `infer` rounds the adapters, and an object that trains them cannot
        export_object(weights="device.safetensors", mode="infer")
        link()
        Path("net.safetensors").replace("device.safetensors")
    assert assert_same_predictions("device.safetensors", tokens).shape[1] == 1


@pytest.mark.parametrize(
    ("write", "types", "rank", "tolerance"),
    [
        (tiny.encoder, "FP32-FP32", 0, 1e-5),
        slow(tiny.encoder, "BF16-BF16", 0, 2**-8),
        slow(tiny.encoder, "QINT8-FP32", 4, 2**-8),
        slow(tiny.language_model, "FP32-FP32", 4, 1e-5),
    ],
)
def test_a_classifier_trains_and_predicts_as_in_python(write, types, rank, tolerance):
    write("pretrained")
    write_columns("texts.csv", {"text": TEXTS, "label": tiny.ANIMALS})
    init("texts.csv", types, f"model.lora_rank={rank}")
    tokens = tokens_of_texts()
    train_both([padded(tokens), np.eye(len(TEXTS))], tolerance)
    assert_same_predictions("device.safetensors", tokens)
    for bad in ([], [10_000], [-2]):
        padded([bad]).tofile("bad.dat")
        drive("open net.safetensors 1 predict bad.dat 1 outputs.dat", Status.OUT_OF_RANGE)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["texts.jsonl", "texts.csv"])
def test_padded_texts_train_in_the_smallest_plan(monkeypatch, data):
    """A language model's batch is split there, and a classifier's stays packed."""
    tiny.language_model("pretrained")
    tiny.json_lines("texts.jsonl", ({"text": text} for text in TEXTS))
    write_columns("texts.csv", {"text": TEXTS, "label": tiny.ANIMALS})
    init(data, "FP32-FP32")
    tokens = tokens_of_texts()
    monkeypatch.setattr(budget, "MIN_BYTES", 0)
    monkeypatch.setattr(planning, "PlanOptions", lambda batch, room: PlanOptions(1, room))
    records = language_records(tokens) if "json" in data else [padded(tokens), np.eye(len(TEXTS))]
    train_both(records, 1e-5, "model.fsu=true")
    assert_same_predictions("device.safetensors", tokens)


def test_a_batch_with_nothing_scored_has_no_loss():
    tiny.language_model("pretrained")
    tiny.json_lines("texts.jsonl", ({"text": text} for text in TEXTS))
    init("texts.jsonl", "FP32-FP32")
    export_object()
    link()
    np.hstack([padded([[5, 6], [], [7]]), padded([[]] * 3, UNSCORED)]).tofile("train.dat")
    assert drive("open net.safetensors 1 train train.dat 2 save device.safetensors")["loss"] == [
        0,
        0,
    ]


def test_an_encoder_gives_a_row_for_each_token():
    tiny.encoder("pretrained")
    settings = json.loads(Path("pretrained/config.json").read_text())
    Path("pretrained/config.json").write_text(
        json.dumps(settings | {"architectures": ["BertModel"]})
    )
    report("import", "pretrained", "--output=model.yaml", f"--input-shape=1:1:{LENGTH}")
    export_object()
    link()
    assert assert_same_predictions("net.safetensors", tokens_of_texts()).shape[1] == LENGTH
