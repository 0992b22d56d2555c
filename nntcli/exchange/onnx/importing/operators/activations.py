"""Converts activation functions, Clip and Softmax."""

from math import prod
from typing import Any

import numpy as np

from nntcli.config.values import LARGEST_FLOAT
from nntcli.exchange.onnx.functions import OPERATORS
from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import (
    ONE,
    Axis,
    Form,
    UnmappableError,
    layer_axis,
    require,
    sample_form,
)
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import argument, imports, short

SINGLE_AXIS_OPSET = 13  # before it, Softmax takes `axis` and all later axes as one


@imports(*(kind for kind, _ in OPERATORS.values()))
def _function(draft: Draft, node: Node, x: Operand) -> None:
    layer, form, _ = draft.source(x)
    if function := _function_name(node):
        _activate(draft, node, x, function, form)
    elif node.kind == "LeakyRelu":
        draft.add_output_layer(
            node, "leaky_relu", [layer], form=form, slope=short(node.attributes["alpha"])
        )
    elif node.kind == "HardSigmoid":
        scale, offset = short(node.attributes["alpha"]), short(node.attributes["beta"])
        line = draft.add_for(node, "rescale", [layer], scale=scale, offset=offset)
        draft.add_output_layer(node, "clip", [line], form=form, min=0, max=1)
    else:
        values = (
            f"{key} = {value if isinstance(value, str) else short(value)}"
            for key, value in node.attributes.items()
        )
        raise UnmappableError(f"with {', '.join(values)}")


@imports("activation")
def _recognized_function(draft: Draft, node: Node, x: Operand) -> None:
    _activate(draft, node, x, node.attributes["function"], draft.source(x).form)


def _function_name(node: Node) -> str | None:
    """Returns the built-in activation that matches the node and its attributes, if any."""

    def has(key: str, value: Any) -> bool:
        own = node.attributes[key]
        return bool(own == value if isinstance(value, str) else np.isclose(own, value))

    for function, (kind, attributes) in OPERATORS.items():
        if kind == node.kind and all(has(key, value) for key, value in attributes.items()):
            return function
    return None


def _activate(draft: Draft, node: Node, x: Operand, function: str, form: Form) -> None:
    """Sets the previous layer's `activation` if nothing else reads it, or else adds a layer."""
    if form == draft.source(x).form and (keys := draft.foldable_keys(x)):
        keys["activation"] = function
        draft.alias(node, x)
    else:
        draft.add_output_layer(
            node, "activation", [draft.layer_of(x, form)], form=form, activation=function
        )


@imports("Clip")
def _clip(draft: Draft, node: Node, x: Operand) -> None:
    layer, form, _ = draft.source(x)
    bounds = {}
    lowest, highest = argument(node, "min", 1), argument(node, "max", 2)
    require(len(lowest) <= 1 and len(highest) <= 1, "with bounds that are not scalars")
    if lowest and lowest[0] > -LARGEST_FLOAT:
        bounds["min"] = short(min(lowest + highest))  # if min exceeds max, ONNX gives max
    if highest and highest[0] < LARGEST_FLOAT:
        bounds["max"] = short(highest[0])
    if bounds in ({"min": 0}, {"min": 0, "max": 6}):
        _activate(draft, node, x, "relu6" if "max" in bounds else "relu", form)
    else:
        draft.add_output_layer(node, "clip", [layer], None, form, **bounds)


@imports("Softmax", "LogSoftmax")
def _softmax(draft: Draft, node: Node, x: Operand) -> None:
    axis, form = layer_axis(x, node.attributes["axis"]), sample_form(x)
    if node.opset < SINGLE_AXIS_OPSET:
        require((x.batch_axis or 0) < node.attributes["axis"] % x.rank, "along the batch")
        joined = form[axis - 1 :]
        last = Axis(prod(each.size for each in joined), any(each.is_dynamic for each in joined))
        axis, form = 3, Form(*[ONE, ONE, *form[: axis - 1], last][-3:])
    if (node.kind, axis) == ("Softmax", 3):
        _activate(draft, node, x, "softmax", form)
        return
    layer = draft.layer_of(x, form)
    order = [*(other for other in (1, 2, 3) if other != axis), axis]
    if axis != 3:  # the layers work along W
        layer = draft.add_for(node, "permute", [layer], direction=order)
    if node.kind == "Softmax":
        layer = draft.add_for(node, "activation", [layer], activation="softmax")
    else:
        layer = draft.add_for(node, "log_softmax", [layer])
    if axis != 3:
        back = [order.index(other) + 1 for other in (1, 2, 3)]
        layer = draft.add_for(node, "permute", [layer], direction=back)
    draft.set_source(node.outputs[0], layer, form)
