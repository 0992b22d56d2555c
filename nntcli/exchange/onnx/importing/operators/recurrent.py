"""Converts RNN, GRU and LSTM."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.functions import GATE_ORDERS, NATIVE_FUNCTIONS
from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import ONE, Axis, Form, require, sample_form
from nntcli.exchange.onnx.importing.nodes import RECURRENT, Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import constant, imports, optional

# The indices of the operators' inputs.
WEIGHTS, RECURRENT_WEIGHTS, BIASES, LENGTHS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES = range(1, 8)
ZERO_INPUTS = {INITIAL_HIDDEN: "initial_h", INITIAL_CELL: "initial_c", PEEPHOLES: "peepholes"}

DEFAULT_FUNCTIONS = {
    "rnn": ["tanh"],
    "gru": ["sigmoid", "tanh"],
    "lstm": ["sigmoid", "tanh", "tanh"],
}
PREFIXES = {"forward": [""], "reverse": [""], "bidirectional": ["", "reverse_"]}


@imports(*RECURRENT)
def _recurrence(draft: Draft, node: Node, x: Operand) -> None:
    _check(draft, node, x)
    kind, direction = node.kind.lower(), node.attributes["direction"]
    unit, steps = constant(node, RECURRENT_WEIGHTS).shape[-1], sample_form(x).height
    sequence, last_state = _used_output(draft, node, 0), _used_output(draft, node, 1)

    keys: dict[str, Any] = {"unit": unit} | _functions(node, kind)
    if direction == "bidirectional":
        keys["bidirectional"] = True
    if sequence:
        keys["return_sequences"] = True
    if kind == "gru" and not node.attributes.get("linear_before_reset"):
        keys["reset_after"] = False
    if node.input(BIASES) is None:
        keys["disable_bias"] = True

    layer = draft.layer_of(x)
    if direction == "reverse":
        layer = _reversed(draft, node, layer)
    layer = draft.add_for(node, kind, [layer], _weights(node, kind, unit), **keys)
    width = Axis(unit * len(PREFIXES[direction]))
    if last_state:
        last = _last_states(draft, node, layer, unit) if sequence else layer
        draft.set_source(last_state, last, Form(ONE, ONE, width))
    if sequence:
        if direction == "reverse":
            layer = _reversed(draft, node, layer)
        draft.set_source(sequence, layer, Form(ONE, steps, width), is_exclusive=not last_state)


def _used_output(draft: Draft, node: Node, number: int) -> Operand | None:
    is_used = number < len(node.outputs) and draft.is_used(node.outputs[number])
    return node.outputs[number] if is_used else None


def _check(draft: Draft, node: Node, x: Operand) -> None:
    attributes = node.attributes
    require(x.batch_axis == (0 if attributes.get("layout") else 1), "that runs along the batch")
    require(attributes["direction"] in PREFIXES, f"with the direction {attributes['direction']}")
    require(
        "clip" not in attributes and not attributes.get("input_forget"), "with clip or input_forget"
    )
    require(not _used_output(draft, node, 2), "whose last cell state is used")
    for number, what in ZERO_INPUTS.items():
        if operand := node.input(number):
            is_zero = operand.constant is not None and not operand.constant.any()
            require(is_zero, f"with {what} other than zero")
    if lengths := node.input(LENGTHS):
        steps = sample_form(x).height.size
        is_whole = lengths.constant is not None and (lengths.constant == steps).all()
        require(is_whole, "with a length for each sequence")
        draft.fix_input_shapes()


def _functions(node: Node, kind: str) -> dict[str, str]:
    """Returns the layer's activation keys.

    ONNX lists the activations of the gates, the candidate and the cell, for each direction.
    """
    default = DEFAULT_FUNCTIONS[kind]
    names = [name.decode().lower() for name in node.attributes.get("activations", ())] or default
    own = names[: len(default)]
    gates, hidden = own[0], own[-1]
    is_uniform = names in (own, own * 2) and len(own) == len(default) and set(own[1:]) <= {hidden}
    require(is_uniform and set(own) <= set(NATIVE_FUNCTIONS), f"with {', '.join(names)}")
    keys = {} if hidden == "tanh" else {"hidden_state_activation": hidden}
    if kind != "rnn" and gates != "sigmoid":
        keys["recurrent_activation"] = gates
    return keys


def _weights(node: Node, kind: str, unit: int) -> dict[str, NDArray[Any]]:
    """Converts ONNX's weights: one array for each direction, with the gates in our order."""
    order, prefixes = np.argsort(GATE_ORDERS[kind]), PREFIXES[node.attributes["direction"]]
    stacked = {"weight_ih": constant(node, WEIGHTS), "weight_hh": constant(node, RECURRENT_WEIGHTS)}
    if (biases := optional(node, BIASES)) is not None:
        half = len(order) * unit
        stacked |= {"bias_ih": biases[..., :half], "bias_hh": biases[..., half:]}
    weights = {}
    for name, arrays in stacked.items():
        require(arrays.shape[:2] == (len(prefixes), len(order) * unit), "whose weights do not fit")
        for prefix, array in zip(prefixes, arrays, strict=True):
            by_gate = array.reshape(len(order), unit, -1)[order]
            weights[prefix + name] = by_gate.reshape(array.shape).T
    return weights


def _reversed(draft: Draft, node: Node, layer: str) -> str:
    return draft.add_for(node, "slice", [layer], axis=2, start_index=1, step=-1)


def _last_states(draft: Draft, node: Node, sequence: str, unit: int) -> str:
    """Slices the final states from a sequence. The reverse direction ends at the first step."""

    def cut(layer: str, **keys: Any) -> str:
        return draft.add_for(node, "slice", [layer], **keys)

    last = cut(sequence, axis=2, start_index=-1)
    if node.attributes["direction"] != "bidirectional":
        return last
    forward = cut(last, axis=3, start_index=1, end_index=unit + 1)
    first = cut(sequence, axis=2, start_index=1, end_index=2)
    reverse = cut(first, axis=3, start_index=unit + 1)
    return draft.add_for(node, "concat", [forward, reverse], axis=3)
