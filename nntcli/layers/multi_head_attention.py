"""Multi-head attention, with its projections, grouped heads and norms."""

from collections.abc import Generator, Mapping
from math import inf
from typing import Annotated, Literal

from nntcli.config.values import Count, Flag, Fraction, Kind, Positive, Shape, items, require
from nntcli.layers.attention import AttentionLayer
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Ops
from nntcli.layers.positions import position_numbers
from nntcli.layers.projection import ProjectingLayer, Projection
from nntcli.layers.rotary import RotatingLayer
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.rotary import Rotate
from nntcli.ops.row_norm import NormalizeRows
from nntcli.ops.tensor import View

PROJECTION_PREFIXES = {"query": "query_", "key": "key_", "value": "value_", "output": ""}
"""The projections of multi-head attention, and what the names of their weights start with."""


def _projection_names(text: str) -> tuple[str, ...]:
    names = items(text.lower())
    ordered = tuple(name for name in PROJECTION_PREFIXES if name in names)
    return require(ordered, set(ordered) == set(names))


ProjectionNames = Annotated[
    tuple[str, ...], Kind("one or more of query, key, value and output", _projection_names)
]


class MultiHeadAttention(
    RotatingLayer, AttentionLayer, ProjectingLayer, names="multi_head_attention"
):
    """The attention layer of a transformer, with its four learned projections.

    It takes one sequence 1:T:D, which attends to itself, or a query, a key, a value and an optional
    mask. The mask is added to the scores. It is heads:Tq:Tk, where C or H may be 1 for all, and may
    hold -infinity; a query that sees no key attends to nothing.

    After any `query_key_norm`, `rotary_base` turns columns j and j + d / 2 of a query or key that
    is d wide by the angle position / base^(2j / d). The `rotary_scaling` `linear` divides all
    angles by `rotary_factor`. `llama3` divides the slow ones, keeps the fast ones, and blends the
    two in between.
    """

    num_heads: Count = 1
    """The number of query heads."""
    num_key_value_heads: Count | None = None
    """The number of key and value heads; by default `num_heads`. If there are fewer, each serves a
    group of neighbouring query heads."""
    projected_key_dim: Count | None = None
    """The width of a head's query and key; by default D / `num_heads`."""
    projected_value_dim: Count | None = None
    """The width of a head's value; by default that of its key."""
    output_shape: Count | None = None
    """The width of the output; by default D."""
    disable_output_bias: Flag = False
    """Whether to leave out the bias of the output projection alone."""
    score_scale: Positive | None = None
    """What the scores are multiplied by; by default 1 / sqrt(`projected_key_dim`)."""
    query_key_norm: Flag = False
    """Whether an RMS norm is applied to each head's query and key."""
    epsilon: Positive = 1e-6
    """The epsilon of `query_key_norm`."""
    dropout_rate: Fraction = 0.0
    """In training, the probability that an attention weight is zeroed."""
    return_attention_weight: Literal["none", "before", "after"] = "none"
    """Add a second output with the attention weights, from before or after dropout."""
    average_attention_weight: Flag = True
    """Whether that second output is the mean over the heads."""
    lora_targets: ProjectionNames = tuple(PROJECTION_PREFIXES)
    """The projections that get an adapter if there is a `lora_rank`."""

    input_counts = range(1, 5)

    @property
    def projections(self) -> Mapping[str, Projection]:
        projections = {}
        for name, prefix in PROJECTION_PREFIXES.items():
            adapter = self.adapter(f"{name}_") if name in self.lora_targets else None
            bias = "" if name == "output" and self.disable_output_bias else f"{prefix}fc_bias"
            projections[name] = Projection(f"{prefix}fc_weight", bias, adapter)
        return projections

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        query, key, values = self._checked_inputs(init)
        heads = self.num_heads
        groups = init.settled["num_key_value_heads"] = self.num_key_value_heads or heads
        if heads % groups:
            cause = f"'num_key_value_heads' does not divide 'num_heads', which is {heads}"
            raise init.error("num_key_value_heads", cause)
        if not self.projected_key_dim and query.width % heads:
            cause = f"'num_heads' does not divide the query's width, {query.width}"
            raise init.error("num_heads", cause, "Change it, or set 'projected_key_dim'.")
        key_dim = init.settled["projected_key_dim"] = self.projected_key_dim or query.width // heads
        value_dim = init.settled["projected_value_dim"] = self.projected_value_dim or key_dim
        width = init.settled["output_shape"] = self.output_shape or query.width
        self.check_rotation(init, key_dim)
        shapes = {
            "query": (query.width, heads * key_dim),
            "key": (key.width, groups * key_dim),
            "value": (values.width, groups * value_dim),
            "output": (heads * value_dim, width),
        }
        for name, projection in self.projections.items():
            self.request_projection(init, projection, *shapes[name])
        if self.query_key_norm:
            for name in ("query_gamma", "key_gamma"):
                init.request_weight(
                    name,
                    (key_dim,),
                    "ones",
                    decay=self.weight_decay,
                    has_gradient=not self.lora_rank,
                )
        outputs = [query._replace(width=width)]
        if self.return_attention_weight != "none":
            channels = 1 if self.average_attention_weight else heads
            outputs.append(Shape(channels, query.height, key.height))
        return outputs

    def forward(self, run: RunLayerContext) -> Ops:
        positions = (yield from position_numbers(run)) if self.rotary_base else None
        sequences = []
        for name, number in self.sources(len(run.inputs)).items():
            # In incremental cross-attention the keys are given whole, and so start at position 0.
            own = positions if name == "query" or run.caches or run.packed else None
            heads = yield from self._project(run, name, run.inputs[number], own)
            sequences.append(heads)
        query, _, values = sequences
        joined = run.tensor("joined", (*query.shape[:3], values.shape[3]), dtype=run.dtype)
        scale = self.scale(query.shape[3])
        yield from self.attend(run, joined, sequences, scale, self.dropout_rate)
        yield from self.projections["output"].apply(run, run.output, joined)
        for out in run.outputs[1:]:
            sums = run.tensor("summed_weights", out.shape)
            weights = run.kept("weights" if self.return_attention_weight == "before" else "dropped")
            yield Sum(sums, weights)
            yield assign(out, value(sums) * (out.size / weights.size))

    def sources(self, inputs: int) -> dict[str, int]:
        """Which of that many inputs is the query, the key and the value."""
        return {name: n if inputs > 1 else 0 for n, name in enumerate(("query", "key", "value"))}

    def scale(self, key_width: int) -> float:
        """What the product of a query and a key is multiplied by."""
        return self.score_scale or key_width**-0.5

    def increment(self, init: InitLayerContext) -> int | None:
        if self.return_attention_weight != "none":
            raise init.cannot_increment("it returns its attention weights")
        key_width, value_width = (
            init.weights[f"{n}_fc_weight"].view.shape[1] for n in ("key", "value")
        )
        return self.request_caches(init, key_width, value_width, init.activation_dtype)

    def pack(self, init: InitLayerContext) -> int | None:
        if self.return_attention_weight != "none":
            raise init.cannot_pack("it returns its attention weights")
        return super().pack(init)

    def _checked_inputs(self, init: InitLayerContext) -> list[Shape]:
        """The shapes of the query, the key and the value."""
        if len(init.inputs) == 2:
            cause = f"has 2 inputs, but {self.type} takes 1, 3 or 4"
            hint = "List the query, key and value; a layer may be listed more than once."
            raise init.error("input_layers", cause, hint)
        sources = self.sources(len(init.inputs))
        self.check_sequences(init, keys=sources["key"], values=sources["value"])
        query, key, values = (init.inputs[number] for number in sources.values())
        for mask in init.inputs[3:]:
            init.limits[3] = inf
            heads = self.num_heads if mask.channels > 1 else 1
            init.expect(3, "the mask", heads, query.height if mask.height > 1 else 1, key.height)
        return [query, key, values]

    def _project(
        self, run: RunLayerContext, name: str, x: View, positions: View | None
    ) -> Generator[Op, None, View]:
        """Returns the query, key or value as [B, T, heads, width], normalized and rotated."""
        projection = self.projections[name]
        count = self.num_heads if name == "query" else self.num_key_value_heads or self.num_heads
        width = run.weights[projection.weight].shape[1] // count
        shape = (run.batch, x.shape[2], count, width)
        heads = run.tensor(name, shape, dtype=run.dtype)
        yield from projection.apply(run, heads, x)
        if gamma := run.weights.get(f"{name}_gamma"):
            normalized = run.tensor(f"{name}_normalized", shape, dtype=run.dtype)
            yield NormalizeRows(rows_of(normalized), rows_of(heads), gamma, None, self.epsilon)
            heads = normalized
        if self.rotary_base and name != "value":
            rotated = run.tensor(f"{name}_rotated", shape, dtype=run.dtype)
            yield Rotate(rotated, heads, positions, self.frequencies(width))
            heads = rotated
        return heads
