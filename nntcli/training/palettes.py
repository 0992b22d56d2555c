"""Tells `augment` how the pictures are scaled, so that it can change their true colours."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nntcli.data.preparation import Preparation
from nntcli.ops.tensor import View
from nntcli.training.model import Model


def palette_values(
    model: Model, preparation: Preparation
) -> Iterator[tuple[View, NDArray[np.float64]]]:
    """The controls to fill in before the first training step."""
    if not model.graph.augmentations:
        return
    # Arrays that the caller has scaled already have the scaling of picture files.
    affines = preparation.for_pictures().affines(model.ports)
    for number, augmentation in model.graph.augmentations.items():
        affine, port = affines[number], model.ports.inputs[number]
        if affine is not None and affine.shape[1] > port.shape.channels:
            cause = (
                f"'augment' needs pictures, but the columns of [{port.layer}] differ so much that "
                "`standardize` has scaled each by itself"
            )
            hint = "Remove `augment`. If they are pictures, state `mean` and `std` instead."
            raise model.spec.model_section.error("augment", cause, hint)
        if augmentation.palette:
            yield from augmentation.palette.values(affine).items()
