"""Layer norm and RMS norm, over each row of a dense matrix. gamma and beta are [columns]."""

from nntcli.ops.op import Input, MaybeInput, MaybeOutput, Output, RowOp


class NormalizeRows(RowOp, kernel="normalize_rows"):
    """y = gamma * d / sqrt(the row's mean of d^2 + epsilon) + beta

    If the op `centres`, d is x less the row's mean. Otherwise it is x.
    """

    y: Output
    x: Input
    gamma: MaybeInput
    beta: MaybeInput
    epsilon: float
    centres: bool = False

    may_overwrite = ("x",)


class NormalizeRowsDerivative(RowOp, kernel="normalize_rows_derivative"):
    """It measures each row again, so the backward pass needs only x."""

    dx: Output
    dgamma: MaybeOutput
    dbeta: MaybeOutput
    dy: Input
    x: Input
    gamma: Input
    epsilon: float
    centres: bool

    may_overwrite = ("dy", "x")
