"""Cross entropy from class numbers, without one-hot labels or stored probabilities."""

from nntcli.ops.op import Input, MaybeInput, MaybeOutput, Op, Output, RowOp

UNSCORED = -100
"""The class number of a position that adds no loss and no derivative: PyTorch's `ignore_index`."""


class SoftmaxCrossEntropy(RowOp, kernel="softmax_cross_entropy"):
    """For each row, with p = softmax(logits), t the smoothed one-hot label and w its class weight:

        loss = -w * sum(t * ln(p))
        derivative = w * (p - t) * factor * scale
        prediction = argmax(logits)

    Rows are independent, so the op may be given any slice of them. An UNSCORED row has a loss and
    a derivative of zero. Any other label that is no class gives a loss of NaN.
    """

    derivative: MaybeOutput  # [rows, classes]
    losses: Output  # [rows]
    predictions: MaybeOutput  # [rows], int32
    logits: Input  # [rows, classes]
    labels: Input  # [rows], int32
    class_weights: MaybeInput = None  # [classes]
    scale: MaybeInput = None  # [1]; the part of the factor that is known only at run time
    factor: float = 1.0
    smoothing: float = 0.0

    may_overwrite = ("logits",)


class CountScored(Op, kernel="count_scored"):
    """count = how many of the labels are not UNSCORED"""

    count: Output  # [1]
    labels: Input  # dense, int32

    @property
    def size(self) -> int:
        return self.labels.size
