"""One small model for each type of layer, against float64. A new type needs a case here."""

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.layers.layer import LAYER_TYPES
from nntcli.layers.loss import Labelled
from nntcli.ops.dtypes import BFLOAT16
from tests import reference
from tests.harness import check_against_reference, dense, runner_for, source

# Each starts with trained layers, whose gradients show the derivative of the layer under test.
ROW = [source(4), dense("a", 4)]
SEQUENCE = [source("5:3"), dense("a", 4)]
IMAGE = [source("4:5:3"), dense("a", 6)]
PAIR = [*ROW, dense("b", 4, "in", activation="softplus")]
STATES = [*ROW, dense("h", 5, "in"), dense("c", 5, "in")]
ALIGNMENT = [*ROW, source("6:3", "values"), dense("state", 2, "in")]
BOTH = {"input_layers": "a,b"}

# For each type: the layers before it, and its own keys.
CASES = {
    "activation": (ROW, {"activation": "gelu"}),
    "add": (PAIR, BOTH),
    "addition": (PAIR, {"input_layers": "a,b,a"}),
    "attention": (SEQUENCE, {"input_layers": "a,a"}),
    "batch_normalization": (IMAGE, {}),
    "cast": (ROW, {}),
    "centroid_knn": ([source(4)], {"num_class": 3, "trainable": False}),
    "channel_shuffle": (IMAGE, {"split_number": 2}),
    "clip": (ROW, {"min": -0.5, "max": 0.5}),
    "concat": (PAIR, BOTH),
    "constant_derivative": (ROW, {}),
    "conv1d": ([source("2:1:5"), dense("a", 7)], {"filters": 3, "kernel_size": 2}),
    "conv2d": (IMAGE, {"filters": 3, "kernel_size": 2}),
    "conv2dtranspose": (IMAGE, {"filters": 3, "kernel_size": 2, "stride": 2}),
    "cos": (ROW, {}),
    "cross_sigmoid": (ROW, {}),
    "cross_softmax": (ROW, {}),
    "divide": (PAIR, BOTH),
    "dropout": (ROW, {"dropout_rate": 0}),
    "embedding": ([source(7)], {"in_dim": 4, "out_dim": 5}),
    "ensemble_dense": (IMAGE, {"unit": 3}),
    "ensemble_mean": (ROW, {}),  # test_ensembles.py has several members, with a loss for each
    "feature_scale": (IMAGE, {}),
    "flatten": (IMAGE, {}),
    "fully_connected": (ROW, {"unit": 3}),
    "gather": ([*SEQUENCE, source("5:7", "index")], {"axis": 3, "input_layers": "a,index"}),
    "gru": (SEQUENCE, {"unit": 3}),
    "grucell": (STATES, {"unit": 5, "input_layers": "a,h"}),
    "identity": (ROW, {}),
    "input": (ROW, {"input_shape": 4, "normalization": True}),
    "kld": ([source(4), dense("a", 4, activation="sigmoid")], {}),
    "kld_softmax": (ROW, {}),
    "layer_normalization": (SEQUENCE, {"axis": 3}),
    "leaky_relu": (ROW, {"slope": 0.2}),
    "log_mel": (
        [*ROW, source(100, "sound")],
        {"sample_rate": 1000, "bands": 4, "dynamic_range": 30},
    ),
    "log_softmax": (ROW, {}),
    "lstm": (SEQUENCE, {"unit": 3}),
    "lstmcell": (STATES, {"unit": 5, "input_layers": "a,h,c"}),
    "matmul": ([*SEQUENCE, source("4:2", "c"), dense("b", 3)], BOTH),
    "mol_attention": (ALIGNMENT, {"unit": 5, "mol_k": 2, "input_layers": "a,values,state"}),
    "mse": (ROW, {}),
    "multi_head_attention": (SEQUENCE, {"num_heads": 2, "input_layers": "a,a,a"}),
    "multiout": (ROW, {}),
    "multiply": (PAIR, BOTH),
    "negative": (ROW, {}),
    "number_embedding": (IMAGE, {"numbers": 4, "out_dim": 3, "waves": 5, "max_frequency": 0.3}),
    "pad": (IMAGE, {"height": "1,2"}),
    "permute": (IMAGE, {"direction": "3,1,2"}),
    "pooling2d": (IMAGE, {"pooling": "max", "pool_size": 2}),
    "positional_embedding": (SEQUENCE, {"max_timestep": 7}),
    "positional_encoding": (SEQUENCE, {"max_timestep": 5}),
    "pow": (ROW, {"exponent": 3}),
    "preprocess_flip": (IMAGE, {}),
    "preprocess_l2norm": (ROW, {}),
    "preprocess_spectrogram": (SEQUENCE, {"time_shift": 0.3, "band_mask": 0.5, "noise": 9}),
    "preprocess_translate": (IMAGE, {"random_translate": 0.3}),
    "reduce_mean": (IMAGE, {"axis": 2}),
    "reduce_sum": (IMAGE, {"axis": 1}),
    "rescale": (ROW, {"scale": 2.5, "offset": -1}),
    "reshape": (IMAGE, {"target_shape": "2:-1:3"}),
    "resize": (IMAGE, {"method": "nearest", "size": "7,4"}),
    "rms_normalization": (SEQUENCE, {}),
    "rnn": (SEQUENCE, {"unit": 3}),
    "rnncell": (STATES, {"unit": 5, "input_layers": "a,h"}),
    "sequence_pooling": (SEQUENCE, {"pooling": "mean"}),
    "sin": (ROW, {}),
    "slice": (IMAGE, {"axis": 2, "start_index": 2}),
    "smooth_clip": (ROW, {"limit": 0.7}),
    "split": (IMAGE, {"axis": 1, "split_number": 2}),
    "sqrt": ([source(4), dense("a", 4, activation="softplus")], {}),
    "subtract": (PAIR, BOTH),
    "tan": ([source(4), dense("a", 4, activation="tanh")], {}),
    "upsample2d": (IMAGE, {"upsample": "bilinear", "kernel_size": 2}),
    "weight": (ROW, {"dim": 4}),
    "zoneout_lstmcell": (
        STATES,
        {"unit": 5, "input_layers": "a,h,c", "hidden_state_zoneout_rate": 0.3},
    ),
}


def unchanged(layer, x, **_):
    return x


def centroid_knn(layer, x, weights, **_):
    distances = np.linalg.norm(x.reshape(len(x), 1, 1, 1, -1) - weights["map"], axis=-1)
    return np.where(weights["num_samples"] > 0, -distances, -np.inf)


def zoneout_lstmcell(layer, x, h, c, weights, **_):
    new_h, new_c = reference.cell(layer, weights, x, h, c)
    rate = layer.hidden_state_zoneout_rate
    return [rate * h + (1 - rate) * new_h, new_c]


# Training these is random or follows no gradient. test_training_mode.py checks that.
INFERENCE_ONLY = {
    "centroid_knn": centroid_knn,
    "constant_derivative": unchanged,
    "preprocess_flip": unchanged,
    "preprocess_spectrogram": unchanged,
    "preprocess_translate": unchanged,
    "zoneout_lstmcell": zoneout_lstmcell,
}


KINDS = sorted({each.type for each in LAYER_TYPES.values()})


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_agrees_with_the_reference(engine, monkeypatch, kind):
    before, keys = CASES[kind]
    layers = [*before, {"name": "tested", "type": kind, **keys}]
    is_loss = issubclass(LAYER_TYPES[kind], Labelled)
    runner = runner_for(engine, *layers, loss="none" if is_loss else "mse")
    graph = runner.model.graph
    assert graph.nodes["tested"].layer.type == kind
    if kind not in INFERENCE_ONLY:
        check_against_reference(runner)
        return
    monkeypatch.setitem(reference.FORWARD, kind, INFERENCE_ONLY[kind])
    expected = reference.run_graph(graph, runner.weights, runner.inputs)[1]
    for got, values in zip(runner.step(Mode.INFER)[1], expected, strict=True):
        np.testing.assert_allclose(got, values.clip(min=-3.4e38), rtol=1e-4, atol=1e-5)


def assert_within_roundings(got, expected, count, name=""):
    """Each rounding to bfloat16 changes a value by at most 2^-8 of itself."""
    error = np.linalg.norm(np.subtract(got, expected))
    assert error <= count * 2**-8 * np.linalg.norm(expected), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_in_bfloat16_is_within_its_rounding_of_float32(engine, kind):
    """The test above checks float32, and that shares the dropout masks and the like."""
    before, keys = CASES[kind]
    layers = [*before, {"name": "tested", "type": kind, **keys}]
    is_loss = issubclass(LAYER_TYPES[kind], Labelled)
    # A model's last layer outputs float32, so another one has to follow.
    layers += [] if is_loss else [dense("head", 3)]
    if is_loss and len(before) > 1:
        layers.insert(-1, {"name": "rounded", "type": "cast", "tensor_dtype": "bf16"})
    results = []
    for types in ("FP32-FP32", "BF16-BF16"):
        runner = runner_for(
            engine, *layers, loss="none" if is_loss else "mse", model_tensor_type=types
        )
        for array in (*runner.inputs, *(runner.array(w.view) for w in runner.model.graph.weights)):
            array[...] = BFLOAT16.decode(BFLOAT16.encode(array))
        outputs, start = runner.step(Mode.INFER, poison=True)[1], runner.weights
        loss = runner.step(poison=True)[0]
        changes = [(values - start[name]).ravel() for name, values in runner.weights.items()]
        results.append((np.concatenate(outputs, None, dtype=float), loss, np.concatenate(changes)))
    (outputs, loss, changes), rounded = results
    # A value is rounded before the layer, in it, and after it. So is its derivative.
    assert_within_roundings(rounded[0], outputs, 3)
    assert_within_roundings(rounded[1], loss, 6)
    assert_within_roundings(rounded[2], changes, 6)


@pytest.mark.parametrize(("features", "keys"), [(1, {}), (3, {"stride": 2}), (10, {"groups": 2})])
def test_conv1d_takes_a_window_of_rows(engine, features, keys):
    layer = {"type": "conv1d", "filters": 4, "kernel_size": 3, "padding": "same", **keys}
    check_against_reference(runner_for(engine, source("1:9:2"), dense("a", features), layer))
