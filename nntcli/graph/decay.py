"""Whether AdamW's `layer_decay` has an effect on a model."""

from nntcli.config.optimizers import AdamW
from nntcli.config.spec import ModelSpec
from nntcli.graph.node import create_node

DECAY_KEYS = ("weight_decay", "bias_decay")


def layer_decay_in_force(spec: ModelSpec) -> str | None:
    """AdamW's `layer_decay`, or None if the model trains the same with either value."""
    if not isinstance(spec.optimizer, AdamW):
        return None
    layers = [create_node(section).layer.values() for section in spec.layers]
    stated = [keys[key] for keys in layers for key in DECAY_KEYS if keys.get(key) is not None]
    if any(stated) or (stated and spec.optimizer.weight_decay):
        return spec.optimizer.layer_decay
    return None
