"""Converts matrix products, element-wise arithmetic and reductions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.config.values import Shape
from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import ONE, Form, layer_axis, require, sample_form
from nntcli.exchange.onnx.importing.nodes import Node, Operand, reduced_axes
from nntcli.exchange.onnx.importing.operators.registry import constant, imports, optional, short
from nntcli.layers.projection import EMBEDDING_TABLE

ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}


@imports("Gemm", "MatMul")
def _product(draft: Draft, node: Node, x: Operand) -> None:
    require(x.batch_axis != x.rank - 1, "along the batch")
    if node.kind == "MatMul" and node.given[1].constant is None:
        _product_of_activations(draft, node, x, node.given[1])
        return
    weight, bias = dense_weights(node)
    keys: dict[str, Any] = {"unit": weight.shape[1]}
    if embedding := _embedding_with_table(draft, weight.T):
        keys["tied_to"] = embedding
    if bias is None:
        keys["disable_bias"] = True
    weights = {"weight": weight, "bias": bias}
    draft.add_output_layer(node, "fully_connected", [draft.layer_of(x)], weights, None, **keys)


def dense_weights(node: Node) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Returns the weight of a Gemm or MatMul as [inputs, outputs], and its bias."""
    weight, bias, keys = constant(node, 1), optional(node, 2), node.attributes
    require(
        weight.ndim == 2 and not keys.get("transA"),
        "that is not a batch of rows times a constant matrix",
    )
    if keys.get("transB"):
        weight = weight.T
    if keys.get("alpha", 1) != 1:
        weight = weight * keys["alpha"]
    if bias is None:
        return weight, None
    unit = weight.shape[1]
    require(bias.size in (1, unit) and bias.shape[:-1] in ((), (1,)), "with a bias for each row")
    return weight, np.broadcast_to(bias.ravel() * keys["beta"], unit)


def _embedding_with_table(draft: Draft, table: NDArray[Any]) -> str | None:
    """Finds tied weights by their values, since exporters write a transposed copy."""
    for name in draft.layers_of_type("embedding"):
        if np.array_equal(draft.weights[f"{name}:{EMBEDDING_TABLE}"], table):
            return name
    return None


def _product_of_activations(draft: Draft, node: Node, left: Operand, right: Operand) -> None:
    layers = [draft.layer_of(left), draft.layer_of(right)]
    are_stacks = left.rank == right.rank > 2 and left.batch_axis == right.batch_axis == 0
    require(are_stacks, "that is not a batch of matrices times another")
    is_aligned = left.sizes[:-2] == node.outputs[0].sizes[:-2] and left.sizes[0] == right.sizes[0]
    require(is_aligned, "that broadcasts its inputs")
    draft.add_output_layer(node, "matmul", layers)


@imports("Neg", "Sqrt", "Reciprocal", "Pow")
def _elementary_function(draft: Draft, node: Node, x: Operand) -> None:
    layer, form, _ = draft.source(x)
    keys: dict[str, Any] = {}
    if node.kind == "Pow":
        exponent = constant(node, 1)
        require(exponent.size == 1 and exponent.ndim <= x.rank, "with several exponents")
        keys["exponent"] = short(exponent.item())
    elif node.kind == "Reciprocal":
        keys["exponent"] = -1
    kind = {"Neg": "negative", "Sqrt": "sqrt"}.get(node.kind, "pow")
    draft.add_output_layer(node, kind, [layer], None, form, **keys)


@imports(*ARITHMETIC)
def _arithmetic(draft: Draft, node: Node, x: Operand) -> None:
    variable, *others = sorted(node.given, key=lambda each: each.constant is not None)
    if not others or (node.kind == "Add" and _fold_bias(draft, variable, others[0].constant)):
        draft.alias(node, variable)
        return
    layers = [operand_layer(draft, each, node.outputs[0]) for each in node.given]
    kind = ARITHMETIC[node.kind]
    has_same_shapes = all(each.constant is None and each.shape == variable.shape for each in others)
    if kind == "add" and has_same_shapes:
        draft.add_output_layer(node, "addition", layers)
        return
    result = layers[0]
    for layer in layers[1:]:
        result = draft.add_for(node, kind, [result, layer])
    draft.set_source(node.outputs[0], result)


def _fold_bias(draft: Draft, x: Operand, bias: NDArray[Any] | None) -> bool:
    """Adds a constant to the bias of the dense layer that outputs x. Returns whether it could."""
    keys, source = draft.foldable_keys(x) or {}, draft.source(x)
    if keys.get("type") != "fully_connected" or bias is None or bias.shape != (keys["unit"],):
        return False
    if x.batch_axis == x.rank - 1 or x.rank > 4 or source.form != sample_form(x):
        return False
    name = f"{source.layer}:bias"
    earlier = 0 if keys.pop("disable_bias", False) else draft.weights[name]
    draft.weights[name] = earlier + bias.astype(np.float32)
    return True


def operand_layer(draft: Draft, operand: Operand, output: Operand) -> str:
    """Returns a layer for one operand of a broadcasting operator.

    A constant becomes a frozen weight layer.
    """
    sample_form(output)
    assert output.batch_axis is not None
    batch_axis = output.batch_axis - output.rank
    if operand.constant is None:
        is_aligned = operand.batch_axis == operand.rank + batch_axis
        is_aligned = is_aligned and operand.sizes[batch_axis] == output.sizes[batch_axis]
        require(is_aligned, "that broadcasts over the batch axis")
        return draft.layer_of(operand)
    values = operand.constant
    if values.ndim >= -batch_axis:
        first, *others = np.moveaxis(values, batch_axis, 0)
        require(
            all(np.array_equal(first, each) for each in others), "with a constant for each sample"
        )
        values = np.asarray(first)
    name = draft.add("constant", "weight", [], dim=Shape.of(values.shape), trainable=False)
    draft.weights[f"{name}:weight"] = values.astype(np.float32)
    return name


@imports("ReduceMean", "ReduceSum")
def _reduce(draft: Draft, node: Node, x: Operand) -> None:
    axes = [layer_axis(x, axis) for axis in reduced_axes(node)]
    layer, kind = draft.layer_of(x), node.kind.lower().replace("reduce", "reduce_")
    if (kind, axes) == ("reduce_mean", [2, 3]):
        layer = draft.add_for(node, "pooling2d", [layer], pooling="global_average")
    elif (kind, axes) == ("reduce_mean", [2]) and draft.is_sequence(x):
        layer = draft.add_for(node, "sequence_pooling", [layer], pooling="mean")
    else:
        for axis in axes:
            layer = draft.add_for(node, kind, [layer], axis=axis)
    kept = (ONE if number in axes else axis for number, axis in enumerate(sample_form(x), 1))
    draft.set_source(node.outputs[0], layer, Form(*kept))
