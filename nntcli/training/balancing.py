"""`class_weight = balanced`: every class has the same say in the loss, however rare it is."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.layers.context import ClassWeights
from nntcli.ops.tensor import View


def balance(
    weights: ClassWeights, counts: NDArray[Any], rows: int, array: Callable[[View], NDArray[Any]]
) -> None:
    """`counts` say how many of the labels' `rows` have each class. The mean weight is 1."""
    table = np.array([counts, rows - counts] if weights.absent else counts[:, None], np.float64)
    occurs = table > 0
    factors = np.divide(rows / occurs.sum(axis=0), table, out=np.ones_like(table), where=occurs)
    if weights.absent:
        array(weights.present)[:], array(weights.absent)[:] = factors
    else:
        array(weights.present)[:] = factors[:, 0]
