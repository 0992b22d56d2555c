"""Causal attention in incremental inference: each step adds its keys and values to two caches."""

from collections.abc import Sequence

from nntcli.layers.context import RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.ops.cached_attention import AppendToCache, AttendToCache
from nntcli.ops.tensor import View


def attend_with_caches(
    run: RunLayerContext, out: View, sequences: Sequence[View], scale: float
) -> Ops:
    """`sequences` are the step's query, key and value. They and `out` are [B, T, heads, width]."""
    query, new_keys, new_values = sequences
    keys, values = (run.caches[name].split(2, new_keys.shape[2]) for name in ("key", "value"))
    yield AppendToCache(keys, new_keys)
    yield AppendToCache(values, new_values)
    yield AttendToCache(out, query, keys, values, scale)
