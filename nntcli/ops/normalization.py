"""The ops of normalization layers.

Sums go over the rows of a dense matrix [rows, columns]. Each result, and `mean`, has one value for
each column.
"""

from nntcli.ops.formula import Formula, Term, sqrt, value
from nntcli.ops.op import Input, MaybeInput, Op, Output
from nntcli.ops.tensor import View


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


class Normalize(Op):
    """y = (x - mean) * scale + beta, where scale = gamma / sqrt(variance + epsilon).

    x and y are dense. The other views are vectors along their fastest axis, and broadcast to them.
    It is an op of its own, and not yet a Map, so that it can be folded into a product.
    """

    y: Output
    scale: Output
    x: Input
    mean: Input
    variance: Input
    gamma: Input
    beta: Input
    epsilon: float

    @property
    def scale_formula(self) -> Formula:
        return inverse_std(self.variance, self.epsilon) * self.gamma

    def applied_to(self, x: Term, scale: Term) -> Formula:
        return (value(x) - self.mean) * scale + self.beta


def inverse_std(variance: View, epsilon: float) -> Formula:
    return 1 / sqrt(value(variance) + epsilon)
