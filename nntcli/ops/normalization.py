"""The sums that normalization layers need, over the rows of a dense matrix [rows, columns].

Each result, and `mean`, has one value for each column.
"""

from nntcli.ops.op import Input, MaybeInput, Op, Output


class ColumnMoments(Op):
    """The mean and the biased variance of each column of x."""

    mean: Output
    variance: Output
    x: Input


class ColumnCorrelations(Op):
    """products = the sum of dy * (x - mean), and totals = the sum of dy."""

    products: Output
    totals: Output
    dy: Input
    x: Input
    mean: MaybeInput = None  # zero if it is left out
