"""Ops on the arrays that a C program passes to an exported model. They all hold float32."""

from math import inf

from nntcli.executable.status import Status
from nntcli.ops.axes import Table
from nntcli.ops.dtypes import INT64
from nntcli.ops.op import Input, MaybeInput, MaybeOutput, Op, Output, RowOp, Updated
from nntcli.ops.tensor import Role, new_tensor

BAD_VALUE = new_tensor("bad_value", (1,), Role.CONTROL, dtype=INT64)
"""Set to a `Status` if a check has failed. The rest of the step is then left out."""

PADDING = -1
"""What follows the last token of a text."""


class CheckValues(Op, kernel="check_values"):
    """Each value must be `exception`, or else finite and from `lowest` to `highest`."""

    values: Input
    lowest: float = -inf  # the range must include 0
    highest: float = inf
    exception: float = 0.0
    if_not_finite: int = Status.NOT_FINITE
    if_out_of_range: int = Status.OUT_OF_RANGE
    fault: Updated = BAD_VALUE


class CheckSums(RowOp, kernel="check_sums"):
    """Each row of probabilities[rows, columns] must add up to 1, within `tolerance`."""

    probabilities: Input
    tolerance: float
    fault: Updated = BAD_VALUE


class FindClasses(RowOp, kernel="find_classes"):
    """classes[rows] = where the 1 is in one_hot[rows, columns], or UNSCORED in a row of zeros.

    Any other row is a fault.
    """

    one_hot: Input
    classes: Output  # int32
    fault: Updated = BAD_VALUE


class CopySamples(RowOp, kernel="copy_samples"):
    """out[rows, columns] = source, scaled or made int32 as `ReadSamples` does it."""

    out: Output
    source: Input
    affine: Table = Table()  # [2, channels]: each channel's float64 factor, then its offset


class PackTexts(Op, kernel="pack_texts"):
    """Puts texts[count, length] end to end, each up to its first PADDING, as `Packed` describes.

    `targets` gets the same positions of `labels`. An empty text is a fault.
    """

    tokens: Output
    starts: Output
    positions: Output
    texts: Input
    targets: MaybeOutput = None
    labels: MaybeInput = None
    fault: Updated = BAD_VALUE
