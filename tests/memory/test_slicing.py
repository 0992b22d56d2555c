"""Weights that run in slices give the bits of whole ones, and are never in memory whole."""

from pathlib import Path

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.memory.slicing import cut_matrix
from nntcli.ops import reduction
from nntcli.ops.tensor import Role, new_tensor
from nntcli.training.planning import Planning, PlanOptions, usual_jobs
from tests.harness import dense, model_text, source
from tests.marks import slow, sweep
from tests.memory.runs import (
    AVERAGING,
    BATCH,
    SETS,
    VARIATIONS,
    assert_same_bits,
    predictions,
    trained,
    with_data,
    write_data,
)

SLICE_VALUES = 2000
EMBEDDING = {"name": "table", "type": "embedding", "in_dim": 700, "out_dim": 24}
FOLDED = {"type": "batch_normalization", "trainable": False, "gamma_initializer": "he_normal"}
MODELS = {
    "deep": [source(3000), dense("large", 20, activation="relu"), dense("last", 3)],
    "wide": [source(5), dense("first", 24), dense("large", 900, activation="tanh")],
    "ensemble": [source(3000), dense("large", 5, members=4) | {"type": "ensemble_dense"}],
    "square": [source(5), dense("first", 300), dense("large", 330), dense("last", 2)],
    "deep and folded": [source(3000), dense("large", 20), FOLDED],
    "wide and folded": [source(24), dense("large", 900), FOLDED],
    "shared": [source(300), dense("large", 300), dense("again", 300, shared_from="large")],
    "lookup": [source(7), EMBEDDING | {"name": "large"}, dense("last", 3)],
    "tied": [source(7), EMBEDDING | {"name": "large"}, dense("last", 700, tied_to="large")],
    "l2norm": [
        source(1500),
        dense("large", 100, weight_regularizer="l2norm", weight_regularizer_constant=0.01),
    ],
}


def model_for(name, *settings, mode=None):
    return with_data(model_text(MODELS[name], model={"loss": "mse"}), *settings, mode=mode)


def is_sliced(model, piece=BATCH):
    """Whether no tensor in any step is as large as the weight of the layer `large`."""
    run = Planning(usual_jobs(model, BATCH)).plan_with(PlanOptions(piece, 0, SLICE_VALUES)).run
    whole = max(weight.view.size for weight in model.graph.nodes["large"].weights.values())
    roles = Role.WEIGHT, Role.OPTIMIZER_STATE, Role.GRADIENT
    return all(t.size < whole for plan in run.plans for t in plan.offsets if t.role in roles)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "settings",
    sweep(
        [[], ["optimizer.type=adamw"], ["model.model_tensor_type=bf16-bf16"], [AVERAGING]], quick=1
    ),
    ids=["sgd", "adamw", "bfloat16", "averaging"],
)
def test_training_in_slices_changes_no_bit(squeezed, engine, monkeypatch, name, settings):
    monkeypatch.setattr(reduction, "SMALLEST_SLICE", SLICE_VALUES)
    model = model_for(name, *settings)
    write_data(model, engine)
    assert is_sliced(model)
    expected = trained(squeezed(model, SETS))
    for share in (0.9, 0):
        assert_same_bits(expected, trained(squeezed(model, SETS, share, slice_values=SLICE_VALUES)))


@pytest.mark.parametrize(
    "settings",
    [VARIATIONS[1], slow(VARIATIONS[2]), slow([*VARIATIONS[2], AVERAGING])],
    ids=["clipping", "float16", "averaged float16"],
)
def test_updates_that_wait_for_all_gradients_run_in_slices(squeezed, engine, monkeypatch, settings):
    monkeypatch.setattr(reduction, "SMALLEST_SLICE", 2**16)
    layers = [source(1500), dense("large", 100), dense("last", 3)]
    model = with_data(model_text(layers, model={"loss": "mse"}), *settings)
    write_data(model, engine)
    assert is_sliced(model)
    sliced = squeezed(model, SETS, 0, slice_values=SLICE_VALUES)
    assert_same_bits(trained(squeezed(model, SETS)), trained(sliced))


@pytest.mark.parametrize("name", ["deep", "tied"])
def test_slices_serve_a_split_batch_too(squeezed, engine, name):
    model = model_for(name, "optimizer.type=adam", *([AVERAGING] if name == "tied" else []))
    write_data(model, engine)
    assert is_sliced(model, piece=4)
    sliced = squeezed(model, SETS, 0, piece=4, slice_values=SLICE_VALUES)
    assert_same_bits(trained(squeezed(model, SETS, 1, piece=4)), trained(sliced))


@pytest.mark.parametrize("name", ["deep", "wide", "tied"])
@pytest.mark.parametrize("types", ["fp32-fp32", "fp16-fp32"])
def test_slices_are_read_from_the_weights_own_file(squeezed, engine, name, types):
    write_data(model_for(name), engine)
    trained(squeezed(model_for(name), SETS))
    model = model_for(name, f"model.model_tensor_type={types}", mode=Mode.INFER)
    sets, path = {"samples": Mode.INFER}, Path("run.safetensors")
    sliced = squeezed(model, sets, 0, weights=path, slice_values=SLICE_VALUES)
    assert sliced.manager.layout.streamed == {weight.name for weight in model.graph.weights}
    np.testing.assert_array_equal(
        predictions(sliced), predictions(squeezed(model, sets, weights=path))
    )


def test_a_weight_that_an_op_needs_whole_stays_whole(squeezed, engine):
    layers = [source("1:3:300"), {"name": "large", "type": "lstm", "unit": 80}]
    model = with_data(model_text(layers, model={"loss": "mse"}))
    write_data(model, engine)
    sliced = squeezed(model, SETS, 0, slice_values=SLICE_VALUES)
    assert_same_bits(trained(squeezed(model, SETS)), trained(sliced))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((200, 10), [(0, 64), (64, 128), (128, 200)]),
        ((10, 256), [(0, 64), (64, 128), (128, 192), (192, 256)]),
        ((127, 100), [(0, 127)]),
    ],
)
def test_a_matrix_is_cut_along_its_long_axis_with_no_short_slice(shape, expected):
    parts = cut_matrix(new_tensor("matrix", shape, Role.WEIGHT), 700)
    assert [(part.start, part.stop) for part in parts] == expected
