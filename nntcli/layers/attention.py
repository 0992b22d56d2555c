"""Dot-product attention. Sequences are 1:T:D."""

from collections.abc import Sequence
from math import inf

from nntcli.config.values import Flag, Shape
from nntcli.layers.cached_attention import attend_with_caches
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.dropout import dropout
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.attention import MIN_QUERIES, Attend, Scoring
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.ops.formula import if_greater, total, value
from nntcli.ops.map import assign, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN, View


class AttentionLayer(Layer):
    """What `attention` and `multi_head_attention` have in common."""

    causal_mask: Flag = False
    """Whether each position sees only itself and the positions before it."""

    def check_sequences(self, init: InitLayerContext, keys: int, values: int) -> None:
        """`keys` and `values` are the indices of those two among the inputs."""
        init.layout = PLAIN
        init.expect(0, "the query", 1, None, None)
        init.expect(keys, "the key", 1, init.input.height if self.causal_mask else None, None)
        init.expect(values, "the value", 1, init.inputs[keys].height, None)

    def request_caches(
        self, init: InitLayerContext, key_width: int, value_width: int, dtype: DType = FLOAT32
    ) -> int:
        """For incremental inference. Returns the output's position axis."""
        query_axis, *other_axes = init.position_axes
        other_axes = other_axes or [query_axis]  # one input is also the key and the value
        has_mask = len(init.inputs) == 4
        if query_axis == 2 and not any(other_axes) and not has_mask:
            if not self.causal_mask:
                return 2  # cross-attention to inputs that are given whole needs no cache
        elif self.causal_mask and set(init.position_axes) == {2}:
            init.request_cache("key", (init.capacity, key_width), dtype)
            init.request_cache("value", (init.capacity, value_width), dtype)
            return 2
        raise init.cannot_increment(
            "it sees later positions", "Use `causal_mask = true`, and no mask."
        )

    def pack(self, init: InitLayerContext) -> int | None:
        if len(init.inputs) == 4:
            raise init.cannot_pack("it has a mask", "Remove it: texts are not padded.")
        if set(init.position_axes) != {2}:
            raise init.cannot_pack("only some of its inputs are the text")
        return 2

    def attend(
        self,
        run: RunLayerContext,
        out: View,
        sequences: Sequence[View],
        scale: float,
        dropout_rate: float = 0.0,
    ) -> Ops:
        """`sequences` are the query, key and value. They and `out` are [B, T, heads, width].

        The key and value may have fewer heads, each of which serves a group of the query's.
        The fused `Attend` op never stores the attention weights. If something else needs them, or
        there are few queries, separate ops store them as "weights" and "dropped".
        """
        if run.caches:
            yield from attend_with_caches(run, out, sequences, scale)
            return
        (query, key, values), masks = sequences, run.inputs[3:]
        shape = (run.batch, query.shape[2], query.shape[1], key.shape[1])
        products, scores = run.tensor("products", shape), run.tensor("scores", shape)
        needs_weights = run.outputs[1:] or any(run.wants_derivatives[3:])
        if run.packed or (query.shape[1] >= MIN_QUERIES and not needs_weights):
            rate = dropout_rate if run.training else 0.0
            mask = masks[0].broadcast(shape) if masks else None
            noise = run.noise("mask", scores) if rate else None
            scoring = Scoring(float(scale), self.causal_mask, float(rate))
            statistics = run.tensor("statistics", (*shape[:2], 2, shape[2]))
            starts = run.packed.starts if run.packed else None
            yield Attend(query, key, values, mask, noise, scoring, out, statistics, starts=starts)
            return
        groups = key.shape[2]
        yield matmul("bghqk <- bqghd, bkgd", products.split(1, groups), query.split(2, groups), key)
        score = total([value(products) * scale, *masks])
        if self.causal_mask:
            score = if_greater(positions(shape, 3), positions(shape, 2), -inf, score)
        weights = run.tensor("weights", shape, dtype=run.dtype)
        dropped = run.tensor("dropped", shape, dtype=run.dtype)
        yield assign(scores, score)
        yield Softmax(rows_of(weights), rows_of(scores))
        yield assign(dropped, dropout(run, value(weights), dropout_rate, weights))
        yield matmul("bqghd <- bghqk, bkgd", out.split(2, groups), dropped.split(1, groups), values)


class Attention(AttentionLayer, names="attention"):
    """Dot-product attention, without weights of its own.

    The inputs are the query, the value and, if it differs from the value, the key. Each is a
    sequence 1:T:D. y = softmax(query @ key.T) @ value.
    """

    scaled_dot_product: Flag = False
    """Whether the scores are divided by the square root of the query's width."""

    input_counts = range(2, 4)

    def finalize(self, init: InitLayerContext) -> Shape:
        self.check_sequences(init, keys=len(init.inputs) - 1, values=1)
        init.expect(len(init.inputs) - 1, "the key", 1, None, init.input.width)
        return init.input._replace(width=init.inputs[1].width)

    def forward(self, run: RunLayerContext) -> Ops:
        query, values, key = (run.inputs[number].transpose(0, 2, 3) for number in (0, 1, -1))
        scale = query.shape[2] ** -0.5 if self.scaled_dot_product else 1
        out, *sequences = (
            view.split(2, 1) for view in (run.output.transpose(0, 2, 3), query, key, values)
        )
        yield from self.attend(run, out, sequences, scale)

    def increment(self, init: InitLayerContext) -> int | None:
        return self.request_caches(init, init.input.width, init.inputs[1].width)
