"""The layer that each ONNX operator becomes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.config.values import Shape
from nntcli.formats.onnx.draft import Draft, UnmappableError, require, sample_shape
from nntcli.formats.onnx.functions import OPERATORS
from nntcli.formats.onnx.importers import constant, imports, optional, short
from nntcli.formats.onnx.nodes import Node, Operand

ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}


def _axis(x: Operand, axis: int) -> int:
    """Of B:C:H:W."""
    rank = len(x.shape or ())
    require(axis % rank, "along the batch")
    return axis % rank + 4 - rank


def _keeps_batch(node: Node, x: Operand) -> None:
    require((node.outputs[0].shape or ())[:1] == (x.shape or [0])[:1], "that moves the batch axis")


@imports("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _same_values(draft: Draft, node: Node, x: Operand) -> None:
    _keeps_batch(node, x)
    draft.pass_on(node, x)


@imports("Clip", "Softmax", *(kind for kind, _ in OPERATORS.values()))
def _activation(draft: Draft, node: Node, x: Operand) -> None:
    function, source = _function(node, x), draft.source(x)
    shape = sample_shape(x) if function == "softmax" else source.shape
    if shape == source.shape and (keys := draft.foldable(x)):
        keys["activation"] = function
        draft.pass_on(node, x)
    else:
        draft.map(node, "activation", [draft.layer_of(x, shape)], shape=shape, activation=function)


def _function(node: Node, x: Operand) -> str:
    if node.kind == "Softmax":
        require(_axis(x, node.attributes["axis"]) == 3, "along another axis than the last")
        return "softmax"
    if node.kind == "Clip":
        low, high = (
            node.attributes.get(key, optional(node, n)) for n, key in ((1, "min"), (2, "max"))
        )
        require(low == 0 and high in (6, None), "to other bounds than 0 and 6")
        return "relu6" if high else "relu"
    for function, (kind, attributes) in OPERATORS.items():
        pairs = ((node.attributes.get(key, np.nan), value) for key, value in attributes.items())
        if kind == node.kind and all(
            a == b if isinstance(b, str) else np.isclose(a, b) for a, b in pairs
        ):
            return function
    raise UnmappableError(f"with {', '.join(f'{k} = {v:.4g}' for k, v in node.attributes.items())}")


@imports("LogSoftmax")
def _log_softmax(draft: Draft, node: Node, x: Operand) -> None:
    require(_axis(x, node.attributes["axis"]) == 3, "along another axis than the last")
    draft.map(node, "log_softmax", [draft.layer_of(x)])


@imports("Gemm", "MatMul")
def _dense(draft: Draft, node: Node, x: Operand) -> None:
    weight, bias, keys = constant(node, 1), optional(node, 2), node.attributes
    require(weight.ndim == 2 and not keys.get("transA"), "of other than rows and a matrix")
    weight = (weight.T if keys.get("transB") else weight) * keys.get("alpha", 1)
    unit, switches = weight.shape[1], {"disable_bias": True} if bias is None else {}
    if bias is not None:
        require(
            bias.size in (1, unit) and bias.shape[:-1] in ((), (1,)), "with a bias for each row"
        )
        bias = np.broadcast_to(bias.ravel() * keys["beta"], unit)
    weights = {"weight": weight, "bias": bias}
    draft.map(node, "fully_connected", [draft.layer_of(x)], weights, None, unit=unit, **switches)


@imports(*ARITHMETIC)
def _arithmetic(draft: Draft, node: Node, x: Operand) -> None:
    operands, rank = [each for each in node.inputs if each], len(node.outputs[0].shape or ())
    varying, *others = sorted(operands, key=lambda each: each.constant is not None)
    if node.kind == "Add" and _fold_bias(draft, varying, others[0].constant):
        draft.pass_on(node, varying)
        return
    layers = []
    for each in operands:
        if each.constant is None:
            require(len(each.shape or ()) == rank, "that broadcasts over the batch axis")
            layers.append(draft.layer_of(each))
        else:
            require(
                each.constant.ndim < rank or len(each.constant) == 1,
                "with a constant for each sample",
            )
            layers.append(_constant_layer(draft, each.constant))
    is_plain = (
        node.kind == "Add" and operands[0].shape == operands[1].shape and others[0].constant is None
    )
    draft.map(node, "addition" if is_plain else ARITHMETIC[node.kind], layers)


def _fold_bias(draft: Draft, x: Operand, bias: NDArray[Any] | None) -> bool:
    keys, source = draft.foldable(x) or {}, draft.source(x)
    if bias is None or bias.shape != (keys.get("unit"),) or source.shape != sample_shape(x):
        return False
    if keys.pop("disable_bias", False):
        draft.weights[f"{source.layer}:bias"] = np.zeros(len(bias), np.float32)
    draft.weights[f"{source.layer}:bias"] = draft.weights[f"{source.layer}:bias"] + bias.astype(
        np.float32
    )
    return True


def _constant_layer(draft: Draft, values: NDArray[Any]) -> str:
    shape = Shape.of(values.shape)
    name = draft.add("constant", "weight", [], dim=shape, trainable=False)
    draft.weights[f"{name}:weight"] = values.astype(np.float32)
    return name


@imports("Concat")
def _concat(draft: Draft, node: Node, x: Operand) -> None:
    layers = [draft.layer_of(each) for each in node.inputs if each]
    draft.map(node, "concat", layers, axis=_axis(x, node.attributes["axis"]))


@imports("Transpose")
def _transpose(draft: Draft, node: Node, x: Operand) -> None:
    first, *order = node.attributes.get("perm", [-1])
    require(first == 0, "that moves the batch axis")
    direction = (*range(1, 4 - len(order)), *(_axis(x, axis) for axis in order))
    draft.map(node, "permute", [draft.layer_of(x)], direction=direction)


@imports("ReduceMean", "ReduceSum")
def _reduce(draft: Draft, node: Node, x: Operand) -> None:
    listed = node.attributes.get("axes", optional(node, 1))
    *earlier, last = axes = sorted(
        {_axis(x, int(axis)) for axis in ([0] if listed is None else listed)}
    )
    layer, kind = draft.layer_of(x), node.kind.lower().replace("reduce", "reduce_")
    shape = Shape(*(1 if axis in axes else size for axis, size in enumerate(sample_shape(x), 1)))
    if (kind, axes) == ("reduce_mean", [2, 3]):
        draft.map(node, "pooling2d", [layer], shape=shape, pooling="global_average")
        return
    for axis in earlier:
        layer = draft.add(kind, kind, [layer], axis=axis)
    draft.map(node, kind, [layer], shape=shape, axis=last)


@imports("LayerNormalization")
def _layer_normalization(draft: Draft, node: Node, x: Operand) -> None:
    first, beta = _axis(x, node.attributes["axis"]), optional(node, 2)
    sizes = sample_shape(x)[first - 1 :]
    vectors = {"gamma": constant(node, 1), "beta": 0 if beta is None else beta}
    draft.map(
        node,
        "layer_normalization",
        [draft.layer_of(x)],
        {name: np.broadcast_to(vector, sizes) for name, vector in vectors.items()},
        axis=tuple(range(first, 4)),
        epsilon=short(node.attributes["epsilon"]),
    )


@imports("Gather")
def _embedding(draft: Draft, node: Node, table: Operand) -> None:
    index, rows = node.inputs[1], table.constant
    require(
        rows is not None and rows.ndim == 2 and not node.attributes["axis"],
        "other than an embedding",
    )
    assert index and rows is not None
    require(len(index.shape or ()) == 2, "with other indices than a row for each sample")
    sizes: dict[str, Any] = {"in_dim": rows.shape[0], "out_dim": rows.shape[1]}
    draft.map(node, "embedding", [draft.layer_of(index)], {"Embedding": rows}, **sizes)
