"""Each layer's inference as ONNX operators. All values are N:C:H:W, and N may be any size."""

from collections.abc import Callable, Mapping
from functools import reduce
from math import isclose, pi, tau
from operator import add
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from nntcli.config.values import Shape
from nntcli.exchange.onnx.exporting.builder import Value, joined
from nntcli.exchange.onnx.functions import OPERATORS
from nntcli.layers.centroid import LOWEST
from nntcli.layers.numbers import SATURATION
from nntcli.layers.preprocessing import TINY
from nntcli.layers.weight import DTYPES
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.window import Slide


class Call(NamedTuple):
    """One layer to export, with its inputs and weights as ONNX values."""

    keys: Any  # the layer, with all of its defaults filled in
    inputs: list[Value]
    shapes: list[Shape]
    output_shapes: list[Shape]
    weights: Mapping[str, Value]
    first_input: Value  # the model's first input, from which the batch size can be read

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def affine(self, x: Value, weight: str, bias: str, transposed: bool = False) -> Value:
        matrix = self.weights[weight]
        product = x @ (matrix.transpose(1, 0) if transposed else matrix)
        return product + self.weights[bias] if bias in self.weights else product


Exporter = Callable[[Call], Value | list[Value]]

EXPORTERS: dict[str, Exporter] = {}


def exports(kinds: str) -> Callable[[Exporter], Exporter]:
    """Registers a function as the exporter of the layer types in `kinds`."""

    def register(function: Exporter) -> Exporter:
        EXPORTERS.update(dict.fromkeys(kinds.split(), function))
        return function

    return register


def _operator(kind: str) -> Exporter:
    return lambda call: call.x.then(kind, *call.inputs[1:])


ONE_OPERATOR_LAYERS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "matmul": "MatMul",
    "negative": "Neg",
    "sqrt": "Sqrt",
    "sin": "Sin",
    "cos": "Cos",
    "tan": "Tan",
}

EXPORTERS.update({layer: _operator(kind) for layer, kind in ONE_OPERATOR_LAYERS.items()})
exports("identity dropout preprocess_flip preprocess_spectrogram preprocess_translate")(
    lambda call: call.inputs
)
exports("mse kld constant_derivative")(lambda call: call.x)
exports("cross_softmax cross_sigmoid kld_softmax")(lambda c: activate(c.x, c.keys.function))
exports("activation")(lambda call: activate(call.x, call.keys.activation))
exports("log_softmax")(lambda call: call.x.then("LogSoftmax", axis=-1))
exports("leaky_relu")(lambda call: call.x.then("LeakyRelu", alpha=call.keys.slope))
exports("clip")(lambda call: call.x.then("Clip", call.keys.min, call.keys.max))
exports("multiout")(lambda call: [call.x] * len(call.output_shapes))
exports("addition")(lambda call: reduce(add, call.inputs))
exports("pow")(lambda call: call.x.then("Pow", call.keys.exponent))
exports("rescale")(lambda call: call.x.then("Mul", call.keys.scale).then("Add", call.keys.offset))
exports("flatten reshape")(lambda call: call.x.reshape(-1, *call.output_shapes[0]))
exports("permute")(lambda call: call.x.transpose(0, *call.keys.direction))
exports("concat")(lambda call: joined(call.inputs, call.keys.axis))
exports("split")(lambda call: call.x.parts(call.keys.axis, call.keys.split_number))
exports("reduce_sum")(lambda call: call.x.then("ReduceSum", [call.keys.axis]))
exports("reduce_mean")(lambda call: call.x.then("ReduceMean", [call.keys.axis]))
exports("feature_scale")(lambda call: call.x * call.weights["scale"])
exports("ensemble_mean")(lambda call: call.x.then("ReduceMean", [1]))

SAMPLE_AXES = [1, 2, 3]
BEFORE_THE_FIRST = -(2**63)  # as the end of a slice, where -1 would mean the last position


def activate(x: Value, function: str) -> Value:
    match function:
        case "none":
            return x
        case "softmax":
            return x.then("Softmax", axis=-1)
        case "relu6":
            return x.then("Clip", 0, 6)
        case "swish":
            return x * x.then("Sigmoid")
        case "sigmoid_gelu":
            return x * (x * 1.702).then("Sigmoid")
    kind, attributes = OPERATORS[function]
    return x.then(kind, **attributes)


@exports("fully_connected")
def _fully_connected(call: Call) -> Value:
    return call.affine(call.x, "weight", "bias", transposed=bool(call.keys.tied_to))


@exports("ensemble_dense")
def _ensemble_dense(call: Call) -> Value:
    """The samples become the rows of each member's product, which runtimes do far faster."""
    (channels, height, width), members, unit = call.shapes[0], call.keys.members, call.keys.unit
    if channels == 1:
        y = call.affine(call.x, "weight", "bias")
        return y.reshape(-1, height, members, unit).transpose(0, 2, 1, 3)
    rows = call.x.transpose(1, 0, 2, 3).reshape(channels, -1, width)
    y = (rows @ call.weights["weight"]).reshape(members, -1, height, unit).transpose(1, 0, 2, 3)
    return y + call.weights["bias"].reshape(members, 1, unit) if "bias" in call.weights else y


@exports("smooth_clip")
def _smooth_clip(call: Call) -> Value:
    limit: float = call.keys.limit
    ratio = (call.x / limit).then("Clip", -SATURATION, SATURATION)
    return ratio * limit / (ratio * ratio + 1.0).then("Sqrt")


@exports("number_embedding")
def _number_embedding(call: Call) -> Value:
    keys, wave = call.keys, np.arange(call.keys.waves)
    frequencies = np.exp(wave * keys.log_spacing) * keys.min_frequency
    columns = call.x.slice(3, 0, keys.numbers).reshape(-1, keys.numbers, 1).transpose(1, 0, 2)
    waves = (columns * (frequencies * tau) + wave * pi / 2).then("Sin") * frequencies**-0.5
    embedded = (waves @ call.weights["weight"]).transpose(1, 0, 2)
    appended = call.shapes[0]._replace(width=keys.numbers * keys.out_dim)
    return joined([call.x, embedded.reshape(-1, *appended)], 3)


@exports("input")
def _input(call: Call) -> Value:
    x = call.x
    if call.keys.normalization:
        x = x - x.then("ReduceMin", SAMPLE_AXES)
        x = x / x.then("ReduceMax", SAMPLE_AXES).then("Max", TINY)
    if call.keys.standardization:
        x = x - x.then("ReduceMean", SAMPLE_AXES)
        x = x / x.then("ReduceL2", SAMPLE_AXES).then("Max", TINY) * call.shapes[0].size
    return x


@exports("preprocess_l2norm")
def _l2norm(call: Call) -> Value:
    return call.x / (call.x.then("ReduceL2", SAMPLE_AXES) + float(call.keys.epsilon + TINY))


@exports("cast")
def _cast(call: Call) -> Value:
    """The exported graph is float32 throughout, so a cast only rounds the values."""
    dtype = DTYPES[call.keys.tensor_dtype]
    if dtype is FLOAT32:
        return call.x
    onnx_type = TensorProto.DataType.Value(dtype.name.upper())
    return call.x.then("Cast", to=onnx_type).then("Cast", to=TensorProto.FLOAT)


@exports("slice")
def _slice(call: Call) -> Value:
    axis = call.keys.axis
    kept = call.keys.kept(call.shapes[0][axis - 1])
    if kept.step == 1:
        return call.x.slice(axis, kept.start, kept.stop)
    end = kept.stop if kept.stop >= 0 else BEFORE_THE_FIRST
    return call.x.then("Slice", [kept.start], [end], [axis], [kept.step])


@exports("pad")
def _pad(call: Call) -> Value:
    before, after = zip(*call.keys.amounts, strict=True)
    return call.x.then("Pad", [0, *before, 0, *after], call.keys.value, mode=call.keys.mode)


@exports("channel_shuffle")
def _channel_shuffle(call: Call) -> Value:
    (channels, height, width), groups = call.shapes[0], call.keys.split_number
    shuffled = call.x.reshape(-1, groups, channels // groups, height * width).transpose(0, 2, 1, 3)
    return shuffled.reshape(-1, *call.shapes[0])


@exports("gather")
def _gather(call: Call) -> Value:
    index = call.inputs[1].then("Cast", to=TensorProto.INT64)
    return call.x.then("GatherElements", index, axis=call.keys.axis)


@exports("embedding")
def _embedding(call: Call) -> Value:
    index = call.x.reshape(-1, 1, call.shapes[0].width).then("Cast", to=TensorProto.INT64)
    return call.weights["Embedding"].then("Gather", index)


@exports("weight")
def _weight(call: Call) -> Value:
    (weight,), batch = call.weights.values(), call.first_input.then("Shape", end=1)
    return weight.then("Expand", batch.then("Concat", list(call.keys.dim), axis=0))


@exports("conv2d conv1d")
def _convolution(call: Call) -> Value:
    down, across = call.keys.slides(call.keys.image_shape(call.shapes[0]))
    axes = call.keys.image_axes(call.shapes[0])
    images = call.x if axes == (1, 2, 3) else call.x.transpose(0, *axes)
    return images.then(
        "Conv",
        call.weights["filter"],
        call.weights.get("bias"),
        group=call.keys.groups,
        dilations=[down.dilation, across.dilation],
        **_window(down, across),
    )


@exports("conv2dtranspose")
def _transposed_convolution(call: Call) -> Value:
    filters, bias = call.weights["filter"].transpose(1, 0, 2, 3), call.weights.get("bias")
    slides = call.keys.slides(call.shapes[0])
    window = _window(*slides)
    uncovered = [max(slide.pixels - slide.end, 0) for slide in slides]
    if any(uncovered):
        window["output_padding"] = uncovered
    return call.x.then("ConvTranspose", filters, bias, dilations=call.keys.dilation, **window)


@exports("pooling2d")
def _pooling(call: Call) -> Value:
    kind = f"{call.keys.pooling.title().replace('_', '')}Pool"
    if kind.startswith("Global"):
        return call.x.then(kind)
    return call.x.then(kind, **_window(*call.keys.slides(call.shapes[0])))


def _window(down: Slide, across: Slide) -> dict[str, list[int]]:
    (top, bottom), (left, right) = down.overhang, across.overhang
    return {
        "kernel_shape": [down.taps, across.taps],
        "strides": [down.stride, across.stride],
        "pads": [top, left, bottom, right],
    }


@exports("upsample2d")
def _upsampling(call: Call) -> Value:
    mode = "nearest" if call.keys.upsample == "nearest" else "linear"
    return call.x.then("Resize", None, np.array([1, 1, *call.keys.kernel_size]), mode=mode)


@exports("resize")
def _resize(call: Call) -> Value:
    """Gives an axis its size rather than its scale, since runtimes round scaled sizes differently.

    If the scaled size is not whole, the scale is needed, because it sets the sampled positions.
    """
    keys, x = call.keys, call.x
    sizes, scales = {}, {}
    for axis in (2, 3):
        old, new = call.shapes[0][axis - 1], call.output_shapes[0][axis - 1]
        scale = keys.scale[axis - 2] if keys.scale else new / old
        if keys.coordinates == "align_corners" or isclose(old * scale, new, rel_tol=1e-6):
            sizes[axis] = new
        else:
            scales[axis] = scale
    attributes = {
        "mode": "nearest" if keys.method == "nearest" else "linear",
        "coordinate_transformation_mode": keys.coordinates,
        "nearest_mode": keys.rounding,
    }
    if sizes:
        x = x.then("Resize", None, None, [*sizes.values()], axes=[*sizes], **attributes)
    if scales:
        x = x.then("Resize", None, np.array([*scales.values()]), axes=[*scales], **attributes)
    return x


@exports("batch_normalization")
def _batch_normalization(call: Call) -> Value:
    order = [0, 1, 2, 3]
    order[1], order[call.keys.axis] = call.keys.axis, 1
    vectors = (call.weights[name] for name in ("gamma", "beta", "moving_mean", "moving_variance"))
    x = call.x.transpose(*order)
    return x.then("BatchNormalization", *vectors, epsilon=call.keys.epsilon).transpose(*order)


@exports("layer_normalization")
def _layer_normalization(call: Call) -> Value:
    axes = sorted(set(call.keys.axis))
    order = [*(axis for axis in range(4) if axis not in axes), *axes]
    gamma, beta, x = call.weights["gamma"], call.weights["beta"], call.x.transpose(*order)
    y = x.then("LayerNormalization", gamma, beta, axis=-len(axes), epsilon=call.keys.epsilon)
    return y.transpose(*map(order.index, range(4)))


def rms_normalized(x: Value, gamma: Value, epsilon: float) -> Value:
    """In the form that ONNX Runtime fuses into one operator."""
    return x / (x.then("Pow", 2).then("ReduceMean", [-1]) + epsilon).then("Sqrt") * gamma


@exports("rms_normalization")
def _rms_normalization(call: Call) -> Value:
    return rms_normalized(call.x, call.weights["gamma"], call.keys.epsilon)


@exports("centroid_knn")
def _centroids(call: Call) -> Value:
    differences = call.x.reshape(-1, 1, 1, 1, call.shapes[0].size) - call.weights["map"]
    scores = differences.then("ReduceL2", [-1], keepdims=0).then("Neg")
    return call.weights["num_samples"].then("Greater", 0).where(scores, LOWEST)
