"""Scaled dot-product attention, without storing the scores.

Queries, keys, values and their derivatives are dense [batch, positions, heads, width]. Keys and
values may have fewer heads, each of which serves a group of neighbouring query heads.
"""

from dataclasses import field
from typing import NamedTuple

from nntcli.ops.op import Input, MaybeInput, Multiplying, Output

MIN_QUERIES = 8
"""With fewer queries the scores are small, and matrix products with a softmax are quicker."""


class Sizes(NamedTuple):
    batch: int
    heads: int
    groups: int  # the heads of the keys and values
    queries: int
    keys: int
    key_width: int
    value_width: int
    slots: int  # for packed sequences; otherwise 0


class Scoring(NamedTuple):
    """score = scale * query . key + mask. If `is_causal`, a key after its query gets -infinity."""

    scale: float
    is_causal: bool
    dropout_rate: float


class Attention(Multiplying):
    """What the forward and the backward op have in common."""

    query: Input
    key: Input
    value: Input
    mask: MaybeInput  # [batch, heads, queries, keys]; it may repeat along all but the last
    noise: MaybeInput  # of that shape, for dropout
    scoring: Scoring
    starts: MaybeInput = field(default=None, kw_only=True)
    """int32 [slots + 1], if the one sample holds several sequences; see `Packed`.

    The rows that belong to none of them get zeros.
    """

    @property
    def sizes(self) -> Sizes:
        batch, queries, heads, key_width = self.query.shape
        _, keys, groups, value_width = self.value.shape
        slots = self.starts.size - 1 if self.starts else 0
        return Sizes(batch, heads, groups, queries, keys, key_width, value_width, slots)

    @property
    def flops(self) -> int:
        """Packed sequences are counted as if they were equally long."""
        batch, heads, _, queries, keys, key_width, value_width, slots = self.sizes
        return 2 * batch * heads * queries * keys * (key_width + value_width) // (slots or 1)


class Attend(Attention, kernel="attend"):
    """out = softmax(scores) @ value"""

    out: Output
    statistics: Output
    """[batch, heads, 2, queries]: each softmax's largest term and its sum, for the derivative."""
    first_position: MaybeInput = None
    """[1]: the key at the first query's own position, for the causal mask. By default key 0."""

    may_overwrite = ("query",)


class AttendDerivative(Attention, kernel="attend_derivative"):
    """The derivatives of `Attend`. It computes the scores again."""

    out: Input
    statistics: Input
    out_grad: Input
    query_grad: Output
    key_grad: Output
    value_grad: Output
    parts: int = 1
    """If more than one, `key_grad` and `value_grad` hold that many partial sums."""

    may_overwrite = ("out_grad", "out", "query")

    @property
    def flops(self) -> int:
        return 2 * super().flops
