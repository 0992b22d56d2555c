"""Checks how a model's layers refer to each other: what they read, and whose weights they use."""

from collections import Counter
from collections.abc import Collection
from itertools import pairwise

from nntcli.config.backbone import is_whole, unknown_layer_hint
from nntcli.config.keys import Keys
from nntcli.config.mistakes import Mistakes
from nntcli.config.source import Section, normalized_name
from nntcli.config.spec import ModelKeys
from nntcli.config.values import Connections
from nntcli.errors import InputError
from nntcli.graph.diagnosis import missing_shape_error
from nntcli.graph.node import LayerNode, create_node
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.loss import Labelled
from nntcli.wording import closest

WEIGHT_PREFIX_HINT = (
    "To give its weights that name without sharing them, write 'weight_prefix' instead."
)


class _Inputs(Keys):
    input_layers: Connections = ()


def create_nodes(sections: list[Section], model: Section) -> list[LayerNode]:
    """Reports the mistakes of all layers together."""
    nodes = []
    faulty: set[object] = set()  # so that thousands of copies of a block are diagnosed once
    with Mistakes(model.origin.source) as mistakes:
        for section in sections:
            is_unloaded_backbone = section.is_backbone  # its error is already reported
            if is_unloaded_backbone or (faulty and _as_written(section) in faulty):
                continue
            try:
                nodes.append(create_node(section))
            except InputError as error:
                faulty.add(_as_written(section))
                mistakes.add(error)
        if nodes and nodes[0].section is sections[0] and nodes[0].reads_previous:
            mistakes.add(missing_shape_error(sections[0]))
        if is_whole(sections):
            _check_input_names(sections, model, nodes, mistakes)
            _check_sharing_names(sections, mistakes)
    return nodes


def _as_written(section: Section) -> object:
    """A key that is equal for all the copies of one layer of a block."""
    own = {k: v for k, v in section.entries.items() if k not in ("input_layers", "shared_from")}
    return section.origin, *own.items()


def _check_input_names(
    sections: list[Section], model: Section, nodes: list[LayerNode], mistakes: Mistakes
) -> None:
    """Refuses unknown names in `input_layers`, even in sections that could not become nodes."""
    inputs = {node.name: node.inputs for node in nodes}
    known = {section.name for section in sections}
    for section in (model, *sections):
        if section.name not in inputs:
            with mistakes.collecting():
                inputs[section.name] = _Inputs.parse(section, others=section.entries).input_layers
        for name, _ in inputs.get(section.name, ()):
            if name not in known:
                known.add(name)  # one message for each name
                hint = unknown_layer_hint(name, [each for each in sections if each is not section])
                mistakes.add(section.error("input_layers", f"there is no layer '{name}'", hint))


def _scope_of(section: Section) -> str:
    entry = section.entries.get("shared_from") or section.entries.get("weight_prefix")
    return normalized_name(entry.text) if entry and entry.text else section.name


def _names_another(section: Section) -> bool:
    """Whether `shared_from` names neither the layer nor, if it is unrolled, its original."""
    if "shared_from" not in section.entries:
        return False
    return not f"{section.name}/".startswith(f"{_scope_of(section)}/")


def _must_share(section: Section) -> bool:
    """Whether it is an error if this section's `shared_from` shares nothing. INI allows that."""
    return (
        section.dialect.is_strict
        and _names_another(section)
        and not section.entries["shared_from"].is_implied
    )


def _check_sharing_names(sections: list[Section], mistakes: Mistakes) -> None:
    scopes = {section.name: _scope_of(section) for section in sections}
    uses = Counter(scopes.values())
    reported = set()
    for section in filter(_must_share, sections):
        scope, origin = scopes[section.name], section.origin_of("shared_from")
        if uses[scope] > 1 or origin in reported:
            continue
        reported.add(origin)
        cause = f"shares its weights with nobody: no other layer has those of '{scope}'"
        if scope in scopes:
            hint = f"[{scope}] uses those of '{scopes[scope]}', so write that."
        elif meant := closest(scope, sorted(uses.keys() - {scope})):
            hint = f"Did you mean '{meant}'?"
        else:
            hint = f"Name another layer. {WEIGHT_PREFIX_HINT}"
        mistakes.add(section.error("shared_from", cause, hint))


def sharing_with_nobody(nodes: Collection[LayerNode]) -> list[LayerNode]:
    """The finalized nodes that have a `shared_from`, but share no weight with another node."""
    users = Counter(weight.name for node in nodes for weight in node.weights.values())
    scopes = Counter(node.weight_scope for node in nodes)

    def shares(node: LayerNode) -> bool:
        if not node.weights:
            return scopes[node.weight_scope] > 1
        return any(users[weight.name] > 1 for weight in node.weights.values())

    return [
        node
        for node in nodes
        if node.keys.shared_from and _names_another(node.section) and not shares(node)
    ]


def check_shared_weights(nodes: Collection[LayerNode]) -> None:
    """Refuses a `shared_from` that names a layer without weights, or with other weights."""
    with Mistakes() as mistakes:
        for node in sharing_with_nobody(nodes):
            if node.weights and _must_share(node.section):
                names = " or ".join(f"'{weight.name}'" for weight in node.weights.values())
                cause = f"shares its weights with nobody: no other layer has {names}"
                hint = f"Name a layer of the type {node.layer.type}. {WEIGHT_PREFIX_HINT}"
                if node.layer.type == "fully_connected":
                    hint += " To use an embedding's table, write 'tied_to'."
                mistakes.add(node.section.error("shared_from", cause, hint))


def check_connected(nodes: list[LayerNode], model: ModelKeys) -> None:
    """Refuses a layer that was meant to read the one before it, but has an input of its own.

    The earlier layer would become an output of the model, which leads to confusing errors about
    its loss or its labels.
    """
    used = {source for node in nodes for source, _ in node.inputs}
    listed = {connection.layer for connection in model.input_layers}
    for previous, node in pairwise(nodes):
        if node.inputs or not node.keys.input_shape or node.name in listed:
            continue
        if previous.name in used or isinstance(previous.layer, Labelled):
            continue
        is_strict = node.section.dialect.is_strict
        is_input = previous.layer.type.startswith(("input", "preprocess_"))
        cannot_take_loss = model.loss == "cross" and not _gives_probabilities(previous)
        backbone = node.section.backbone
        if backbone and backbone is not previous.section.backbone:
            if backbone.dialect.is_strict or is_input or cannot_take_loss:
                raise _unconnected_backbone_error(backbone, node, previous)
        elif node.layer.type != "input" and (cannot_take_loss or (is_strict and is_input)):
            cause = f"'input_shape' makes it another input, and nothing reads [{previous.name}]"
            hint = "Remove 'input_shape': it is worked out."
            raise node.section.error("input_shape", cause, hint)


def _gives_probabilities(node: LayerNode) -> bool:
    owner = node.layer if isinstance(node.layer, ActivationLayer) else node.keys
    return owner.activation in ("softmax", "sigmoid")


def _unconnected_backbone_error(
    backbone: Section, first: LayerNode, previous: LayerNode
) -> InputError:
    cause = (
        f"the backbone is not connected to [{previous.name}]: it has an input of its own, "
        f"[{first.name}]"
    )
    hint = f"Add {backbone.dialect.setting('input_layers', previous.name)} to the backbone."
    return backbone.error("backbone", cause, hint)
