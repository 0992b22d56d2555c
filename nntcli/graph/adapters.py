"""Applies the model's `lora_` keys: gives projections their adapters, and freezes the rest.

Layers that are `fresh`, or that state `trainable: true`, are trained in full. A layer's own
`lora_` keys take precedence over the model's.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from nntcli.config.source import is_within
from nntcli.config.spec import ModelSpec
from nntcli.graph.node import LayerNode
from nntcli.graph.realizers import ends_of
from nntcli.layers.activation import ActivationLayer
from nntcli.layers.dense import FullyConnected
from nntcli.layers.loss import Labelled
from nntcli.layers.projection import ProjectingLayer
from nntcli.layers.shapes import Reshaping
from nntcli.wording import nearest

AFTER_A_HEAD = (ActivationLayer, Reshaping, Labelled)


def with_adapters(nodes: list[LayerNode], spec: ModelSpec) -> list[LayerNode]:
    """`nodes` are connected, but not yet realized or finalized."""
    in_full = {node.name for node in nodes if _is_trained_in_full(node, spec)}
    candidates = [
        node
        for node in nodes
        if node.projections and node.keys.trainable and node.name not in in_full
    ]
    targets = _named_targets(candidates, spec) or _default_targets(candidates, nodes)
    if not targets:
        cause = "'lora_rank' finds no projection to adapt, apart from the head and fresh layers"
        hint = "Name layers in 'lora_targets', or set 'lora_rank' to 0."
        raise spec.model_section.error("lora_rank", cause, hint)
    result = []
    for node in nodes:
        if node.name in targets or (node.projections and "lora_rank" in node.section.entries):
            result.append(_adapted(node, targets.get(node.name, ()), spec))
        elif node.name in in_full:
            result.append(node)
        else:
            result.append(replace(node, keys=replace(node.keys, trainable=False)))
    return result


def _is_trained_in_full(node: LayerNode, spec: ModelSpec) -> bool:
    is_stated = "trainable" in node.section.entries and node.keys.trainable
    return is_stated or any(is_within(node.name, name) for name, _ in spec.model.fresh)


def _default_targets(
    candidates: list[LayerNode], nodes: list[LayerNode]
) -> dict[str, tuple[str, ...]]:
    heads = _heads(nodes)
    return {node.name: tuple(_paths(node)) for node in candidates if node.name not in heads}


def _heads(nodes: list[LayerNode]) -> set[str]:
    """The dense layers that make the model's outputs, but for activations, reshaping or a loss."""
    by_name = {node.name: node for node in nodes}
    heads = set()
    for node in ends_of(nodes):
        while len(node.inputs) == 1 and isinstance(node.layer, AFTER_A_HEAD):
            node = by_name[node.inputs[0].layer]
        if isinstance(node.layer, FullyConnected):
            heads.add(node.name)
    return heads


def _named_targets(candidates: list[LayerNode], spec: ModelSpec) -> dict[str, tuple[str, ...]]:
    """For each layer that `lora_targets` names, the projections that it names."""
    targets: dict[str, tuple[str, ...]] = {}
    paths = [(node, *pair) for node in candidates for pair in _paths(node).items()]
    for name, _ in spec.model.lora_targets:
        matches = [(node.name, each) for node, each, path in paths if _matches(node, path, name)]
        if not matches:
            known = dict.fromkeys(_endings(path)[-1] for _, _, path in paths)
            cause = f"'{name}' names no projection of a layer that is neither fresh nor frozen"
            raise spec.model_section.error("lora_targets", cause, nearest(name, known))
        for layer, projection in matches:
            targets[layer] = (*targets.get(layer, ()), projection)
    return targets


def numbered_targets(nodes: Iterable[LayerNode], spec: ModelSpec) -> list[str]:
    """`lora_targets` for a model whose repeats are written out, where `block/gate` names none."""
    targets = [
        node.section.numbered(name)
        for node in nodes
        if isinstance(node.layer, ProjectingLayer)
        for projection, path in _paths(node).items()
        for name, _ in spec.model.lora_targets
        if node.layer.projections[projection].adapter and _matches(node, path, name)
    ]
    return list(dict.fromkeys(targets))


def _paths(node: LayerNode) -> dict[str, str]:
    """What `lora_targets` calls each projection: `block0/gate`, or `block0/attention/query`."""
    assert isinstance(node.layer, ProjectingLayer)
    if "lora_targets" in node.layer.declared():
        return {name: f"{node.name}/{name}" for name in node.layer.projections}
    return dict.fromkeys(node.layer.projections, node.name)


def _endings(path: str) -> list[str]:
    """a/b.c gives a/b.c, b.c and c."""
    return [path, *(path[separator.end() :] for separator in re.finditer("[/.]", path))]


def _matches(node: LayerNode, path: str, name: str) -> bool:
    is_named_whole = is_within(path, node.section.numbered(name))
    return is_named_whole or any(is_within(ending, name) for ending in _endings(path))


def _adapted(node: LayerNode, projections: tuple[str, ...], spec: ModelSpec) -> LayerNode:
    keys: dict[str, object] = {
        "lora_rank": spec.model.lora_rank,
        "lora_alpha": spec.model.lora_alpha,
        "lora_initializer": "peft",
    }
    if projections and "lora_targets" in node.layer.declared():
        keys["lora_targets"] = tuple(name for name in _paths(node) if name in projections)
    inherited = {key: value for key, value in keys.items() if key not in node.section.entries}
    return replace(node, layer=replace(node.layer, **inherited))
