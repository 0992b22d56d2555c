"""Causal attention in incremental inference: each step adds its keys and values to two caches."""

from collections.abc import Sequence

from nntcli.layers.context import RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.ops.attention import MIN_QUERIES, Attend, Scoring
from nntcli.ops.cached_attention import AppendToCache, AttendToCache
from nntcli.ops.controls import FIRST_POSITION
from nntcli.ops.tensor import View


def attend_with_caches(
    run: RunLayerContext, out: View, sequences: Sequence[View], scale: float
) -> Ops:
    """`sequences` are the step's query, key and value. They and `out` are [B, T, heads, width]."""
    query, new_keys, new_values = sequences
    keys, values = (run.caches[name].split(2, new_keys.shape[2]) for name in ("key", "value"))
    yield AppendToCache(keys, new_keys)
    yield AppendToCache(values, new_values)
    batch, queries, heads, _ = query.shape
    if queries < MIN_QUERIES:
        yield AttendToCache(out, query, keys, values, scale)
        return
    scoring = Scoring(float(scale), is_causal=True, dropout_rate=0.0)
    statistics = run.tensor("statistics", (batch, heads, 2, queries))
    yield Attend(query, keys, values, None, None, scoring, out, statistics, FIRST_POSITION)
