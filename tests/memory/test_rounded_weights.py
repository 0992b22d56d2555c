"""Runs that hold weights in bfloat16 or a quantized type: their values, saves and budgets."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nntcli
from nntcli.graph.lowering import Mode
from nntcli.ops import packing
from nntcli.training.scoring import score_with_progress
from nntcli.training.start import initialize_fresh
from nntcli.weights import packing as packer
from tests import harness
from tests.harness import dense, model_text, source
from tests.marks import sweep
from tests.memory.runs import (
    SAMPLES,
    SETS,
    assert_same_bits,
    predictions,
    trained,
    with_data,
    write_data,
)
from tests.reference import run_graph

TYPES = ["QINT8-FP32", "BF16-BF16", "Q4_0-FP32"]
INPUTS, OUTPUTS = 40, 3
FROZEN = {"trainable": False}
LAYERS = [
    source(INPUTS),
    dense("wide", 200, activation="tanh", weight_initializer="he_normal", **FROZEN),
    dense("adapted", 20, lora_rank=2),
    dense("head", OUTPUTS, weight_regularizer="l2norm", weight_regularizer_constant=0.01),
]
TEXT = model_text(LAYERS, model={"loss": "mse"}, optimizer={"type": "adam", "learning_rate": 0.01})


@pytest.fixture
def samples(folder, random, monkeypatch):
    """A weight then has several chunks, and a slice of it has gaps in each of them."""
    monkeypatch.setattr(packing, "CHUNK_VALUES", 2**11)
    monkeypatch.setattr(packer, "SLICE_VALUES", 2**11)
    x, y = (np.float32(random.normal(size=(SAMPLES, size))) for size in (INPUTS, OUTPUTS))
    np.concatenate([x, y], axis=1).tofile("data.dat")
    Path("model.yaml").write_text(TEXT)
    return x, y


@pytest.fixture
def floats(samples, random):
    """The contents of floats.safetensors."""
    arrays = {
        weight.name: np.float32(random.normal(0, 0.1, weight.view.shape))
        for weight in with_data(TEXT).graph.weights
    }
    save_file(arrays, "floats.safetensors")
    return arrays


def model_of(types, *settings, mode=None):
    return with_data(TEXT, f"model.model_tensor_type={types}", *settings, mode=mode)


def held(session):
    return {w.name: session.values_of(w.view).read_all() for w in session.model.graph.weights}


def largest_errors(matrix, types):
    """How far each type may move the values of a matrix [inputs, outputs]."""
    if types.startswith("BF16"):
        return abs(matrix) * 2**-8
    # Half a step; or a whole one for Q4_0, which has the integer -8 but no 8.
    return abs(matrix).max(0) / (254 if types.startswith("QINT8") else 8) * 1.001


@pytest.mark.parametrize("types", sweep(TYPES, quick=1))
def test_evaluating_agrees_with_float64_on_the_rounded_weights(squeezed, samples, floats, types):
    model = model_of(types, mode=Mode.EVALUATE)
    session = squeezed(model, {"valid_set": Mode.EVALUATE}, weights=Path("floats.safetensors"))
    rounded = held(session)
    for name in ("wide:weight", "adapted:weight", "head:weight"):
        errors = abs(rounded[name] - floats[name])
        assert errors.any() and (errors <= largest_errors(floats[name], types)).all()

    x, y = (array.reshape(SAMPLES, 1, 1, -1).astype(float) for array in samples)
    expected, _ = run_graph(model.graph, rounded, [x], [y])
    # The penalty is that of the weight in the file.
    expected += 0.01 / 2 * np.sum(floats["head:weight"] ** 2 - rounded["head:weight"] ** 2)
    # Each of three products rounds its activations by at most 2^-8 of the largest in their block.
    loss = score_with_progress(session, "valid_set", lambda *unused: None).loss
    assert loss == pytest.approx(expected, rel=3 * 2**-8)


@pytest.mark.parametrize("types", sweep(TYPES, quick=1))
def test_swapping_packed_weights_changes_no_prediction(squeezed, floats, types):
    model, path = model_of(types, mode=Mode.INFER), Path("floats.safetensors")
    plain, swapping = (
        squeezed(model, {"samples": Mode.INFER}, share, weights=path) for share in (None, 0)
    )
    chunks = model.graph.nodes["wide"].weights["weight"].stored
    assert len(chunks) > 2 and swapping.manager.layout.is_in_swap_file(chunks[0].tensor)
    assert predictions(swapping).tobytes() == predictions(plain).tobytes()
    for name, values in held(plain).items():
        assert (held(swapping)[name] == values).all()


@pytest.mark.parametrize("types", sweep(TYPES, quick=0))
def test_swapping_a_tied_table_and_folded_filters_changes_no_bit(squeezed, engine, samples, types):
    layers = [
        source(17),
        {"name": "table", "type": "embedding", "in_dim": 300, "out_dim": 18, **FROZEN},
        dense("trained", 18),
        {"type": "reshape", "target_shape": "17:3:6"},
        {"type": "conv2d", "filters": 17, "kernel_size": 3, "padding": "same", **FROZEN},
        {"type": "batch_normalization", "activation": "relu", **FROZEN},
        {"type": "reshape", "target_shape": "1:17:18"},
        dense("scores", 300, tied_to="table"),
    ]
    text = model_text(layers, model={"loss": "mse"})
    write_data(with_data(text), engine)
    model = with_data(text, f"model.model_tensor_type={types}")
    assert_same_bits(*(trained(squeezed(model, SETS, share)) for share in (None, 0)))


@pytest.mark.parametrize("types", sweep(TYPES, quick=1))
def test_without_a_file_weights_start_as_in_float32(squeezed, samples, types):
    usual, rounding = (squeezed(model_of(each), SETS) for each in ("FP32-FP32", types))
    for session in (usual, rounding):
        initialize_fresh(session, None, 7, print)
    saved, rounded = rounding.checkpoint(with_state=False).arrays(), held(rounding)
    for name, values in held(usual).items():
        assert saved[name].tobytes() == values.tobytes()
    for name in ("wide:weight", "adapted:weight"):
        errors = abs(rounded[name] - saved[name])
        assert errors.any() and (errors <= largest_errors(saved[name], types)).all()


@pytest.mark.parametrize("types", sweep([*TYPES, "QINT8-FP16"], quick=1))
def test_training_saves_the_float_values_and_swapping_changes_no_bit(squeezed, floats, types):
    model, path = model_of(types, "model.loss_scale=64"), Path("floats.safetensors")
    plain, swapping = (trained(squeezed(model, SETS, share), weights=path) for share in (None, 0))
    assert_same_bits(plain, swapping)
    (first, last), saved = plain
    assert last[0] < first[0]
    for name in ("wide:weight", "adapted:weight"):
        assert saved[name].tobytes() == floats[name].tobytes()
    assert (saved["adapted:loraA"] != floats["adapted:loraA"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("types", TYPES[:2])
@pytest.mark.parametrize(
    ("start", "suffix"),
    [
        ((), "safetensors"),
        (("--weights=floats.safetensors",), "bin"),
        (("--set=model.pretrained=floats.safetensors",), "safetensors"),
        (("--set=model.pretrained=floats.safetensors", "--set=model.cache_features=true"), "bin"),
    ],
)
def test_resuming_gives_the_same_bits_with_any_threads(floats, types, start, suffix):
    options = "--set=train_set.path=data.dat", f"--set=model.model_tensor_type={types}", *start
    whole, stopped = Path(f"whole.{suffix}"), Path(f"stopped.{suffix}")
    harness.nntcli("train", *options, "--epochs=3", "--threads=1", "--save", whole)
    harness.nntcli("train", *options, "--epochs=1", "--threads=2", "--save", stopped)
    harness.nntcli("train", *options, "--epochs=3", "--threads=3", "--save", stopped, "--resume")
    assert stopped.read_bytes() == whole.read_bytes()
    if "pretrained" in "".join(start) and suffix == "safetensors":
        assert "wide:weight" not in load_file(stopped)


@pytest.mark.parametrize("types", sweep(TYPES, quick=1))
def test_a_network_keeps_its_floats_through_training_and_predicting(samples, floats, types):
    (x, y), settings = samples, {"model.model_tensor_type": types}
    with nntcli.Network("model.yaml", "floats.safetensors", settings=settings) as network:
        before = network.predict(x)
        assert all((network.get_weights()[name] == floats[name]).all() for name in floats)
        network.fit(x, y, epochs=5)
        after, weights = network.predict(x), network.get_weights()
        assert (weights["wide:weight"] == floats["wide:weight"]).all()
        assert np.mean((after[:, 0, 0] - y) ** 2) < np.mean((before[:, 0, 0] - y) ** 2)
        network.set_weights(floats)
        assert (network.predict(x) == before).all()
