"""Converts the operators that only move values: reshaping, slicing, joining and padding."""

from itertools import accumulate
from math import isfinite, prod
from typing import Any

from numpy.typing import NDArray

from nntcli.config.values import LARGEST_INTEGER, Shape
from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import (
    ONE,
    Axis,
    Form,
    image_form,
    layer_axis,
    require,
    sample_axes,
    sample_form,
)
from nntcli.exchange.onnx.importing.nodes import FLOATS, RESHAPING, WIDE_INTEGERS, Node, Operand
from nntcli.exchange.onnx.importing.operators.arithmetic import operand_layer
from nntcli.exchange.onnx.importing.operators.registry import argument, constant, imports, short
from nntcli.layers.borders import AXIS_KEYS
from nntcli.layers.projection import EMBEDDING_TABLE

IN_TRAINING_MODE = "in training mode (export after model.eval())"


@imports("Identity")
def _identity(draft: Draft, node: Node, x: Operand) -> None:
    draft.alias(node, x)


@imports("Dropout")
def _dropout(draft: Draft, node: Node, x: Operand) -> None:
    is_training = any(argument(node, "training_mode", 2)) or node.attributes.get("is_test") == 0
    require(not is_training or argument(node, "ratio", 1) == [0], IN_TRAINING_MODE)
    draft.alias(node, x)


@imports("Cast")
def _cast(draft: Draft, node: Node, x: Operand) -> None:
    """Every tensor of the layers is float32, so only a cast that keeps the values is accepted."""
    target = node.outputs[0].dtype
    is_widened = x.dtype not in FLOATS and target in WIDE_INTEGERS
    require(is_widened or target in (*FLOATS[:2], x.dtype), "that rounds its input")
    draft.alias(node, x)


@imports(*RESHAPING)
def _reshape(draft: Draft, node: Node, x: Operand) -> None:
    """Adds no layer. The values keep their order, and `layer_of` reshapes them when needed."""
    require(prod(x.sizes) == prod(node.outputs[0].sizes), "to another number of values")
    dynamic_axes = sum(axis.is_dynamic for axis in sample_axes(node.outputs[0]))
    if node.kind == "Squeeze" and not argument(node, "axes", 1):
        is_tied_to_sizes = any(x.on_sizes.axes)  # it drops whichever axes have the size 1
    else:
        is_tied_to_sizes = node.kind == "Reshape" and dynamic_axes > 1
    if is_tied_to_sizes:
        draft.fix_input_shapes()
    draft.alias(node, x)


@imports("Transpose")
def _transpose(draft: Draft, node: Node, x: Operand) -> None:
    require(node.outputs[0].batch_axis is not None, "whose perm leaves out an axis")
    order = node.attributes.get("perm", reversed(range(x.rank)))
    moved = [axis for axis in order if axis != x.batch_axis]
    if moved == sorted(moved):  # only the batch axis moves
        draft.alias(node, x)
        return
    direction = (*range(1, 4 - len(moved)), *(layer_axis(x, axis) for axis in moved))
    draft.add_output_layer(node, "permute", [draft.layer_of(x)], direction=direction)


@imports("rearrangement")
def _rearrangement(draft: Draft, node: Node, x: Operand) -> None:
    """`runs` give the order of a sample's values in the output. See `patterns/layouts.py`."""
    require(x.batch_axis == 0, "that moves the batch axis")
    runs = node.attributes["runs"]
    moved = [run for run in runs if run.stride]
    require(len(moved) <= 3, "that transposes more than 3 axes")
    draft.fix_input_shapes()
    layer, form, _ = draft.source(x)
    stored = sorted(moved, key=lambda run: -run.stride)
    if moved != stored:
        layer = draft.layer_of(x, Form(*map(Axis, Shape.of([run.size for run in stored]))))
        unused = 3 - len(moved)
        direction = [*range(1, unused + 1), *(stored.index(run) + unused + 1 for run in moved)]
        layer = draft.add_for(node, "permute", [layer], direction=direction)
        form = Form(*map(Axis, Shape.of([run.size for run in moved])))
    for number, run in enumerate(runs):
        if not run.stride:  # a repeat joins copies along a new axis
            before = prod(each.size for each in runs[:number])
            after = prod(each.size for each in runs[number:] if each.stride)
            layer = draft.add_for(node, "reshape", [layer], target_shape=Shape(before, 1, after))
            layer = draft.add_for(node, "concat", [layer] * run.size, axis=2)
            form = Form(Axis(before), Axis(run.size), Axis(after))
    draft.set_source(node.outputs[0], layer, form, is_exclusive=False)


@imports("Concat")
def _concat(draft: Draft, node: Node, x: Operand) -> None:
    variable = next(each for each in node.given if each.constant is None)
    axis = layer_axis(variable, node.attributes["axis"])
    parts = [each for each in node.given if 0 not in each.sizes]
    if len(parts) == 1:
        draft.alias(node, variable)
        return
    layers = [operand_layer(draft, each, node.outputs[0]) for each in parts]
    draft.add_output_layer(node, "concat", layers, axis=axis)


@imports("Slice")
def _slice(draft: Draft, node: Node, x: Operand) -> None:
    starts, ends = argument(node, "starts", 1), argument(node, "ends", 2)
    axes = argument(node, "axes", 3) or range(len(starts))
    steps = argument(node, "steps", 4) or [1] * len(starts)
    cuts = {
        layer_axis(x, axis): slice(start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
        if not (start == 0 and end >= LARGEST_INTEGER and step == 1)
    }
    _add_slices(draft, node, x, cuts, sample_form(node.outputs[0]))


@imports("Split")
def _split(draft: Draft, node: Node, x: Operand) -> None:
    axis = layer_axis(x, node.attributes.get("axis", 0))
    sizes = [sample_form(output)[axis - 1].size for output in node.outputs]
    if sample_form(x)[axis - 1].is_dynamic:
        draft.fix_input_shapes()
    layer = draft.layer_of(x)
    for output, size, end in zip(node.outputs, sizes, accumulate(sizes), strict=True):
        if draft.is_used(output):
            keys = {"axis": axis, "start_index": end - size + 1, "end_index": end + 1}
            draft.set_source(output, draft.add(output.name, "slice", [layer], **keys))


@imports("Gather")
def _gather(draft: Draft, node: Node, x: Operand) -> None:
    if x.constant is not None:
        _embedding(draft, node, x.constant, node.given[1])
        return
    indices, axis = constant(node, 1), layer_axis(x, node.attributes["axis"])
    require(indices.size == 1, "of several positions")
    index, axes = int(indices.item()), list(sample_form(x))
    require(
        -axes[axis - 1].size <= index < axes[axis - 1].size, "with an index that is out of range"
    )
    end = LARGEST_INTEGER if index == -1 else index + 1
    cuts = {} if axes[axis - 1] == ONE else {axis: slice(index, end, 1)}
    axes[axis - 1] = ONE
    _add_slices(draft, node, x, cuts, Form(*axes))


def _embedding(draft: Draft, node: Node, table: NDArray[Any], index: Operand) -> None:
    require(table.ndim == 2 and node.attributes["axis"] in (0, -2), "other than an embedding")
    require(index.rank == 2, "with other indices than a row for each sample")
    sizes: dict[str, Any] = {"in_dim": table.shape[0], "out_dim": table.shape[1]}
    draft.add_output_layer(
        node, "embedding", [draft.layer_of(index)], {EMBEDDING_TABLE: table}, **sizes
    )


def _add_slices(draft: Draft, node: Node, x: Operand, cuts: dict[int, slice], form: Form) -> None:
    """Adds a slice layer for each axis that is cut."""
    if not cuts:
        draft.alias(node, x)
        return
    layer = draft.layer_of(x)
    for axis, cut in cuts.items():
        keys = _slice_keys(draft, cut, *sample_form(x)[axis - 1])
        before = draft.layers[layer]
        is_sequence = before.get("return_sequences") and not before.get("bidirectional")
        if is_sequence and draft.foldable_keys(x) and (axis, keys) == (2, {"start_index": -1}):
            del before["return_sequences"]  # the layer then gives just its last step
        elif axis == 2 and draft.is_sequence(x) and (pooling := _sequence_end(keys)):
            layer = draft.add_for(node, "sequence_pooling", [layer], pooling=pooling)
        else:
            layer = draft.add_for(node, "slice", [layer], None, axis=axis, **keys)
    draft.set_source(node.outputs[0], layer, form)


def _sequence_end(slice_keys: dict[str, Any]) -> str | None:
    """Returns "first" or "last" if the slice keeps only that position."""
    if slice_keys == {"start_index": 1, "end_index": 2}:
        return "first"
    return "last" if slice_keys == {"start_index": -1} else None


def _slice_keys(draft: Draft, cut: slice, size: int, is_dynamic: bool) -> dict[str, Any]:
    """Converts a Python slice to a slice layer's keys, whose indices start at 1.

    Bounds that count from the end stay negative where possible, so they are right at other sizes.
    """
    step = {} if cut.step == 1 else {"step": cut.step}
    is_to_the_end = cut.stop >= LARGEST_INTEGER
    if cut.step > 0 and cut.start >= -size and (is_to_the_end or cut.stop <= size):
        start, end = (index + 1 if index >= 0 else index for index in (cut.start, cut.stop))
        if is_to_the_end:
            return {"start_index": start} | step
        return {"start_index": start, "end_index": end} | step
    if cut.step < 0 and cut.start == -1 and cut.stop <= -LARGEST_INTEGER:
        return {"start_index": 1} | step
    if is_dynamic:
        draft.fix_input_shapes()
    kept = range(size)[max(cut.start, -size) : cut.stop : cut.step]
    low, high = sorted((kept[0], kept[-1]))
    return {"start_index": low + 1, "end_index": high + 2} | step


@imports("Pad")
def _pad(draft: Draft, node: Node, x: Operand) -> None:
    pads, axes = argument(node, "pads", 1), argument(node, "axes", 3) or range(x.rank)
    margins = {
        layer_axis(x, axis): (before, after)
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False)
        if before or after
    }
    if not margins:
        draft.alias(node, x)
        return
    form_of = sample_form
    if x.rank == 3 and x.batch_axis == 0 and draft.source(x).form == image_form(x):
        form_of = image_form  # a signal stays C:1:W, so its channels are axis 1 and not 2
        margins = {1 if axis == 2 else axis: amounts for axis, amounts in margins.items()}
    layer, added, mode = draft.layer_of(x, form_of(x)), {}, node.attributes["mode"]
    for axis, (before, after) in margins.items():
        if min(before, after) < 0:  # a negative amount removes cells
            require(mode == "constant", f"that both removes cells and has the mode {mode}")
            end = {"end_index": after} if after < 0 else {}
            start = max(-before, 0) + 1
            layer = draft.add_for(node, "slice", [layer], None, axis=axis, start_index=start, **end)
        if max(before, after) > 0:
            added[AXIS_KEYS[axis - 1]] = max(before, 0), max(after, 0)
    if added:
        keys: dict[str, Any] = dict(added)
        if mode != "constant":
            keys["mode"] = mode
        elif any(value := argument(node, "value", 2)):
            keys["value"] = short(value[0])
            require(isfinite(keys["value"]), f"with the value {value[0]} (use a finite number)")
        layer = draft.add_for(node, "pad", [layer], **keys)
    draft.set_source(node.outputs[0], layer, form_of(node.outputs[0]))
