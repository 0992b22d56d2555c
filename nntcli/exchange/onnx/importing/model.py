"""Converts a whole ONNX graph, node by node, and reports all that cannot be converted."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from nntcli.config.source import Notice
from nntcli.data.scaling import MAX_FLOAT32_OFFSET
from nntcli.errors import InputError, InputErrors
from nntcli.exchange.description import Description
from nntcli.exchange.onnx.importing.batch_axis import with_batch_axes
from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import UnmappableError, image_form, require, sample_form
from nntcli.exchange.onnx.importing.nodes import (
    FLOATS,
    RECURRENT,
    RESHAPING,
    WIDE_INTEGERS,
    Node,
    Operand,
)
from nntcli.exchange.onnx.importing.operators import (  # noqa: F401 (they register converters)
    activations,
    arithmetic,
    images,
    norms,
    recurrent,
    shapes,
    transformers,
)
from nntcli.exchange.onnx.importing.operators.registry import IMPORTERS
from nntcli.exchange.onnx.importing.patterns.rewriting import rewritten
from nntcli.exchange.onnx.importing.pruning import pruned
from nntcli.exchange.onnx.importing.reader import Reader
from nntcli.exchange.onnx.importing.text_inputs import NAMING_HINT
from nntcli.ops.gather import EXACT_INDICES
from nntcli.weights.values import Arrays
from nntcli.wording import listed

MAX_NAMED_NODES = 3

WITH_SEVERAL_OUTPUTS = ("Split", "BatchNormalization", *RECURRENT)

# Layers compute in float32, which neither truncates a quotient nor wraps around. So only these
# operators are accepted on integers.
FOR_ANY_INTEGERS = (
    *("Identity", "Cast", "Transpose", "Concat", "Slice", "Split", "Gather", "Pad"),
    *("Clip", "Relu", "MaxPool", *RESHAPING),
)
FOR_WIDE_INTEGERS = ("Add", "Sub", "Mul", "ReduceSum")

DOUBLE = onnx.TensorProto.DOUBLE
SCALING = ("Mul", "Div", "MatMul")


def from_onnx(
    model: onnx.ModelProto, path: Path, input_shape: tuple[int, ...] | None, notice: Notice
) -> tuple[Description, Arrays]:
    reader = Reader(model, path, input_shape)
    output_names = [port.name for port in model.graph.output]
    nodes = rewritten(list(reader.nodes()), output_names)
    nodes = pruned(with_batch_axes(nodes, reader.inputs), output_names)
    draft = Draft([*(each.name for node in nodes for each in node.given), *output_names])
    inputs = [port for port in reader.inputs if draft.is_used(port)]
    for port in inputs:
        is_image = port.rank > 2 and port.batch_axis == 0 and _is_convolved(port, nodes)
        draft.add_input(port, image_form(port) if is_image else sample_form(port))
    unmapped: dict[str, list[str]] = {}
    for node in nodes:
        if problem := _convert(draft, node):
            unmapped.setdefault(problem, []).append(node.name)
    if unmapped:
        raise _refusal(path, unmapped, inputs)
    if not output_names or not set(output_names) <= draft.sources.keys():
        raise InputError(path, "an output of the model depends on no input")
    results = {each.name: each for node in nodes for each in node.outputs}
    outputs = [results.get(name) or reader.operands[name] for name in output_names]
    if reader.assumptions:
        notice(
            "The imported model takes only token numbers, without padding. "
            f"It computes what {path} does when {' and '.join(reader.assumptions)}."
        )
    _check_batch_is_first([*inputs, *outputs], nodes, path, notice)
    if wide := [node.name for node in nodes if _is_wide_arithmetic(node)]:
        notice(
            f"{path} computes with float64 or integers in {listed(wide, MAX_NAMED_NODES)}. "
            "The imported model uses float32, which keeps about 7 digits of each value."
        )
    for output in outputs:
        _add_output(draft, output, is_one_of_several=len(outputs) > 1)
    return Description({}, draft.layers), draft.weights


def _refusal(path: Path, unmapped: dict[str, list[str]], inputs: list[Operand]) -> InputErrors:
    """`unmapped` has the names of the nodes with each problem."""
    *causes, last = (
        f"no layer can run {problem}: {listed(names, MAX_NAMED_NODES)}"
        for problem, names in unmapped.items()
    )
    may_have_mask = len(inputs) > 1 and all(port.dtype in WIDE_INTEGERS for port in inputs)
    errors = [InputError(path, cause) for cause in causes]
    return InputErrors([*errors, InputError(path, last, NAMING_HINT if may_have_mask else "")])


def _is_convolved(port: Operand, nodes: list[Node]) -> bool:
    """Whether a Conv reads this input, directly or through a Pad."""
    names = {port.name}
    for node in nodes:
        if node.given and node.given[0].name in names:
            if node.kind == "Conv":
                return True
            if node.kind == "Pad":
                names.add(node.outputs[0].name)
    return False


def _convert(draft: Draft, node: Node) -> str:
    """Adds the node's layers. Returns what is unsupported about the node, or "".

    The outputs of an unsupported node become inputs of the draft. That lets the following nodes be
    tried too, so that one run lists every problem.
    """
    problem = ""
    if node.kind not in IMPORTERS:
        problem = node.kind
    elif all(draft.is_available(each) for each in node.given):
        try:
            _check_operands(draft, node)
            _check_precision(node)
            IMPORTERS[node.kind](draft, node, node.given[0])
            _check_dependence(draft, node)
        except UnmappableError as error:
            problem = f"{node.kind} {error}"
    for output in node.outputs:
        if output.name not in draft.sources and draft.is_used(output):
            with suppress(UnmappableError):
                draft.add_input(output, sample_form(output))
    return problem


def _check_operands(draft: Draft, node: Node) -> None:
    variables = [each for each in node.given if each.constant is None]
    require(variables, "on constants alone")
    if node.kind not in WITH_SEVERAL_OUTPUTS:
        require(not any(map(draft.is_used, node.outputs[1:])), "with more than one output")
    if variables[0].dtype not in FLOATS and node.kind not in FOR_ANY_INTEGERS:
        require(
            variables[0].dtype in WIDE_INTEGERS and node.kind in FOR_WIDE_INTEGERS, "on integers"
        )
    for output in node.outputs:
        if node.kind != "Split" and not draft.is_used(output):
            continue
        if output.shape is None:
            are_constant = all(each.constant is not None for each in node.given[1:])
            require(are_constant, "with arguments that are computed")
            raise UnmappableError("whose inputs do not fit it")
        require(0 not in output.shape, "with an empty output")


def _is_wide_arithmetic(node: Node) -> bool:
    """Whether it computes, and does not just move values, with more digits than float32 has."""
    return node.kind not in FOR_ANY_INTEGERS and node.outputs[0].dtype in (DOUBLE, *WIDE_INTEGERS)


def _check_precision(node: Node) -> None:
    """Refuses large constants: in float32, x - 1700000000 is 0 for every x within 64 of it."""
    is_double = node.outputs[0].dtype == DOUBLE
    if not _is_wide_arithmetic(node) or (is_double and node.kind in SCALING):
        return
    kind, limit = ("float64", MAX_FLOAT32_OFFSET) if is_double else ("integer", EXACT_INDICES)
    for operand in node.given:
        if operand.constant is not None:
            require(
                not (np.abs(operand.constant.astype(float)) >= limit).any(),
                f"with {kind} constants of {limit:,} or more, beside which float32 loses digits "
                "(apply them to the data instead)",
            )


def _check_dependence(draft: Draft, node: Node) -> None:
    """Checks that the new layers do not depend on the sizes at which the graph was read.

    A dependence on the batch size is refused. One on the other sizes fixes the input shapes.
    """
    for operand in node.given:
        if operand.constant is None:
            continue
        if operand is node.shape_argument:  # its converter has handled the other sizes
            output = node.outputs[0]
            is_valid = not any(
                changes
                for axis, changes in enumerate(output.on_batch.axes)
                if axis != output.batch_axis
            )
        else:
            is_valid = operand.on_batch.values is None
            if operand.on_sizes.exists:
                draft.fix_input_shapes()
        require(is_valid, "that computes with the batch size")


def _check_batch_is_first(
    ports: list[Operand], nodes: list[Node], path: Path, notice: Notice
) -> None:
    """nntcli always has the batch first. Another order is accepted only in a recurrent model."""
    for port in ports:
        if port.batch_axis == 0:
            continue
        fact = f"'{port.name}' has its batch on axis {port.batch_axis}"
        if not any(node.kind in RECURRENT for node in nodes):
            raise InputError(path, f"the output {fact}", "Export it with the batch axis first.")
        notice(f"In {path}, {fact}. In the imported model, the batch axis comes first.")


def _add_output(draft: Draft, output: Operand, is_one_of_several: bool) -> None:
    """Makes the tensor an output of the model.

    A model's outputs are the layers that nothing reads, in the order in which they are written.
    """
    layer, stored, _ = draft.source(output)
    with suppress(UnmappableError):  # with too many axes, the output keeps its layer's shape
        is_signal = output.rank == 3 and output.batch_axis == 0 and stored == image_form(output)
        if not is_signal:
            layer = draft.layer_of(output)
    if is_one_of_several:
        draft.add(output.name, "identity", [layer])
