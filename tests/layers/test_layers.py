"""What the seeded random graphs do not reach."""

from pathlib import Path

import numpy as np
import pytest

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.layers.layer import LAYER_TYPES
from nntcli.ops.controls import CLOCK, ITERATION
from tests import reference
from tests.harness import (
    build,
    check_against_reference,
    dense,
    exact,
    model_text,
    runner_for,
    source,
)

STATES = [source(4), dense("x", 3), dense("h", 5, "in"), dense("c", 5, "in")]

POOL = {"type": "pooling2d", "ceil_mode": True}
SPREAD = {"type": "conv2dtranspose", "filters": 3, "kernel_size": 3}
NEAREST, BILINEAR = ({"type": "resize", "method": method} for method in ("nearest", "bilinear"))
IMAGE_LAYERS = [
    {"type": "leaky_relu", "slope": -0.3},
    {"type": "clip", "min": -0.5, "max": 0.25},
    {"type": "clip", "max": 0},
    {"type": "slice", "axis": 2, "start_index": -1},
    {"type": "slice", "axis": 3, "start_index": 2, "end_index": -1, "step": 2},
    {"type": "slice", "axis": 3, "start_index": 1, "step": -3},
    {"type": "pad", "channels": "1,0", "height": "0,2", "width": 1, "value": 1.5},
    *({"type": "pad", "height": "4,1", "width": 2, "mode": m} for m in ("reflect", "edge", "wrap")),
    POOL | {"pooling": "max", "pool_size": 2},
    POOL | {"pooling": "average", "pool_size": "2,4", "stride": 2, "padding": 1},
    SPREAD | {"stride": 2, "padding": 1, "output_padding": 1},
    SPREAD | {"stride": 3, "output_padding": "2,0"},
    NEAREST | {"size": "8,4"},
    NEAREST | {"scale": "0.5,2", "rounding": "round_prefer_ceil"},
    NEAREST | {"scale": 2, "coordinates": "asymmetric", "rounding": "ceil"},
    NEAREST | {"size": "9,3", "coordinates": "align_corners", "rounding": "floor"},
    BILINEAR | {"scale": "1.5,0.75"},
    BILINEAR | {"scale": 2, "coordinates": "align_corners"},
    BILINEAR | {"size": "11,9", "coordinates": "asymmetric"},
    BILINEAR | {"size": "1,4", "coordinates": "pytorch_half_pixel"},
]
BIDIRECTIONAL_LAYERS = [
    {"unit": 3, "bidirectional": True} | keys
    for keys in (
        {"type": "lstm"},
        {"type": "lstm", "reverse_summary": "last_step"},
        {"type": "rnn"},
        {"type": "gru", "return_sequences": True},
        {"type": "gru", "reset_after": False, "hidden_state_activation": "elu"},
    )
]


@pytest.mark.parametrize(
    "layers",
    [
        [source(7), {"type": "embedding", "in_dim": 4, "out_dim": 20}, {"type": "gru", "unit": 3}],
        [
            *STATES,
            {"name": "s", "type": "lstmcell", "unit": 5, "input_layers": "x,h,c"},
            {"type": "add", "input_layers": "s,s(1)"},
        ],
        [
            source("2:3:4"),
            dense("a", 3),
            dense("b", 5, "in"),
            {"type": "matmul", "input_layers": "a,b"},
        ],
        [
            source("2:3:4"),
            {"name": "w", "type": "weight", "dim": "4:5"},
            {"type": "matmul", "input_layers": "in,w"},
        ],
        [
            source("3:4"),
            dense("a", 4),
            dense("b", 1, "in", activation="softplus"),
            {"type": "sqrt"},
            {"name": "p", "type": "pow", "exponent": -1.5},
            {"type": "divide", "input_layers": "a,p"},
        ],
        [source(4), dense("a", 4, activation="tanh"), {"type": "tan"}],
        [source("2:4"), dense("a", 19), {"type": "log_softmax"}],
        [source(4), dense("a", 3), {"type": "rescale", "scale": 2.5, "offset": -1}],
        *(
            [
                source(30),
                dense("a", 30),
                {"type": "addition", "input_layers": "a,a", "activation": f},
            ]
            for f in ("relu6", "hard_sigmoid", "hard_swish")
        ),
        [source("4:3"), dense("a", 2), {"type": "lstm", "unit": 1}],
        [source("13:3"), dense("a", 2), {"type": "lstm", "unit": 1}],
        [source("13:3"), dense("a", 2), {"type": "gru", "unit": 70, "reset_after": False}],
        [
            source("75:3"),
            dense("a", 5),
            {"type": "attention", "input_layers": "a,a", "causal_mask": True},
        ],
        [
            source("9:3"),
            dense("a", 6),
            source("80:2", "memory"),
            source("9:80", "mask"),
            {
                "type": "multi_head_attention",
                "input_layers": "a,memory,memory,mask",
                "num_heads": 2,
            },
        ],
        [
            source("1:40:20"),
            dense("a", 33),
            {"type": "lstm", "unit": 48, "bidirectional": True, "return_sequences": True},
        ],
    ],
)
def test_numbers(engine, layers):
    check_against_reference(runner_for(engine, *layers, batch=37))


@pytest.mark.parametrize("layer", IMAGE_LAYERS, ids=lambda keys: "-".join(map(str, keys.values())))
@pytest.mark.parametrize(
    "first", [dense("a", 7), {"type": "conv2d", "filters": 9, "kernel_size": 1}]
)
def test_layers_on_images_in_both_layouts(engine, first, layer):
    check_against_reference(runner_for(engine, source("2:5:7"), first, layer))


@pytest.mark.parametrize("layer", BIDIRECTIONAL_LAYERS)
def test_bidirectional_layers(engine, layer):
    check_against_reference(runner_for(engine, source("5:3"), dense("a", 2), layer))


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_a_bidirectional_summary_holds_the_end_of_each_pass(engine, kind):
    layer = {"type": kind, "unit": 4, "bidirectional": True}
    summary, sequence = (
        runner_for(engine, source("6:3"), layer | {"return_sequences": flag}).step(Mode.INFER)[1][0]
        for flag in (False, True)
    )
    np.testing.assert_allclose(summary[:, 0, 0, :4], sequence[:, 0, -1, :4], atol=1e-6)
    np.testing.assert_allclose(summary[:, 0, 0, 4:], sequence[:, 0, 0, 4:], atol=1e-6)


def test_log_softmax_is_exact_for_large_values_and_large_gaps(engine):
    runner = runner_for(engine, source(4), dense("a", 4), {"type": "log_softmax"}, batch=2)
    for weight in runner.model.graph.weights:
        runner.array(weight.view)[...] = np.eye(4) if weight.name == "a:weight" else 0
    runner.inputs[0][:, 0, 0] = x = np.array([[1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3], [0, 1, -60, -900]])
    got = runner.step(Mode.INFER)[1][0][:, 0, 0]
    np.testing.assert_allclose(got, reference.log_softmax(x), rtol=1e-5)


@pytest.mark.parametrize("size", [2**31 - 1, f"1,{2**31 - 1}", 2**30])
@pytest.mark.parametrize(
    ("layer", "keys"),
    [
        ({"type": "conv2d", "filters": 1, "kernel_size": 2}, "kernel_size stride dilation padding"),
        (
            {"type": "conv2dtranspose", "filters": 1, "kernel_size": 2},
            "kernel_size stride dilation",
        ),
        ({"type": "pooling2d", "pooling": "max", "pool_size": 2}, "pool_size stride padding"),
    ],
)
def test_a_huge_window_is_refused(layer, keys, size):
    for key in keys.split():
        with pytest.raises(InputError, match=f"'{key}' spans"):
            build(model_text([source("1:1:1"), layer | {"padding": "same", key: size}]))


@pytest.mark.parametrize(("types", "tolerance"), [("fp32-fp32", 1e-5), ("fp16-fp16", 1e-2)])
def test_attention_in_tiles_trains_like_that_with_stored_weights(
    engine, monkeypatch, types, tolerance
):
    attend = {"type": "multi_head_attention", "input_layers": "a,a,a", "num_heads": 2}
    layers = source("70:3"), dense("a", 6), attend | {"dropout_rate": 0.4}
    tiled = runner_for(engine, *layers, model_tensor_type=types)
    monkeypatch.setattr("nntcli.layers.attention.LEAST_QUERIES", 71)
    stored = runner_for(engine, *layers, model_tensor_type=types)
    kernels = ({op.kernel for op in each.plans[Mode.TRAIN].step.ops} for each in (tiled, stored))
    assert ["attend" in each for each in kernels] == [True, False]
    assert tiled.step(poison=True)[0] == pytest.approx(stored.step()[0], rel=tolerance)
    for name, weight in stored.weights.items():
        np.testing.assert_allclose(tiled.weights[name], weight, atol=tolerance * abs(weight).max())


def test_attention_takes_memory_in_proportion_to_the_length():
    def arena(length):
        layers = [
            source(f"{length}:64"),
            {"type": "multi_head_attention", "input_layers": "in,in,in"},
        ]
        return build(model_text(layers, model={"loss": "mse"})).plan(Mode.TRAIN, 8).arena_bytes

    assert arena(8000) <= 8 * arena(1000)


def test_every_layer_type_has_a_reference_or_a_test_of_its_own():
    tests = Path(__file__).read_text()
    others = {kind.type for kind in LAYER_TYPES.values()} - set(reference.FORWARD)
    assert [name for name in others if f'"{name}"' not in tests] == []


def test_constant_derivative(engine):
    runner = runner_for(
        engine, source(2), dense("a", 4), {"type": "constant_derivative"}, loss="none"
    )
    before, (loss, _) = runner.weights["a:bias"], runner.step()
    assert (loss, *(before - runner.weights["a:bias"])) == pytest.approx([1, 3, 3, 3, 3])


def test_gather(engine):
    layers = (
        source("3:5"),
        dense("a", 5),
        source("3:7", "index"),
        {"type": "gather", "axis": 3, "input_layers": "a,index"},
    )
    runner = runner_for(engine, *layers)
    w, b = runner.weights.values()
    expected = np.take_along_axis(runner.inputs[0] @ w + b, runner.inputs[1].astype(int), 3)
    np.testing.assert_allclose(runner.step(Mode.INFER)[1][0], expected, atol=1e-5)


def test_mol_attention(engine):
    layers = [source(4, "q"), source("6:3", "v"), source(2, "s"), source(1, "n")]
    runner = runner_for(
        engine, *layers, {"type": "mol_attention", "unit": 5, "mol_k": 2, "input_layers": "q,v,s,n"}
    )
    (query, values, state, length), (w, b, projection) = runner.inputs, runner.weights.values()
    length[...] = np.reshape([6, 2, 4], (3, 1, 1, 1))
    step, width, share = np.split(np.tanh(query @ w + b) @ projection, 3, 3)
    t, centre = np.arange(1, 7)[:, None], state + np.exp(step)
    upper, lower = (reference.sigmoid((t + half - centre) / np.exp(width)) for half in (0.5, -0.5))
    scores = ((upper - lower) * reference.softmax(share)).sum(3, keepdims=True) * (t <= length)
    np.testing.assert_allclose(
        runner.step(Mode.INFER)[1][0], (scores * values).sum(2, keepdims=True), atol=1e-5
    )


def trained_output(runner):
    """Of a last layer "shift", which is frozen at zero; its bias's gradient shows each value."""
    before = runner.weights["shift:weight"]
    runner.labels[0][...] = 0
    runner.step()
    return (before - runner.weights["shift:weight"]) * before.size / 2 - before


def observed(engine, shape, *layers):
    """A model of one sample whose training-mode output `trained_output` can work out."""
    shift = {"name": "shift", "type": "weight", "dim": shape}
    return runner_for(
        engine, *layers, shift, {"type": "addition", "input_layers": "last,shift"}, batch=1
    )


def test_flip_mirrors_each_allowed_axis_half_the_time(engine):
    runner = observed(engine, "2:3:4", source("2:3:4"), {"name": "last", "type": "preprocess_flip"})
    (x,), seen = runner.inputs, []
    options = [x, x[..., ::-1], x[:, :, ::-1], x[:, :, ::-1, ::-1]]
    for _ in range(200):
        y = trained_output(runner)
        seen += [n for n, option in enumerate(options) if np.allclose(y, option, atol=1e-4)]
    assert len(seen) == 200
    assert np.bincount(seen).min() > 30


def test_translate_shifts_with_a_mirrored_border(engine):
    layer = {"name": "last", "type": "preprocess_translate", "random_translate": 0.25}
    runner = observed(engine, "2:4:8", source("2:4:8"), layer)
    padded, seen = np.pad(runner.inputs[0], ((0, 0), (0, 0), (1, 1), (2, 2)), "symmetric"), []
    for _ in range(300):
        y = trained_output(runner)
        seen += [
            (i, j)
            for i, j in np.ndindex(3, 5)
            if np.allclose(y, padded[:, :, i : i + 4, j : j + 8], atol=1e-4)
        ]
    assert (len(seen), len(set(seen))) == (300, 15)
    np.testing.assert_allclose(
        runner.step(Mode.INFER)[1][0], runner.inputs[0] + runner.weights["shift:weight"], atol=1e-5
    )


def test_zoneout_keeps_old_values_in_training_and_mixes_otherwise(engine):
    cell = {"name": "last", "type": "zoneout_lstmcell", "unit": 400, "input_layers": "x,h,c"}
    runner = observed(
        engine,
        400,
        source(2, "x"),
        source(400, "h"),
        source(400, "c"),
        cell | {"hidden_state_zoneout_rate": 0.3, "trainable": False},
    )
    weights = {name.partition(":")[2]: values for name, values in runner.weights.items()}
    new = reference.cell(runner.model.graph.nodes["last"].layer, weights, *runner.inputs)[0]
    old = runner.inputs[1]
    np.testing.assert_allclose(
        runner.step(Mode.INFER)[1][0], 0.3 * old + 0.7 * new + weights["weight"], atol=1e-4
    )
    y = trained_output(runner)
    is_old = np.isclose(y, old, atol=1e-3)
    assert 0.23 < is_old.mean() < 0.37
    np.testing.assert_allclose(y, np.where(is_old, old, new).ravel(), atol=1e-3)


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "lstm", "unit": 6, "bidirectional": True, "return_sequences": True},
        {"type": "gru", "unit": 6, "reset_after": False},
        {"type": "rnn", "unit": 6},
        {"type": "multi_head_attention", "input_layers": "a,a,a", "num_heads": 2},
    ],
)
def test_dropout_inside_a_layer_has_the_right_gradient(engine, layer):
    """The mask is fixed by the iteration, so the model's own loss can be differenced."""
    runner = runner_for(
        engine, source("5:3"), dense("a", 4), layer | {"dropout_rate": 0.3}, batch=20
    )
    before, direction = runner.weights, np.random.default_rng(0).normal(size=(3, 4))

    def loss_at(step):
        for weight in runner.model.graph.weights:
            runner.array(weight.view)[...] = before[weight.name] + (
                step * direction if weight.name == "a:weight" else 0
            )
        runner.array(CLOCK)[ITERATION] = 0
        return runner.step()[0]

    slope, loss = (loss_at(3e-3) - loss_at(-3e-3)) / 6e-3, loss_at(0)
    assert np.sum((before["a:weight"] - runner.weights["a:weight"]) * direction) == pytest.approx(
        slope, rel=0.01
    )
    assert loss != pytest.approx(
        reference.run_graph(runner.model.graph, before, runner.inputs, runner.labels)[0]
    )


def test_centroid_knn_learns_each_class_mean(engine, random):
    runner = runner_for(
        engine,
        source("2:3"),
        {"name": "knn", "type": "centroid_knn", "num_class": 4, "trainable": False},
        batch=9,
        loss="none",
    )
    for weight in runner.model.graph.weights:
        runner.array(weight.view)[...] = 0
    x, y = exact(random.normal(size=(2, 9, 1, 2, 3))), random.integers(3, size=(2, 9))
    for runner.inputs[0], classes in zip(x, y, strict=True):
        runner.labels[0] = np.eye(4)[classes][:, None, None]
        assert runner.step()[0] == 0
    means = np.array([x[y == c].mean(0).ravel() for c in range(3)])
    scores = runner.step(Mode.INFER)[1][0].reshape(9, 4)
    np.testing.assert_allclose(
        -scores[:, :3], np.linalg.norm(x[1].reshape(9, 1, 6) - means, axis=2), rtol=1e-5
    )
    assert (scores[:, 3] < -1e38).all()


@pytest.mark.parametrize(
    ("shape", "layer", "expected"),
    [
        (
            "3:9:8",
            {"type": "conv2dtranspose", "filters": 2, "kernel_size": "3,2", "stride": 2},
            "2:19:16",
        ),
        ("3:1:9", {"type": "conv1d", "filters": 2, "kernel_size": 3, "padding": "causal"}, "2:1:9"),
        ("3:4:5", {"type": "flatten", "end_dimension": 2}, "1:12:5"),
        ("3:4:5", {"type": "permute", "direction": "3,1,2"}, "5:3:4"),
        ("1:4:5", {"type": "lstm", "unit": 3, "bidirectional": True}, "1:1:6"),
        ("1:1:5", {"type": "embedding", "in_dim": 9, "out_dim": 3}, "1:5:3"),
        ("3:4:5", {"type": "upsample2d", "upsample": "nearest", "kernel_size": "2,3"}, "3:8:15"),
    ],
)
def test_output_shapes(shape, layer, expected):
    (node,) = build(model_text([layer | {"input_shape": shape}])).graph.nodes.values()
    assert str(*node.output_shapes) == expected


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "tensor"}, "`type = tensor` cannot run here. For a constant or trained tensor"),
        ({"backbone": "net.tflite"}, "`backbone = net.tflite` cannot run here. Write its layers"),
        (dense("a", 2, weight_dtype="QINT8"), "`weight_dtype = QINT8` cannot run here"),
        ({"type": "lstm", "unit": 2}, "the input is 3:4:5, but must be 1:H:W"),
        ({"type": "conv2d", "filters": 4, "kernel_size": 1, "groups": 2}, "'groups' must divide"),
        ({"type": "positional_encoding", "max_timestep": 3}, "the sequence has 4 positions"),
        (
            {"type": "upsample2d", "upsample": "bilinear", "kernel_size": 2**31 - 1},
            "limit is 1,024",
        ),
        (SPREAD | {"type": "conv2d", "dilation": 30000, "padding": "same"}, "the windows cover"),
        (SPREAD | {"stride": "1,60000"}, "'stride' covers 60,000 pixels"),
        (SPREAD | {"output_padding": 1}, "'output_padding' must be below"),
        (NEAREST, "needs either 'size' or 'scale'"),
        (NEAREST | {"scale": 0.1}, "H and W must be from 1"),
        (NEAREST | {"scale": 1e38}, "H and W must be from 1"),
        ({"type": "pad", "height": 4, "mode": "reflect"}, "at most 3 to the height"),
        ({"type": "clip", "min": 1, "max": 0}, "'min' is above 'max'"),
        ({"type": "slice", "axis": 1, "start_index": -4}, "'start_index' is outside 3:4:5"),
        (dense("a", 2, distribute=True), "'distribute' needs one input of one channel"),
    ],
)
def test_what_cannot_run_is_refused(layer, message):
    with pytest.raises(InputError, match=message):
        build(model_text([source("3:4:5"), layer]))
