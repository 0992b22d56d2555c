"""The compiled graph: finalized nodes in execution order, and its inputs, labels and outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from nntcli.config.source import normalized_name
from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection, Shape
from nntcli.errors import InputError
from nntcli.graph.checks import check_connected, check_shared_weights, create_nodes
from nntcli.graph.finalize import Sizing, finalize
from nntcli.graph.indices import with_integer_indices
from nntcli.graph.node import LayerNode
from nntcli.graph.order import topological_order
from nntcli.graph.precision import with_float32_results
from nntcli.graph.realizers import attach_loss, connect_previous, ends_of, realize
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.context import ClassWeights, TokenMean
from nntcli.layers.ensemble import EnsembleMean
from nntcli.layers.layer import SUMMARY
from nntcli.layers.loss import CrossSoftmax, Labelled, Loss
from nntcli.layers.shapes import Reshaping
from nntcli.layers.weight import FROZEN_DTYPES, Weight
from nntcli.ops.op import Phase
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.wording import nearest

if TYPE_CHECKING:
    from nntcli.graph.augmentation import Augmentation

AFTER_AN_ENSEMBLE = (ActivationLayer, Reshaping, Loss)
"""The layers that can treat each member as a sample."""


class Part(NamedTuple):
    """The part of a graph that runs, for `cache_features`. By default, that is all of it."""

    skipped: frozenset[str] = frozenset()
    given: tuple[Connection, ...] = ()  # outputs of skipped layers, which become inputs
    ends: tuple[Connection, ...] = ()  # outputs that replace the model's usual ones


@dataclass(frozen=True)
class NetworkGraph:
    nodes: dict[str, LayerNode]  # in execution order
    inputs: list[LayerNode]
    losses: list[LayerNode]  # in the order of their labels
    outputs: list[Connection]
    class_weights: dict[str, ClassWeights]  # by loss layer; for training
    token_means: dict[str, TokenMean]  # by loss layer
    part: Part
    class_number_losses: frozenset[str] = frozenset()
    """The loss layers whose labels are int32 class numbers. That depends on the data."""
    per_token_losses: frozenset[str] = frozenset()
    """Those of a language model, which predicts a token at each position."""
    slots: int = 0  # the most sequences in a step, if they are `Packed`
    raw_weights: Mapping[str, View] = field(default_factory=dict)
    """By name, what training uses in place of each weight that holds a moving average."""
    augmentations: Mapping[int, "Augmentation"] = field(default_factory=dict)
    """What a training step does to each input of pictures, by the input's number."""

    @cached_property
    def weights(self) -> list[Weight]:
        """In the order of a .bin file.

        A shared weight comes at its last user if it is trained, and otherwise at its first.
        A tied layer has the very same `Weight` as its embedding, and so does not move it.
        """
        uses = dict.fromkeys(w for node in self.nodes.values() for w in node.weights.values())
        trained = {weight.name: weight for weight in reversed(uses) if weight.is_trained}
        ordered: dict[str, Weight] = {}
        for weight in uses:
            if weight.name in trained:
                ordered.pop(weight.name, None)
            ordered.setdefault(weight.name, trained.get(weight.name, weight))
        return list(ordered.values())

    @cached_property
    def updates(self) -> dict[str, list[Weight]]:
        """For each layer, the weights to update after its backward pass.

        A shared weight belongs to its first layer, which is the last to read it on the way back.
        """
        waiting = {weight.name: weight for weight in self.weights if weight.is_trained}
        return {
            name: [waiting.pop(own.name) for own in node.weights.values() if own.name in waiting]
            for name, node in self.nodes.items()
        }

    def in_training(self, weight: Weight) -> View:
        """The values that a training step reads."""
        return self.raw_weights.get(weight.name, weight.view)

    @cached_property
    def members_by_layer(self) -> dict[str, int]:
        """The size of the ensemble, for each layer from an `ensemble_mean` to its loss."""
        members: dict[str, int] = {}
        for loss in self.losses:
            path = [loss]
            while isinstance(path[-1].layer, AFTER_AN_ENSEMBLE) and len(path[-1].inputs) == 1:
                path.append(self.nodes[path[-1].inputs[0].layer])
            if isinstance(path[-1].layer, EnsembleMean):
                members |= {node.name: path[-1].input_shapes[0].channels for node in path}
        return members

    def shape_of(self, outlet: Connection) -> Shape:
        return self.nodes[outlet.layer].output_shapes[outlet.output]

    def is_pooled(self, layer: str) -> bool:
        """Whether its outputs have a sample for each slot."""
        return bool(self.slots) and self.nodes[layer].position_axis == SUMMARY

    def execution_order(self, training: bool) -> Iterator[tuple[LayerNode, Phase]]:
        for node in self.nodes.values():
            if node.name not in self.part.skipped:
                yield node, Phase.FORWARD
        if not training:
            return
        for node in reversed(self.nodes.values()):
            if node.trained_weights:
                yield node, Phase.CALC_GRADIENT
            if node.needs_derivative:
                yield node, Phase.CALC_DERIVATIVE
            if self.updates[node.name]:
                yield node, Phase.APPLY_GRADIENT

    def ending_at(self, layer: str) -> "NetworkGraph":
        """The graph that outputs that layer's results, after its `activation` and `flatten`."""
        if (name := normalized_name(layer)) not in self.nodes:
            raise InputError("--layer", f"there is no layer '{layer}'", nearest(name, self.nodes))
        ends = (f"{name}/flatten_realized", f"{name}/activation_realized", name)
        node = next(self.nodes[end] for end in ends if end in self.nodes)
        return replace(self, outputs=_outputs_of([node]))


def compile_graph(
    spec: ModelSpec, with_loss: bool = True, sizing: Sizing | None = None, may_train: bool = True
) -> NetworkGraph:
    """Unless it `may_train` and has a loss, the graph is for a run that changes no weight."""
    sizing = sizing or Sizing()
    listed_inputs = {connection.layer for connection in spec.model.input_layers}
    written = connect_previous(create_nodes(spec.layers, spec.model_section), listed_inputs)
    check_connected(written, spec.model)
    if spec.model.lora_rank:
        from nntcli.graph.adapters import with_adapters  # other runs need none of it

        topological_order(written)  # it follows the connections, so they must have no cycle
        written = with_adapters(written, spec)
    written = realize(written)
    topological_order(written)  # report a cycle, and not the unread layers that it causes
    ends = ends_of(written)
    if with_loss and spec.model.loss != "none":
        written = attach_loss(written, spec.model)
    nodes = finalize(topological_order(written), spec.model, sizing)
    check_shared_weights(nodes.values())
    per_token = _per_token_losses(nodes, spec)
    nodes |= {name: _with_token_mean(nodes[name], spec) for name in per_token}
    nodes = with_float32_results(with_integer_indices(nodes))
    if any(node.weight_type in FROZEN_DTYPES for node in nodes.values()):
        from nntcli.graph.rounding import with_rounded_weights  # other runs need none of it

        trains = may_train and any(isinstance(node.layer, Labelled) for node in nodes.values())
        nodes = with_rounded_weights(nodes, trains, sizing)

    # Among outputs and labels, a loss takes the place of the layer that it was attached to.
    by_section = {end.section.name: nodes[end.name] for end in ends_of(written)}
    candidates = list(nodes.values())
    if not spec.model_section.dialect.lists_in_execution_order:
        places = {section.name: index for index, section in enumerate(spec.layers)}
        candidates.sort(key=lambda node: places[node.section.name])
    inputs = [node for node in candidates if node.input_shapes and not node.inputs]
    if not inputs:
        raise InputError(spec.path, "the model has no input", "Give its first layer 'input_shape'.")
    losses = [node for node in candidates if isinstance(node.layer, Labelled)]
    shares_label = len(losses) > 1 and len(spec.model.label_layers) == 1
    if shares_label and len({node.output_shapes for node in losses}) > 1:
        cause = "one label can feed every loss only if they all have one shape"
        raise spec.model_section.error("label_layers", cause, "List them all.")
    class_weights = {}
    if with_loss:
        losses = _as_listed(spec, "label_layers", losses, shares_label)
        _check_reduction(spec, losses)
    inputs = _as_listed(spec, "input_layers", inputs)
    if with_loss and losses and spec.model.class_weight != "none":
        class_weights = _class_weights(spec, losses[0])
    return NetworkGraph(
        nodes,
        inputs,
        losses,
        _outputs_of([by_section[end.section.name] for end in ends]),
        class_weights,
        _token_means(losses),
        Part(),
        per_token_losses=per_token,
        slots=sizing.slots,
    )


def _per_token_losses(nodes: dict[str, LayerNode], spec: ModelSpec) -> frozenset[str]:
    if not spec.model.tokenizer:
        return frozenset()
    losses = (node for node in nodes.values() if type(node.layer) is CrossSoftmax)
    return frozenset(node.name for node in losses if node.output_shapes[0].height > 1)


def _with_token_mean(loss: LayerNode, spec: ModelSpec) -> LayerNode:
    """That is the default for a language model."""
    assert isinstance(loss.layer, CrossSoftmax)
    if "loss_reduction" in loss.section.entries or "loss_reduction" in spec.model_section.entries:
        return loss
    return replace(loss, layer=replace(loss.layer, loss_reduction="token_mean"))


def _class_weights(spec: ModelSpec, node: LayerNode) -> dict[str, ClassWeights]:
    """Only the first loss has class weights."""
    if not (isinstance(node.layer, Loss) and node.function in ("softmax", "sigmoid")):
        hint = "Remove it, or end the model in a softmax or a sigmoid."
        raise spec.model_section.error("class_weight", "'class_weight' needs classes", hint)
    present, absent = (
        new_tensor(f"{node.name}:{name}", node.output_shapes[0][2:], Role.CONTROL)
        for name in ClassWeights._fields
    )
    return {node.name: ClassWeights(present, absent if node.function == "sigmoid" else None)}


def _check_reduction(spec: ModelSpec, losses: list[LayerNode]) -> None:
    """The model's key applies to the softmax losses that `loss` adds, so there must be one."""
    if spec.model.loss_reduction == "token_mean" and not _token_means(losses):
        cause = "'loss_reduction' needs a softmax output, with `loss = cross` or `kld`"
        hint = "A cross_softmax layer takes the key itself."
        raise spec.model_section.error("loss_reduction", cause, hint)


def _token_means(losses: list[LayerNode]) -> dict[str, TokenMean]:
    return {
        node.name: TokenMean(
            loss=new_tensor(f"{node.name}:token_mean", (1,), Role.CONTROL),
            tokens=new_tensor(f"{node.name}:scored_tokens", (1,), Role.CONTROL),
        )
        for node in losses
        if isinstance(node.layer, CrossSoftmax) and node.layer.loss_reduction == "token_mean"
    }


def _outputs_of(nodes: list[LayerNode]) -> list[Connection]:
    return [Connection(node.name, n) for node in nodes for n in range(len(node.output_shapes))]


def _as_listed(
    spec: ModelSpec, key: str, nodes: list[LayerNode], may_omit: bool = False
) -> list[LayerNode]:
    """The nodes in the order that the model's `key` gives, if it gives one."""
    listed = [connection.layer for connection in getattr(spec.model, key)]
    by_name = {node.section.name: node for node in nodes} | {node.name: node for node in nodes}
    for name in listed:
        if name not in by_name:
            raise spec.model_section.error(
                key, f"'{name}' cannot be in {key}", nearest(name, by_name)
            )
    ordered = [by_name[name] for name in listed]
    if not ordered or may_omit:
        return list(dict.fromkeys(ordered + nodes))
    if len(ordered) != len(nodes) or set(ordered) != set(nodes):
        names = ", ".join(node.section.name for node in nodes)
        raise spec.model_section.error(key, f"{key} must list each of these once: {names}")
    return ordered
