"""Recurrent layers as ONNX operators."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from nntcli.exchange.onnx.exporting.builder import Value, joined
from nntcli.exchange.onnx.exporting.layers import Call, activate, exports
from nntcli.exchange.onnx.functions import GATE_ORDERS, NATIVE_FUNCTIONS, OPERATORS


def _step(call: Call, prefix: str, x: Value, before: Sequence[Value]) -> list[Value]:
    """One time step of a recurrent layer: from the states before it, those after it."""
    keys, hidden = call.keys, before[0]
    from_input = call.affine(
        x, f"{prefix}weight_ih", prefix + ("bias_h" if keys.integrate_bias else "bias_ih")
    )
    from_hidden = call.affine(hidden, f"{prefix}weight_hh", f"{prefix}bias_hh")

    def squash(x: Value) -> Value:
        return activate(x, keys.hidden_state_activation)

    def gate(x: Value) -> Value:
        return activate(x, keys.recurrent_activation)

    if keys.gate_count == 1:
        return [squash(from_input + from_hidden)]
    if keys.gate_count == 4:
        i, f, g, o = (from_input + from_hidden).parts(-1, 4)
        cell = gate(f) * before[1] + gate(i) * squash(g)
        return [gate(o) * squash(cell), cell]
    (z, r, g), (hidden_z, hidden_r, hidden_g) = from_input.parts(-1, 3), from_hidden.parts(-1, 3)
    if keys.reset_after:
        hidden_g = gate(r + hidden_r) * hidden_g
    else:
        reset = gate(r + hidden_r) * hidden
        hidden_g = call.affine(reset, f"{prefix}weight_hh", f"{prefix}bias_hh").parts(-1, 3)[2]
    candidate = squash(g + hidden_g)
    return [gate(z + hidden_z) * (hidden - candidate) + candidate]


@exports("rnncell grucell lstmcell")
def _cell(call: Call) -> list[Value]:
    return _step(call, "", call.x, call.inputs[1:])


@exports("zoneout_lstmcell")
def _zoneout(call: Call) -> list[Value]:
    rates = call.keys.hidden_state_zoneout_rate, call.keys.cell_state_zoneout_rate
    states = zip(_step(call, "", call.x, call.inputs[1:]), call.inputs[1:], rates, strict=True)
    return [(new - old) * (1 - rate) + old for new, old, rate in states]


@exports("rnn gru lstm")
def _recurrence(call: Call) -> Value:
    keys, (_, steps, width), halves = call.keys, call.shapes[0], []
    functions = [keys.hidden_state_activation] * keys.state_count
    if keys.gate_count > 1:
        functions.insert(0, keys.recurrent_activation)
    run = _native if set(functions) <= set(NATIVE_FUNCTIONS) else _scanned
    x = call.x.reshape(-1, steps, width).transpose(1, 0, 2)
    for prefix in keys.prefixes():
        seen = x.slice(0, steps - 1, steps) if prefix and keys.reverse_reads_one_step else x
        hidden = run(call, prefix, seen, functions)
        if keys.return_sequences:
            halves.append(hidden)
        elif prefix and not keys.reverse_reads_one_step:
            halves.append(hidden.slice(0, 0, 1))  # a reverse pass ends at the first position
        else:
            halves.append(hidden.slice(0, -1, steps))
    return joined(halves, 2).transpose(1, 0, 2).reshape(-1, *call.output_shapes[0])


def _native(call: Call, prefix: str, x: Value, functions: list[str]) -> Value:
    """ONNX's own RNN, GRU or LSTM: from x[steps, batch, width], the states [steps, batch, unit]."""
    keys, count = call.keys, call.keys.gate_count

    def in_onnx_order(name: str, *shape: int) -> Value:
        weight = call.weights.get(prefix + name) or x.builder.value(np.zeros(count * keys.unit))
        by_gate = weight.reshape(-1, count, keys.unit).then(
            "Gather", GATE_ORDERS[keys.type], axis=1
        )
        return by_gate.transpose(1, 2, 0).reshape(1, count * keys.unit, *shape)

    biases = in_onnx_order("bias_h" if keys.integrate_bias else "bias_ih"), in_onnx_order("bias_hh")
    hidden = x.then(
        keys.type.upper(),
        in_onnx_order("weight_ih", -1),
        in_onnx_order("weight_hh", -1),
        joined(biases, 1),
        hidden_size=keys.unit,
        direction="reverse" if prefix else "forward",
        activations=[OPERATORS[function][0] for function in functions],
        **({"linear_before_reset": int(keys.reset_after)} if keys.type == "gru" else {}),
    )
    return hidden.then("Squeeze", [1])


def _scanned(call: Call, prefix: str, x: Value, functions: list[str]) -> Value:
    """Like `_native`, as a Scan of `_step`, for activations that those operators lack."""
    builder, count = x.builder, call.keys.state_count
    shape = x.then("Shape", start=1, end=2).then("Concat", [call.keys.unit], axis=0)
    zeros = shape.then("ConstantOfShape")
    first = len(builder.nodes)  # the nodes from here on are moved into the Scan's body
    given = [Value(builder, f"{zeros.name}/input{n}") for n in range(count + 1)]
    *before, row = given
    after = _step(call, prefix, row, before)
    results = [value.then("Identity") for value in (*after, after[0])]
    inputs, outputs = (
        [helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None) for value in values]
        for values in (given, results)
    )
    body = helper.make_graph(builder.nodes[first:], "step", inputs, outputs)
    del builder.nodes[first:]
    direction = [int(bool(prefix))]
    scan = {"scan_input_directions": direction, "scan_output_directions": direction, "body": body}
    return builder.ops("Scan", count + 1, *[zeros] * count, x, num_scan_inputs=1, **scan)[-1]
