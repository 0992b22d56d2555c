"""A C program stays within its budget, and gets the bits that it would get without one."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nntcli import InputError
from nntcli.exchange.c import planning
from nntcli.executable.status import Status
from nntcli.memory import budget as fitting
from nntcli.ops import reduction
from nntcli.training.planning import Planning, PlanOptions
from tests.exchange.c.library import (
    Library,
    check_predictions,
    check_training,
    tensors_of,
    train_as_the_command,
    write_records,
)
from tests.exchange.c.programs import drive, export_object, link, needs
from tests.harness import dense, model_text, source
from tests.marks import slow, sweep
from tests.memory import test_slicing
from tests.random_graphs import random_model
from tests.tiny_tokenizer import write_tokenizer

pytestmark = [needs("cc"), pytest.mark.usefixtures("folder")]

MIB = 2**20
TRAIN_SET = {"path": "train.dat"}
BATCH, CLASSES, TOKENS, VOCABULARY = 8, 4, 80, 8000
CONVOLUTION = {"type": "conv2d", "filters": 32, "kernel_size": 3, "padding": 1}
NORM = {"type": "batch_normalization", "activation": "relu"}  # so that no batch is split
POOL = {"type": "pooling2d", "pooling": "max", "pool_size": 16, "flatten": True}
HEAD = dense("head", CLASSES, activation="softmax")
ATTENTION = {"type": "multi_head_attention", "num_heads": 4, "causal_mask": True}
MODELS = {
    "activations": [source("3:48:48"), *[CONVOLUTION, NORM] * 3, POOL, HEAD],
    "slices": [source(1500), dense("large", 1000), NORM, HEAD],
    "filters": [source("64:16:16"), *[CONVOLUTION | {"filters": 200}, NORM] * 2, POOL, HEAD],
    "frozen": [source(1500), *(dense(f"d{n}", 1500, trainable=False) for n in "ab"), NORM, HEAD],
    "pieces": [source("3:96:96"), *[CONVOLUTION | {"activation": "relu"}] * 2, POOL, HEAD],
    "language": [
        source(TOKENS),
        {"name": "table", "type": "embedding", "in_dim": VOCABULARY, "out_dim": 256},
        ATTENTION | {"rotary_base": 100},
        dense("up", 2048, activation="relu"),
        dense("down", 256),
        dense("head", VOCABULARY, tied_to="table", activation="softmax"),
    ],
}


def write_model(name, random, batch=BATCH, **keys):
    """With two batches to train on, whose first values are also inputs to predict."""
    keys |= {"loss": "cross", "batch_size": batch, "epochs": 1}
    optimizer = {"type": "adam", "learning_rate": 0.001}
    text = model_text(MODELS[name], model=keys, optimizer=optimizer, train_set=TRAIN_SET)
    Path("model.yaml").write_text(text)
    if name == "language":
        np.float32(random.integers(VOCABULARY, size=(2 * batch, 2 * TOKENS))).tofile("train.dat")
    else:
        write_records(random, 2 * batch)


def within(budget, **options):
    """Exports and links the model. Returns the last notice."""
    notices = export_object("model.yaml", f"model.memory_budget={budget}", **options)
    link()
    return notices[-1]


def smallest_budget(**options):
    with pytest.raises(InputError, match="MiB cannot be met") as refusal:
        within(MIB, **options)
    return int(re.search(r"The smallest that can is (\d+)MiB", str(refusal.value))[1]) * MIB


def results_of(commands):
    """The peak, and all that the program has computed."""
    values = drive(f"open net.safetensors 2 {commands} peak")
    files = {path.name: path.read_bytes() for path in Path().glob("result*")}
    for name in files:
        Path(name).unlink()
    return values["peak_bytes"][0], (values.get("loss"), values.get("token"), files)


def assert_budgets_hold(commands, **options):
    """The smallest budget, and one that is halfway to none."""
    export_object(**options)
    link()
    plain_peak, expected = results_of(commands)
    least = smallest_budget(**options)
    assert least < 0.8 * plain_peak
    for budget in least, (least + plain_peak) // 2:
        within(budget, **options)
        peak, actual = results_of(commands)
        assert peak <= budget
        assert actual == expected


SAVING_OVER_ITS_FILE = (
    "train train.dat 1 save own.safetensors open own.safetensors 2 "
    "train train.dat 2 save own.safetensors train train.dat 1 save own.safetensors "
    "open own.safetensors 1 train train.dat 1 predict train.dat 1 result.dat save result.weights"
)


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("activations", "FP32-FP32"),
        slow("frozen", "FP32-FP32"),
        slow("slices", "FP32-FP32"),
        slow("filters", "FP32-FP32"),
        slow("frozen", "QINT8-FP32"),
        slow("slices", "FP16-FP16"),
    ],
)
def test_training_and_saving_stay_within_a_budget(random, name, types):
    write_model(name, random, model_tensor_type=types)
    assert_budgets_hold(SAVING_OVER_ITS_FILE)


@pytest.mark.parametrize("types", ["FP32-FP32", slow("QINT8-BF16")])
def test_a_language_model_trains_and_generates_within_a_budget(random, types):
    tokenizer = str(write_tokenizer(Path("tokenizer")))
    write_model("language", random, 1, model_tensor_type=types, lora_rank=4, tokenizer=tokenizer)
    generating = "continue train.dat 0 74 result.scores generate 3 save other.weights generate 3"
    assert_budgets_hold(f"{generating} {SAVING_OVER_ITS_FILE} {generating}")


def test_inference_streams_its_weights(random):
    write_model("frozen", random)
    export_object(output="first.o")
    commands = "predict train.dat 1 result.dat"
    assert_budgets_hold(commands, mode="infer", weights="first.safetensors")
    assert "#define NET_SWAP_FILE_BYTES 0ULL" in Path("net.h").read_text()


def test_a_split_batch_has_the_bits_of_that_split_in_python(random, monkeypatch):
    write_model("pieces", random)
    budget = smallest_budget()
    assert not list(Path().glob("net.*"))
    piece = int(re.search(r"in pieces of (\d+)", within(budget))[1])
    values = drive("open net.safetensors 2 train train.dat 2 save device.safetensors peak")
    assert values["peak_bytes"][0] <= budget

    def decide(self, use):
        return use(self.plan_with(PlanOptions(piece, 2**40)).summary)

    monkeypatch.setattr(Planning, "decide", decide)
    train_as_the_command()
    assert tensors_of("device.safetensors") == tensors_of("trained.safetensors")


@pytest.mark.slow
def test_an_object_that_is_larger_than_expected_is_planned_again(random, monkeypatch):
    write_model("activations", random)
    budget = smallest_budget() + MIB
    monkeypatch.setattr(planning, "USUAL_CODE_BYTES", -3 * MIB)
    within(budget)
    assert drive("open net.safetensors 2 train train.dat 1 peak")["peak_bytes"][0] <= budget


def check_swapping_everything(random, text):
    """Against a run in Python that swaps nothing, and then once more from the device's save."""
    Path("model.yaml").write_text(text)
    inputs, labels = write_records(random, 64)
    export_object("model.yaml", "model.fsu=true")
    with Library() as net:
        net.train([np.nan * array for array in inputs], labels, status=Status.NOT_FINITE)
        check_training(net, inputs, labels)
        check_predictions(net, inputs, "trained.safetensors")
        expected = net.train(inputs, labels)
        net.open("device.safetensors")
        assert net.train(inputs, labels) == expected


@pytest.mark.parametrize("seed", sweep(range(2001, 2013), quick=2))
def test_a_random_graph_swaps_every_tensor(random, monkeypatch, seed):
    monkeypatch.setattr(fitting, "MIN_BYTES", 0)
    text = random_model(seed, 0.2, train_set=TRAIN_SET, optimizer={"type": "adam"})
    check_swapping_everything(random, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "types"),
    [*((name, "FP32-FP32") for name in test_slicing.MODELS), ("tied", "FP16-FP16")],
)
def test_weights_run_in_slices(random, monkeypatch, name, types):
    monkeypatch.setattr(reduction, "SMALLEST_SLICE", test_slicing.SLICE_VALUES)
    monkeypatch.setattr(
        planning, "PlanOptions", partial(PlanOptions, slice_values=test_slicing.SLICE_VALUES)
    )
    keys = {"loss": "mse", "model_tensor_type": types}
    sections = {"model": keys, "train_set": TRAIN_SET, "optimizer": {"type": "adamw"}}
    check_swapping_everything(random, model_text(test_slicing.MODELS[name], **sections))
