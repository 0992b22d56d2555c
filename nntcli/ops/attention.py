"""Scaled dot-product attention, without storing the scores.

Queries, keys, values and their derivatives are dense [batch, positions, heads, width].
"""

from typing import NamedTuple

from nntcli.ops.op import Input, MaybeInput, Multiplying, Output

MIN_QUERIES = 8
"""With fewer queries the scores are small, and matrix products with a softmax are quicker."""


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    key_width: int
    value_width: int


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

    @property
    def sizes(self) -> Sizes:
        batch, queries, heads, width = self.query.shape
        return Sizes(batch, heads, queries, self.key.shape[1], width, self.value.shape[3])

    @property
    def flops(self) -> int:
        batch, heads, queries, keys, key_width, value_width = self.sizes
        return 2 * batch * heads * queries * keys * (key_width + value_width)


class Attend(Attention, kernel="attend"):
    """out = softmax(scores) @ value"""

    out: Output
    statistics: Output
    """[batch, heads, 2, queries]: the largest score, and the sum of exp(score - that)."""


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

    @property
    def flops(self) -> int:
        return 2 * super().flops
