"""Imported operators are checked against ONNX Runtime, at every input size that is accepted."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.config.load import load_spec
from nntcli.exchange.onnx.importing.reader import PLACEHOLDER_BATCH_SIZE
from tests.exchange.onnx.graphs import (
    assert_close,
    imported,
    layer_types,
    predict_at_another_size,
    run_onnx,
    step,
    write_graph,
)
from tests.harness import model_text, nntcli, source

pytestmark = pytest.mark.usefixtures("folder")

END = 2**63 - 1
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}


def size_of_input(axis):
    return [("Shape", ["x"], {}), step("Gather", [axis])]


def resize(scale=None, sizes=None, coordinates="half_pixel", **attributes):
    target = [np.array([1, 1, *scale])] if scale else ["", sizes]
    return step("Resize", "", *target, coordinate_transformation_mode=coordinates, **attributes)


def check_image_graph(random, steps, opset):
    """At the size of the import; returns whether other sizes are accepted, and then right."""
    write_graph("net.onnx", ["n", 2, "h", "w"], steps, opset)
    x = random.normal(size=(3, 2, 6, 8))
    assert_close(imported("net.onnx", x, shape=(2, 6, 8)), expected := run_onnx("net.onnx", x))
    assert_close(run_onnx("again.onnx", x), expected)
    x = random.normal(size=(2, 2, 9, 5))
    if got := predict_at_another_size(x):
        assert_close(got, run_onnx("net.onnx", x))
    return got is not None


@pytest.mark.parametrize(
    "steps",
    [
        [step("LeakyRelu", alpha=0.2), step("Clip", np.array(-0.1), np.array(0.8))],
        [step("Clip", "", np.array(0.5)), step("HardSigmoid"), step("Mish")],
        [step("Tanh"), step("Sum", "x", np.ones((2, 1, 1))), step("Sum", "x", "v0")],
        [step("Softmax", axis=1), step("LogSoftmax", axis=-2)],
        [step("MaxPool", ceil_mode=1, **WINDOW)],
        [step("MaxPool", ceil_mode=1, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4)],
        [step("AveragePool", ceil_mode=1, pads=[1, 0, 1, 0], **WINDOW)],
        [step("AveragePool", count_include_pad=1, pads=[1, 2, 0, 1], **WINDOW)],
        [step("MaxPool", auto_pad="SAME_UPPER", **WINDOW)],
        [step("MaxPool", auto_pad="SAME_LOWER", kernel_shape=[2, 2])],
        [
            step(
                "ConvTranspose",
                np.arange(54).reshape(2, 3, 3, 3) / 54,
                pads=[1] * 4,
                output_padding=[1, 0],
                **WINDOW,
            )
        ],
        [step("Pad", [0, 1, 2, -1, 0, 0, -2, 3], np.array(0.5))],
        [step("Pad", [1, 2, 3, 0], "", [-1, 2], mode="reflect")],
        [step("Slice", [1, -4], [END, -1], [2, 3], [2, 1])],
        [step("Slice", [-1], [-END], [3], [-2]), step("Gather", np.int64(-2), axis=2)],
        [resize((2, 3), mode="nearest", coordinates="asymmetric", nearest_mode="floor")],
        [resize((2, 2), mode="linear"), resize((2, 2), mode="linear", coordinates="align_corners")],
        [resize((0.5, 1.5), mode="nearest"), resize((2.5, 0.75), mode="linear")],
        [resize(sizes=[5, 11], axes=[2, 3], mode="linear")],
        [step("Reshape", [0, 2, -1]), step("Softmax")],
        [
            step("Conv", np.ones((2, 2, 1, 1))),
            step("ReduceMean", [2, 3], keepdims=0),
            step("Reshape", [-1, 2, 1, 1]),
            step("Mul", "x"),
        ],
    ],
    ids=lambda steps: "-".join(kind for kind, _, _ in steps),
)
def test_operators_that_are_right_at_any_size(random, steps):
    assert check_image_graph(random, steps, opset=19)


@pytest.mark.parametrize(
    "steps",
    [
        [step("MaxPool", auto_pad="SAME_LOWER", **WINDOW)],
        [step("AveragePool", count_include_pad=1, auto_pad="SAME_UPPER", **WINDOW)],
        [step("AveragePool", count_include_pad=1, ceil_mode=1, pads=[2] * 4, **WINDOW)],
        [step("Slice", [1], [7], [2])],
        [*size_of_input(3), step("Cast", to=TensorProto.FLOAT), ("Div", ["x", None], {})],
        [*size_of_input(2), step("Div", [2]), ("Slice", ["x", [0], None, [2]], {})],
        [step("MaxPool", **WINDOW), ("Shape", ["x"], {}), ("Resize", ["v0", "", "", None], {})],
        [*size_of_input(3), ("Concat", [[0, -1], None], {"axis": 0}), ("Reshape", ["x", None], {})],
    ],
    ids=lambda steps: "-".join(kind for kind, _, _ in steps),
)
def test_what_is_worked_out_for_one_size_refuses_others(random, steps):
    assert not check_image_graph(random, steps, opset=19)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
def test_nearest_breaks_ties_as_onnx_runtime_does(random, coordinates, rounding):
    for old, new in ((7, 14), (2, 9)), ((14, 26), (46, 22)):
        steps = [resize(None, list(new), coordinates, nearest_mode=rounding, axes=[2, 3])]
        write_graph("net.onnx", ["n", 1, *old], steps, opset=19)
        x = random.normal(size=(1, 1, *old))
        assert_close(imported("net.onnx", x), run_onnx("net.onnx", x))


@pytest.mark.slow
def test_infer_refuses_another_size_for_such_a_model(random):
    write_graph("net.onnx", ["n", 1, 4, 4], [step("MaxPool", auto_pad="SAME_LOWER", **WINDOW)])
    nntcli("import", "net.onnx")
    np.save("x.npy", random.normal(size=(1, 1, 5, 5)))
    assert "right only for 1:4:4" in nntcli("infer", "--input", "x.npy", status=2).stderr


@pytest.mark.parametrize(
    ("opset", "steps"),
    [
        (11, [("Squeeze", [np.arange(2).reshape(1, 2, 1, 1)], {"axes": [0]}), step("Mul", "x")]),
        (11, [("Unsqueeze", [np.arange(2)], {"axes": [1, 2]}), step("Add", "x")]),
        (11, [step("Softmax", axis=2), step("LogSoftmax")]),
        (9, [step("Slice", starts=[1], ends=[-1], axes=[3]), step("Clip", min=-0.5)]),
        (9, [step("Pad", pads=[0, 0, 1, 0, 0, 0, 0, 2], value=2.0)]),
        (9, [step("Upsample", np.array([1, 1, 2, 1.5]), mode="linear")]),
        (10, [step("Resize", np.array([1, 1, 1.5, 2]))]),
    ],
)
def test_operators_mean_what_they_did_at_the_files_opset(random, opset, steps):
    write_graph("net.onnx", [-1, 2, -1, 4], steps, opset)
    x = random.normal(size=(3, 2, 3, 4))
    assert_close(imported("net.onnx", x, shape=(2, 3, 4)), run_onnx("net.onnx", x))


def test_opset_6_aligns_an_operand_by_its_axis(random):
    x, scale = random.normal(size=(2, 3, 3, 3)), np.array([1, 2, 3])
    write_graph("net.onnx", ["n", 3, 3, 3], [step("Mul", scale, broadcast=1, axis=1)], opset=6)
    assert_close(imported("net.onnx", x), [x * scale[:, None, None]])


STATISTICS = [np.ones(2)] * 4


@pytest.mark.parametrize(
    ("opset", "steps", "message"),
    [
        (6, [step("Dropout")], "Dropout in training mode"),
        (6, [step("BatchNormalization", *STATISTICS)], "in training mode"),
        (13, [step("Dropout", np.array(0.5), np.True_)], "Dropout in training mode"),
        (13, [step("Cast", to=TensorProto.INT64), step("Div", [2])], "Div on integers"),
        (
            13,
            [*size_of_input(0), step("Cast", to=TensorProto.FLOAT), ("Div", ["x", None], {})],
            "Div that computes with the batch size",
        ),
        (13, [*size_of_input(0), ("Slice", ["x", [0], None, [1]], {})], "with the batch size"),
        (13, [step("Reshape", [PLACEHOLDER_BATCH_SIZE, -1])], "Reshape that moves the batch axis"),
        (13, [step("Slice", [0], [PLACEHOLDER_BATCH_SIZE], [0])], "Slice along the batch"),
        (13, [step("Transpose", perm=[1, 0, 2])], "has its batch on axis 1"),
        (13, [step("Transpose", perm=[2, 1])], "whose perm leaves out an axis"),
        (13, [step("Pad", [0, 0, 1] * 2, np.array(-np.inf))], "Pad with the value -inf"),
        (13, [step("Add", np.full(4, np.nan))], "holds NaN or infinity"),
        (13, [step("Conv", np.ones((1, 2, 1)), np.ones(3))], r"has the shape \(3,\)"),
        (13, [step("MaxPool", kernel_shape=[2], strides=[2**31 - 1])], "'stride' spans"),
    ],
)
def test_what_would_be_wrong_is_refused(opset, steps, message):
    write_graph("net.onnx", ["n", 2, 4], steps, opset)
    with pytest.raises(InputError, match=message):
        import_onnx(Path("net.onnx"), Path("back.yaml"), {}, None, print)


def test_batch_norm_that_gives_statistics_is_in_training_mode():
    write_graph("net.onnx", ["n", 2, 4], [step("BatchNormalization", *STATISTICS)], opset=9)
    model = onnx.load("net.onnx")
    model.graph.node[0].output.extend(["mean", "variance", "saved_mean", "saved_variance"])
    onnx.save(model, "net.onnx")
    with pytest.raises(InputError, match="in training mode"):
        imported("net.onnx")


def test_an_input_shape_must_agree_with_the_fixed_sizes():
    write_graph("net.onnx", ["n", 3, "h", "w"], [step("Relu")])
    with pytest.raises(InputError, match=r"has samples of the size 3:\?:\?"):
        imported("net.onnx", shape=(1, 8, 8))


def write_recurrent_graph(random, kind, directions, batch, result):
    """Two layers, as PyTorch writes them with batch_first."""
    nodes, constants, unit = [], [], 4

    def constant(array):
        constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(constants)}"))
        return constants[-1].name

    def add(kind, *inputs, count=1, **attributes):
        outputs = [f"v{len(nodes)}_{n}" for n in range(count)]
        nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs if count > 1 else outputs[0]

    def weight(*shape):
        return constant(random.normal(0, 0.5, (directions, *shape)).astype(np.float32))

    samples = add("Gather", add("Shape", "x"), constant([0]))
    state_shape = add("Concat", constant([directions]), samples, constant([unit]), axis=0)
    zeros = add("Expand", constant(np.float32(0)), state_shape)
    rows = unit * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    keys = {"hidden_size": unit, "direction": "bidirectional" if directions > 1 else "forward"}
    keys |= {"linear_before_reset": 1} if kind == "GRU" else {}
    y, states = add("Transpose", "x", perm=[1, 0, 2]), []
    for width in (3, directions * unit):
        weights = weight(rows, width), weight(rows, unit), weight(2 * rows)
        y, state = add(kind, y, *weights, "", zeros, count=2, **keys)
        y = add("Reshape", add("Transpose", y, perm=[0, 2, 1, 3]), constant([0, 0, -1]))
        states.append(state)
    y, h_n = add("Transpose", y, perm=[1, 0, 2]), add("Concat", *states, axis=0)
    ends = [add("Gather", h_n, constant(number)) for number in range(-directions, 0)]
    results = {
        "sequence": y,
        "last": add("Gather", y, constant(-1), axis=1),
        "h_n": add("Concat", *ends, axis=1),
    }
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, "steps", 3])],
        [helper.make_empty_tensor_value_info(results[result])],
        constants,
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), "net.onnx")


@pytest.mark.parametrize("result", ["sequence", "last", "h_n"])
@pytest.mark.parametrize(
    ("kind", "directions", "batch"),
    [("LSTM", 1, 1), ("LSTM", 2, "n"), ("GRU", 1, "n"), ("GRU", 2, 1), ("RNN", 2, 5)],
)
def test_recurrent_models_at_any_length(random, kind, directions, batch, result):
    write_recurrent_graph(random, kind, directions, batch, result)
    x, longer = (random.normal(size=(2 if batch == "n" else batch, n, 3)) for n in (5, 8))
    assert_close(imported("net.onnx", x, shape=(1, 5, 3)), expected := run_onnx("net.onnx", x))
    assert_close(run_onnx("again.onnx", x[:, None]), expected)
    assert_close(predict_at_another_size(longer), run_onnx("net.onnx", longer))
    if result == "sequence" or directions == 1:
        assert layer_types() == ["input", kind.lower(), kind.lower()]


def test_a_time_first_model_takes_its_samples_first(random):
    weights = [random.normal(size=(1, 6, width)) for width in (3, 2)]
    steps = [step("Tanh"), step("GRU", *weights, hidden_size=2), step("Squeeze", [1])]
    write_graph("net.onnx", [5, "n", 3], steps)
    import_onnx(Path("net.onnx"), Path("told.yaml"), {}, None, (notices := []).append)
    assert "'x' has its batch on axis 1" in notices[0]
    x = random.normal(size=(5, 4, 3))
    (expected,) = run_onnx("net.onnx", x)
    assert_close(imported("net.onnx", x.swapaxes(0, 1)), [expected.swapaxes(0, 1)])


def test_an_export_of_an_earlier_version_keeps_its_meaning(random):
    layer = {"type": "lstm", "unit": 2, "bidirectional": True, "reverse_summary": "last_step"}
    Path("model.yaml").write_text(model_text([source("4:3"), layer | {"weight_prefix": "w"}]))
    with Network("model.yaml", threads=1) as network:
        network.export("net.onnx")
    model = onnx.load("net.onnx")
    (entry,) = (each for each in model.metadata_props if each.key == "nntcli_model")
    assert "reverse_summary" in entry.value
    entry.value = entry.value.replace(", reverse_summary: last_step", "")
    entry.value = entry.value.replace("weight_prefix", "shared_from")
    onnx.save(model, "net.onnx")
    x = random.normal(size=(2, 1, 4, 3))
    assert_close(imported("net.onnx", x), run_onnx("net.onnx", x))
    assert layer_types() == ["input", "lstm"]


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        (TensorProto.INT64, [step("Sub", [1700000000]), step("Cast", to=TensorProto.FLOAT)]),
        (TensorProto.INT64, [step("Mul", [-(2**24)])]),
        (TensorProto.INT64, [step("Cast", to=TensorProto.DOUBLE), step("Sub", np.float64(1.7e9))]),
        (TensorProto.DOUBLE, [step("Mul", np.float64(1e-3)), step("Add", np.float64(-1.7e6))]),
    ],
)
def test_constants_that_need_more_digits_than_float32_are_refused(kind, steps):
    write_graph("net.onnx", ["n", 2], steps, kind=kind)
    with pytest.raises(InputError, match="beside which float32 loses digits"):
        imported("net.onnx")


@pytest.mark.parametrize(
    ("kind", "steps", "expected"),
    [
        (TensorProto.INT64, [step("Slice", [1], [END], [1]), step("Sub", [10**6])], [4 - 10**6]),
        (
            TensorProto.DOUBLE,
            [step("Mul", np.float64(1e9)), step("Add", np.float64(1))],
            [3e9, 4e9],
        ),
    ],
)
def test_other_wide_arithmetic_is_imported_with_a_notice(kind, steps, expected):
    write_graph("net.onnx", ["n", 2], steps, kind=kind)
    import_onnx(Path("net.onnx"), Path("back.yaml"), {}, None, (notices := []).append)
    assert "about 7 digits" in notices[0]
    with Network("back.yaml", "back.safetensors", threads=1) as network:
        np.testing.assert_allclose(network.predict(np.array([[3, 4]])).ravel(), expected, 1e-6)


def test_a_padded_signal_keeps_its_channels_first(random):
    steps = [step("Pad", [0, 1, 2, 0, 0, -1]), step("Conv", random.normal(size=(4, 3, 3)))]
    write_graph("net.onnx", ["n", 2, 6], steps)
    x = random.normal(size=(3, 2, 6))
    assert_close(imported("net.onnx", x), run_onnx("net.onnx", x))
    assert load_spec(Path("back.yaml")).layers[0].entries["input_shape"].text == "2:1:6"
    assert layer_types() == ["input", "slice", "pad", "conv2d"]


@pytest.mark.parametrize("scale", [0.7, [0.7, 1.3], 1.25])
@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
def test_an_exported_resize_has_the_size_that_onnx_infers(random, scale, coordinates):
    layer = {"type": "resize", "method": "bilinear", "scale": scale, "coordinates": coordinates}
    Path("model.yaml").write_text(model_text([source("2:10:9"), layer]))
    x = random.normal(size=(2, 2, 10, 9))
    with Network("model.yaml", threads=1) as network:
        network.export("net.onnx")
        assert_close([network.predict(x)], run_onnx("net.onnx", x))
    onnx.checker.check_model("net.onnx", full_check=True)
