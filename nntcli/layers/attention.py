"""Dot-product attention, and positional encoding. Sequences are 1:T:D."""

from collections.abc import Mapping, Sequence
from math import inf, log
from typing import Annotated, Literal

from nntcli.config.values import Count, Flag, Fraction, Kind, Shape, items, require
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.dropout import dropout
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.projection import ProjectingLayer, Projection
from nntcli.ops.attention import MIN_QUERIES, Attend, Scoring
from nntcli.ops.formula import exp, floor, if_greater, maximum, minimum, sin, total, value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN, View

PROJECTION_PREFIXES = {"query": "query_", "key": "key_", "value": "value_", "output": ""}
"""The projections of multi-head attention, and what the names of their weights start with."""


def _projection_names(text: str) -> tuple[str, ...]:
    names = items(text.lower())
    ordered = tuple(name for name in PROJECTION_PREFIXES if name in names)
    return require(ordered, set(ordered) == set(names))


ProjectionNames = Annotated[
    tuple[str, ...], Kind("one or more of query, key, value and output", _projection_names)
]


class AttentionLayer(Layer):
    """What `attention` and `multi_head_attention` have in common."""

    causal_mask: Flag = False

    def check_sequences(self, init: InitLayerContext, keys: int, values: int) -> None:
        """`keys` and `values` are the indices of those two among the inputs."""
        init.layout = PLAIN
        init.expect(0, "the query", 1, None, None)
        init.expect(keys, "the key", 1, init.input.height if self.causal_mask else None, None)
        init.expect(values, "the value", 1, init.inputs[keys].height, None)

    def request_caches(self, init: InitLayerContext, key_width: int, value_width: int) -> int:
        """For incremental inference. Returns the output's position axis."""
        query_axis, *other_axes = init.position_axes
        has_mask = len(init.inputs) == 4
        if query_axis == 2 and not any(other_axes) and not has_mask:
            if not self.causal_mask:
                return 2  # cross-attention to inputs that are given whole needs no cache
        elif self.causal_mask and set(init.position_axes) == {2}:
            init.request_cache("key", (init.capacity, key_width))
            init.request_cache("value", (init.capacity, value_width))
            return 2
        raise init.cannot_increment(
            "it sees later positions", "Use `causal_mask = true`, and no mask."
        )

    def attend(
        self,
        run: RunLayerContext,
        out: View,
        sequences: Sequence[View],
        scale: float,
        dropout_rate: float = 0.0,
    ) -> Ops:
        """`sequences` are the query, key and value. They and `out` are [B, T, heads, width].

        The fused `Attend` op never stores the attention weights. If something else needs them, or
        there are few queries, separate ops store them as "weights" and "dropped".
        """
        (query, key, values), masks = sequences, run.inputs[3:]
        shape = (run.batch, query.shape[2], query.shape[1], key.shape[1])
        products, scores = run.tensor("products", shape), run.tensor("scores", shape)
        needs_weights = run.caches or run.outputs[1:] or any(run.wants_derivatives[3:])
        if query.shape[1] >= MIN_QUERIES and not needs_weights:
            rate = dropout_rate if run.training else 0.0
            mask = masks[0].broadcast(shape) if masks else None
            noise = run.noise("mask", scores) if rate else None
            scoring = Scoring(float(scale), self.causal_mask, float(rate))
            statistics = run.tensor("statistics", (*shape[:2], 2, shape[2]))
            yield Attend(query, key, values, mask, noise, scoring, out, statistics)
            return
        yield matmul("bhqk <- bqhd, bkhd", products, query, key)
        score = total([value(products) * scale, *masks])
        if self.causal_mask:
            own_positions = positions(shape, 2) + run.first_position
            score = if_greater(positions(shape, 3), own_positions, -inf, score)
        weights = run.tensor("weights", shape, dtype=run.dtype)
        dropped = run.tensor("dropped", shape, dtype=run.dtype)
        yield assign(scores, score)
        yield Softmax(rows_of(weights), rows_of(scores))
        yield assign(dropped, dropout(run, value(weights), dropout_rate, weights))
        yield matmul("bqhd <- bhqk, bkhd", out, dropped, values)


def write_to_cache(run: RunLayerContext, name: str, rows: View) -> Ops:
    """Writes rows[B, n, width] into that cache, if there is one, at the step's positions."""
    if not (cache := run.caches.get(name)):
        return
    count, shape = rows.shape[1], (run.batch, cache.shape[1], 1)
    place = positions(shape, 1) - run.first_position
    if count > 1:
        index = run.tensor(f"{name}_index", shape)
        spread = run.tensor(f"{name}_spread", cache.shape)
        yield assign(index, maximum(0, minimum(count - 1, place)))
        yield Gather(spread, rows, index, run.samples)
        rows = spread
    # Earlier positions are kept, the step's own are written, and later ones are cleared.
    yield assign(cache, if_greater(0, place, cache, if_greater(count, place, rows, 0)))


class Attention(AttentionLayer, names="attention"):
    """y = softmax(query @ key.T) @ value, from the inputs query, value and, if it differs, key.

    `scaled_dot_product` divides the scores by sqrt(D). `causal_mask` hides later positions.
    """

    scaled_dot_product: Flag = False

    input_counts = range(2, 4)

    def finalize(self, init: InitLayerContext) -> Shape:
        self.check_sequences(init, keys=len(init.inputs) - 1, values=1)
        init.expect(len(init.inputs) - 1, "the key", 1, None, init.input.width)
        return init.input._replace(width=init.inputs[1].width)

    def forward(self, run: RunLayerContext) -> Ops:
        query, values, key = (run.inputs[number].transpose(0, 2, 3) for number in (0, 1, -1))
        yield from write_to_cache(run, "key", key)
        yield from write_to_cache(run, "value", values)
        key, values = run.caches.get("key", key), run.caches.get("value", values)
        scale = query.shape[2] ** -0.5 if self.scaled_dot_product else 1
        out, *sequences = (
            view.split(2, 1) for view in (run.output.transpose(0, 2, 3), query, key, values)
        )
        yield from self.attend(run, out, sequences, scale)

    def increment(self, init: InitLayerContext) -> int | None:
        return self.request_caches(init, init.input.width, init.inputs[1].width)


class MultiHeadAttention(AttentionLayer, ProjectingLayer, names="multi_head_attention"):
    """From the inputs query, key, value and an optional mask, which is added to the scores.

    The mask is heads:Tq:Tk, where C or H may be 1 for all, and may hold -infinity; a query that
    sees no key attends to nothing. `causal_mask` hides later positions. By default a head's key
    and value are D / `num_heads` wide, and the output D. `return_attention_weight` adds a second
    output: the weights from before or after dropout, by default averaged over the heads.

    `lora_rank` freezes all of the layer's weights and biases, and gives each projection in
    `lora_targets` an adapter, as in `fully_connected`.
    """

    num_heads: Count = 1
    projected_key_dim: Count | None = None
    projected_value_dim: Count | None = None
    output_shape: Count | None = None
    dropout_rate: Fraction = 0.0
    return_attention_weight: Literal["none", "before", "after"] = "none"
    average_attention_weight: Flag = True
    lora_targets: ProjectionNames = tuple(PROJECTION_PREFIXES)

    input_counts = range(3, 5)

    @property
    def projections(self) -> Mapping[str, Projection]:
        projections = {}
        for name, prefix in PROJECTION_PREFIXES.items():
            adapter = self.adapter(f"{name}_") if name in self.lora_targets else None
            projections[name] = Projection(f"{prefix}fc_weight", f"{prefix}fc_bias", adapter)
        return projections

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        self.check_sequences(init, keys=1, values=2)
        (query, key, values, *masks), heads = init.inputs, self.num_heads
        if not self.projected_key_dim and query.width % heads:
            cause = f"'num_heads' does not divide the query's width, {query.width}"
            raise init.error("num_heads", cause, "Change it, or set 'projected_key_dim'.")
        for mask in masks:
            init.limits[3] = inf
            sizes = heads if mask.channels > 1 else 1, query.height if mask.height > 1 else 1
            init.expect(3, "the mask", *sizes, key.height)
        key_dim = init.settled["projected_key_dim"] = self.projected_key_dim or query.width // heads
        value_dim = init.settled["projected_value_dim"] = self.projected_value_dim or key_dim
        width = init.settled["output_shape"] = self.output_shape or query.width
        shapes = {
            "query": (query.width, heads * key_dim),
            "key": (key.width, heads * key_dim),
            "value": (values.width, heads * value_dim),
            "output": (heads * value_dim, width),
        }
        for name, projection in self.projections.items():
            self.request_projection(init, projection, *shapes[name])
        outputs = [query._replace(width=width)]
        if self.return_attention_weight != "none":
            channels = 1 if self.average_attention_weight else heads
            outputs.append(Shape(channels, query.height, key.height))
        return outputs

    def forward(self, run: RunLayerContext) -> Ops:
        projections, heads = self.projections, []
        for name, x in zip(("query", "key", "value"), run.inputs, strict=False):
            width = run.weights[projections[name].weight].shape[1]
            projected = run.tensor(name, (run.batch, x.shape[2], width), dtype=run.dtype)
            yield from projections[name].apply(run, projected, x)
            yield from write_to_cache(run, name, projected)
            heads.append(run.caches.get(name, projected).split(2, self.num_heads))
        query, _, values = heads
        joined = run.tensor("joined", (*query.shape[:3], values.shape[3]), dtype=run.dtype)
        yield from self.attend(run, joined, heads, query.shape[3] ** -0.5, self.dropout_rate)
        yield from projections["output"].apply(run, run.output, joined)
        for out in run.outputs[1:]:
            sums = run.tensor("summed_weights", out.shape)
            weights = run.kept("weights" if self.return_attention_weight == "before" else "dropped")
            yield Sum(sums, weights)
            yield assign(out, value(sums) * (out.size / weights.size))

    def increment(self, init: InitLayerContext) -> int | None:
        if self.return_attention_weight != "none":
            raise init.cannot_increment("it returns its attention weights")
        key_width, value_width = (
            init.weights[f"{n}_fc_weight"].view.shape[1] for n in ("key", "value")
        )
        return self.request_caches(init, key_width, value_width)


class PositionalEncoding(Layer, names="positional_encoding"):
    """Adds the sine of t / 10000^(2 * floor(j / 2) / W) at row t and column j.

    Odd columns get the cosine. A sequence may have up to `max_timestep` rows.
    """

    max_timestep: Count

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        length = init.input.height
        if any(init.position_axes):
            length = max(length, init.capacity)
        if length > self.max_timestep:
            cause = (
                f"the sequence has {length} positions, and 'max_timestep' is {self.max_timestep}"
            )
            raise init.error(
                "max_timestep", cause, "Shorten the sequence, or raise 'max_timestep'."
            )
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        table = run.tensor("table", run.input.shape[2:])
        half = positions(table.shape, 1) * 0.5
        rate = exp(floor(half) * (-2 * log(10000) / table.shape[1]))
        angle = (positions(table.shape, 0) + run.first_position) * rate
        yield assign(table, sin(angle, half - floor(half)))
        yield assign(run.output, value(run.input) + table)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return ()
