"""Converts a model's `origin` again. That tells which of Transformers' modules each weight is."""

from nntcli.config.spec import ModelSpec
from nntcli.errors import InputError
from nntcli.exchange.comparison import first_difference
from nntcli.exchange.hub.checkpoint import HubCheckpoint
from nntcli.exchange.hub.conversion import Converted, assemble, convert, input_and_body
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.mapping import EMBEDDING, HEAD
from nntcli.exchange.hub.peft.adapter import PeftAdapter
from nntcli.exchange.hub.weights import layers_without_weights
from nntcli.graph.network import NetworkGraph


def convert_origin(
    spec: ModelSpec, graph: NetworkGraph, adapter: PeftAdapter | None = None
) -> Converted:
    """It has the graph's input, and Transformers' own head for the graph's task."""
    checkpoint = _open_origin(spec, adapter)
    family, task = checkpoint.family, _task_of(graph, checkpoint.family)
    body = list(input_and_body(family, graph.inputs[0].input_shapes[0]))
    outputs = graph.shape_of(graph.outputs[0]).width
    head = list(family.head(task, outputs, checkpoint.is_tied))
    fresh = layers_without_weights(checkpoint, head)
    if task.endswith("classification") and checkpoint.stored_outputs(task) != outputs:
        fresh.append(HEAD)
    return assemble(checkpoint, task, [*body, *head], fresh)


def sentence_encoder_of(graph: NetworkGraph, checkpoint: HubCheckpoint) -> Converted | None:
    """The checkpoint without a head, if the graph is its sentence embedding under a new head."""
    if not checkpoint.sentence_pooling:
        return None
    shape, outputs = graph.inputs[0].input_shapes[0], graph.shape_of(graph.outputs[0]).width
    if first_difference(graph, convert(checkpoint, shape, new_outputs=outputs).graph):
        return None
    return convert(checkpoint, shape, task="features")


def _open_origin(spec: ModelSpec, adapter: PeftAdapter | None) -> HubCheckpoint:
    if not (origin := spec.origin):
        cause = "PEFT adapters belong to a checkpoint of Transformers, and this model names none"
        hint = "If it was imported from one, name that: --set model.origin=MODEL."
        raise InputError(spec.path, cause, hint)
    try:
        return HubCheckpoint(origin, adapter)
    except InputError as error:
        cause = f"cannot open its 'origin', {error.where}: {error.cause}"
        hint = f"{error.hint} If it has moved, use --set model.origin=MODEL."
        raise spec.model_section.error("origin", cause, hint.strip()) from None


def _task_of(graph: NetworkGraph, family: Family) -> Task:
    if HEAD not in graph.nodes:
        return "features"
    is_pooled = any(node.layer.type == "sequence_pooling" for node in graph.nodes.values())
    if is_pooled or not family.max_length:
        return "classification"
    tokens = graph.nodes[EMBEDDING].layer.values().get("in_dim") if EMBEDDING in graph.nodes else 0
    if graph.shape_of(graph.outputs[0]).width == tokens:
        return "causal_lm" if family.is_causal else "masked_lm"
    return "token_classification"
