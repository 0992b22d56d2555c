"""Merges LoRA adapters into their weights, giving a model without adapters that predicts the same.

Layers that share a weight but adapt it differently cannot go on sharing it. Each group of layers
that agree then gets its own copy. So does an adapted layer that is tied to an embedding.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, count

from nntcli.config.source import Entry, Section, normalized_name
from nntcli.graph.node import LayerNode
from nntcli.training.model import Model
from nntcli.weights.checkpoint import Checkpoint
from nntcli.weights.nntrainer_bin import UNSHARED_KEY
from nntcli.weights.values import Array, Arrays, ArrayValues

LORA_KEYS = ("lora_rank", "lora_alpha", "lora_targets", "lora_initializer")

Adaptation = frozenset[tuple[str, str, float]]
"""For each weight that a layer adapts: its key in the layer, its full name and LoRA's scale."""


class LoraMerge:
    def __init__(self, adapted: Model) -> None:
        self._adapted = adapted
        self.unshared = _new_scopes(adapted.graph.nodes)
        """The new `weight_prefix` of each layer whose weights are no longer shared as before."""
        layers = [self._without_adapters(section) for section in adapted.spec.layers]
        spec = replace(
            adapted.spec,
            model=replace(adapted.spec.model, lora_rank=0, lora_alpha=None, lora_targets=()),
            model_section=self._without_adapters(adapted.spec.model_section),
            layers=layers,
        )
        self.model = Model(spec, adapted.mode, adapted.threads)

    def weights(self, adapted: Arrays) -> Checkpoint:
        """The merged model's weights, in its own order, which a .bin depends on."""
        users = {
            weight.name: (self._adapted.graph.nodes[node.name], key)
            for node in self.model.graph.nodes.values()
            for key, weight in node.weights.items()
        }
        arrays = {name: _merged_weight(*user, adapted) for name, user in users.items()}
        merged = self.model.checkpoint(
            lambda view: ArrayValues(arrays[view.tensor.name]), with_state=False
        )
        return replace(merged, notes={UNSHARED_KEY: "true"}) if self.unshared else merged

    def weight(self, layer: str, key: str, adapted: Checkpoint) -> Array:
        """One weight of the merged model. Only what it is made of is read."""
        node = self._adapted.graph.nodes[layer]
        adapters = [p.adapter for p in node.projections if p.weight == key and p.adapter]
        keys = [key, *(factor for adapter in adapters for factor in (adapter.a, adapter.b))]
        names = (node.weights[each].name for each in keys)
        return _merged_weight(node, key, {name: adapted.weights[name].read_all() for name in names})

    def _without_adapters(self, section: Section) -> Section:
        entries = {key: entry for key, entry in section.entries.items() if key not in LORA_KEYS}
        if scope := self.unshared.get(section.name):
            entries.pop("shared_from", None)
            entries.pop("weight_prefix", None)
            if scope != section.name:
                entries["weight_prefix"] = Entry(scope, section.origin)
            if _adaptation(self._adapted.graph.nodes[section.name]):
                entries.pop("tied_to", None)
        return replace(section, entries=entries)


def _merged_weight(node: LayerNode, key: str, arrays: Arrays) -> Array:
    """weight + scale * loraA @ loraB for an adapted weight; any other as it is."""
    weight = arrays[node.weights[key].name]
    for projection in node.projections:
        if projection.weight == key and (adapter := projection.adapter):
            a = arrays[node.weights[adapter.a].name].astype("float32")
            b = arrays[node.weights[adapter.b].name].astype("float32")
            base = weight.T if projection.tied_to else weight
            merged: Array = base + adapter.scale * (a @ b)
            return merged.astype(weight.dtype, order="C")
    return weight


def _adaptation(node: LayerNode) -> Adaptation:
    """Layers of one scope share their adapters' values too, so only this can differ among them."""
    return frozenset(
        (projection.weight, node.weights[projection.weight].name, projection.adapter.scale)
        for projection in node.projections
        if projection.adapter
    )


def _new_scopes(nodes: dict[str, LayerNode]) -> dict[str, str]:
    sharers: dict[str, list[LayerNode]] = defaultdict(list)
    for node in nodes.values():
        if node.weights:
            sharers[node.weight_scope].append(node)
    taken = set(sharers)
    scopes: dict[str, str] = {}
    for scope, users in sharers.items():
        if not _adapt_differently(users):
            continue
        groups: dict[Adaptation, list[str]] = defaultdict(list)
        for node in users:
            groups[_adaptation(node)].append(node.name)
        for names in groups.values():
            # A group that has the scope's own layer keeps the name; others take a member's.
            new_scope = scope if scope in names else _free_scope(names, taken)
            taken.add(new_scope)
            scopes |= dict.fromkeys(names, new_scope)
    # An adapted layer and its embedding stop sharing the table, but keep their scopes.
    for node in nodes.values():
        for projection in node.projections:
            if projection.tied_to and projection.adapter:
                for name in (normalized_name(projection.tied_to), node.name):
                    scopes.setdefault(name, nodes[name].weight_scope)
    return scopes


def _adapt_differently(nodes: list[LayerNode]) -> bool:
    adapted_keys = {key for node in nodes for key, _, _ in _adaptation(node)}
    return len({_adaptation(node) for node in nodes if adapted_keys & node.weights.keys()}) > 1


def _free_scope(layers: list[str], taken: set[str]) -> str:
    numbered = (f"{layers[0]}/merged{number}" for number in count(1))
    return next(name for name in chain(layers, numbered) if name not in taken)
