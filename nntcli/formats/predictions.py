"""Predictions as an .npy file, written batch by batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import InputError
from nntcli.formats.atomic import check_writable, replacing
from nntcli.formats.checkpoint import pieces_of


def check_predictions_target(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() != ".npy":
        raise InputError(path, "predictions are written as .npy", "End the name in .npy.")
    check_writable(path, inputs)


@contextmanager
def predictions_file(
    path: Path, shape: tuple[int, ...], dtype: str = "<f4"
) -> Iterator[Callable[[NDArray[Any]], object]]:
    """Yields a function that appends a batch."""
    with replacing(path) as file:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda batch: file.writelines(
            np.ascontiguousarray(piece, dtype).data for piece in pieces_of(batch)
        )
