"""Predictions as an .npy file, written batch by batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nntcli.errors import InputError
from nntcli.formats.atomic import check_writable, replacing
from nntcli.formats.checkpoint import Array


def check_predictions_target(path: Path) -> None:
    if path.suffix.lower() != ".npy":
        raise InputError(path, "predictions are written as .npy", "End the name in .npy.")
    check_writable(path)


@contextmanager
def predictions_file(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[Array], object]]:
    """Yields a function that appends a batch."""
    with replacing(path) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda batch: file.write(np.ascontiguousarray(batch).data)
