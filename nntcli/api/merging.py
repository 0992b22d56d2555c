"""Merges LoRA adapters into their weights, giving a model without adapters that predicts the same.

Layers that share a weight but adapt it differently cannot go on sharing it. Each group of layers
that agree then gets its own copy.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, count

from nntcli.config.source import Entry, Section
from nntcli.graph.node import LayerNode
from nntcli.layers.dense import FullyConnected
from nntcli.training.model import Model
from nntcli.weights.checkpoint import Array, Arrays, Checkpoint
from nntcli.weights.nntrainer_bin import UNSHARED_KEY
from nntcli.weights.values import ArrayValues

LORA_KEYS = ("lora_rank", "lora_alpha")


class LoraMerge:
    def __init__(self, adapted: Model) -> None:
        self._adapted = adapted
        self.unshared = _new_scopes([node for node in adapted.graph.nodes.values() if node.weights])
        """The new `weight_prefix` of each layer whose weights are no longer shared as before."""
        layers = [self._without_adapters(section) for section in adapted.spec.layers]
        self.model = Model(replace(adapted.spec, layers=layers), adapted.mode, adapted.threads)

    def weights(self, adapted: Arrays) -> Checkpoint:
        """Those of the merged model, in its own order, which a .bin depends on."""
        users = {
            weight.name: (self._adapted.graph.nodes[node.name], key)
            for node in self.model.graph.nodes.values()
            for key, weight in node.weights.items()
        }
        arrays = {name: _effective_weight(*user, adapted) for name, user in users.items()}
        merged = self.model.checkpoint(
            lambda view: ArrayValues(arrays[view.tensor.name]), with_state=False
        )
        return replace(merged, notes={UNSHARED_KEY: "true"}) if self.unshared else merged

    def _without_adapters(self, section: Section) -> Section:
        entries = {key: entry for key, entry in section.entries.items() if key not in LORA_KEYS}
        if scope := self.unshared.get(section.name):
            entries.pop("shared_from", None)
            entries.pop("weight_prefix", None)
            if scope != section.name:
                entries["weight_prefix"] = Entry(scope, section.origin)
        return replace(section, entries=entries)


def _effective_weight(node: LayerNode, key: str, arrays: Arrays) -> Array:
    """weight + scale * loraA @ loraB for an adapted weight; any other as it is."""
    weight = arrays[node.weights[key].name]
    scale = _lora_scale(node)
    if scale is None or key != "weight":
        return weight
    low, high = (arrays[node.weights[name].name].astype("float32") for name in ("loraA", "loraB"))
    merged: Array = weight + scale * (low @ high)
    return merged.astype(weight.dtype)


def _new_scopes(nodes: list[LayerNode]) -> dict[str, str]:
    """Layers of one scope share their adapters too, so only the adapters' scale can differ."""
    sharers: dict[str, list[LayerNode]] = defaultdict(list)
    for node in nodes:
        sharers[node.weight_scope].append(node)
    taken = set(sharers)
    scopes: dict[str, str] = {}
    for scope, users in sharers.items():
        if len({_lora_scale(node) for node in users if "weight" in node.weights}) < 2:
            continue
        groups: dict[float | None, list[str]] = defaultdict(list)
        for node in users:
            groups[_lora_scale(node)].append(node.name)
        for names in groups.values():
            # A group that has the scope's own layer keeps the name; others take a member's.
            new_scope = scope if scope in names else _free_scope(names, taken)
            taken.add(new_scope)
            scopes |= dict.fromkeys(names, new_scope)
    return scopes


def _free_scope(layers: list[str], taken: set[str]) -> str:
    numbered = (f"{layers[0]}/merged{number}" for number in count(1))
    return next(name for name in chain(layers, numbered) if name not in taken)


def _lora_scale(node: LayerNode) -> float | None:
    if isinstance(node.layer, FullyConnected) and node.layer.lora_rank:
        return node.layer.lora_scale
    return None
