"""Pools each sequence of x[rows, width] into one row of y[sequences, width].

Sequence n has the rows from starts[n] up to starts[n + 1]. Without `starts`, all are equally long.
"""

from typing import Literal

from nntcli.ops.op import Input, MaybeInput, Op, Output

Pooling = Literal["first", "mean", "last"]


class PoolSequences(Op, kernel="pool_sequences"):
    """An empty sequence gives the first row of x, and passes no derivative back.

    Zeros would not do: a later layer may divide by them, and no loss weight cancels a NaN.
    """

    y: Output
    x: Input
    starts: MaybeInput  # int32 [sequences + 1]
    pooling: Pooling


class PoolSequencesDerivative(Op, kernel="pool_sequences_derivative"):
    """Rows that belong to no sequence get zeros."""

    dx: Output
    dy: Input
    starts: MaybeInput
    pooling: Pooling
