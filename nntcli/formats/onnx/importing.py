"""From an ONNX graph to layers and their weights."""

from contextlib import suppress
from pathlib import Path

import onnx

from nntcli.errors import InputError
from nntcli.formats.checkpoint import Arrays
from nntcli.formats.description import Description
from nntcli.formats.onnx import import_operators  # noqa: F401 (it registers its operators)
from nntcli.formats.onnx.draft import Draft, UnmappableError, sample_shape
from nntcli.formats.onnx.import_images import image_shape
from nntcli.formats.onnx.importers import IMPORTERS
from nntcli.formats.onnx.nodes import Node, Operand, Reader
from nntcli.wording import listed

MOST_NAMED = 3


def from_onnx(
    model: onnx.ModelProto, path: Path, input_shape: tuple[int, ...] | None
) -> tuple[Description, Arrays]:
    reader = Reader(model, path, input_shape)
    nodes, ends = list(reader.nodes()), [port.name for port in model.graph.output]
    nodes = _needed(nodes, ends)
    draft = Draft(uses := [*(each.name for node in nodes for each in node.inputs if each), *ends])
    for port in (port for port in reader.inputs if port.name in uses):
        is_signal = any(node.kind == "Conv" and node.inputs[0] == port for node in nodes)
        draft.start(port, image_shape(port) if is_signal else sample_shape(port))
    unmapped: dict[str, list[str]] = {}
    for node in nodes:
        if fault := _map(draft, node):
            unmapped.setdefault(fault, []).append(node.name)
    if unmapped:
        lines = (f"{fault}: {listed(names, MOST_NAMED)}" for fault, names in unmapped.items())
        cause = "\n  ".join(["nntcli has no layer for these operators:", *lines])
        raise InputError(path, f"{cause}\nNothing was written")
    if not reader.inputs or not set(ends) <= draft.sources.keys():
        raise InputError(path, "an output of the model depends on no input")
    outputs = {output.name: output for node in nodes for output in node.outputs}
    for name in ends:
        _finish(draft, outputs.get(name), name, is_one_of_several=len(ends) > 1)
    return Description({}, draft.layers), draft.weights


def _needed(nodes: list[Node], ends: list[str]) -> list[Node]:
    wanted, kept = set(ends), []
    for node in reversed(nodes):
        if any(output.name in wanted for output in node.outputs):
            wanted.update(each.name for each in node.inputs if each)
            kept.append(
                node._replace(
                    outputs=[node.outputs[0], *(o for o in node.outputs[1:] if o.name in wanted)]
                )
            )
    return kept[::-1]


def _map(draft: Draft, node: Node) -> str:
    """Returns what cannot be mapped. What follows a failure is still tried, to list them all."""
    fault, given = "", [each for each in node.inputs if each]
    if node.kind not in IMPORTERS or len(node.outputs) > 1:
        fault = node.kind
    elif all(draft.knows(each) for each in given):
        try:
            IMPORTERS[node.kind](draft, node, given[0])
        except UnmappableError as error:
            fault = f"{node.kind} {error}"
    for output in (each for each in node.outputs if each.name not in draft.sources):
        with suppress(UnmappableError):
            draft.start(output, sample_shape(output))
    return fault


def _finish(draft: Draft, output: Operand | None, name: str, is_one_of_several: bool) -> None:
    """A model's outputs are the layers that nothing reads, in the order that they are written."""
    layer = draft.sources[name].layer
    if output and len(output.shape or ()) in (2, 4):
        layer = draft.layer_of(output)
    if is_one_of_several:
        draft.add(name, "identity", [layer])
