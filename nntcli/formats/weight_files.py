"""Saving and loading weights, in the format that a file's name asks for."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import IO
from zlib import crc32

import numpy as np

from nntcli.errors import InputError
from nntcli.formats.atomic import check_writable, replacing
from nntcli.formats.checkpoint import Checkpoint, Counters, Loaded, pieces
from nntcli.formats.nntrainer_bin import holds_moments, read_bin, write_bin
from nntcli.formats.safetensors import SafetensorsReader, write_safetensors

EARLIER_RUNS_KEPT = 3


def check_target(path: Path) -> None:
    if path.suffix.lower() not in (".bin", ".safetensors"):
        hint = "End it in .safetensors, or in .bin for NNTrainer's format."
        raise InputError(path, "the name does not say how to save the weights", hint)
    check_writable(path)


def save_weights(
    path: Path,
    checkpoint: Checkpoint,
    counters: Counters,
    just_before: Callable[[], None] = lambda: None,
) -> None:
    with replacing(path, just_before) as file:
        (write_bin if _is_bin(path) else write_safetensors)(file, checkpoint, counters)
    if _needs_companion(path, checkpoint):
        with replacing(_companion(path)) as file:
            write_safetensors(file, _moments_of(checkpoint), counters, beside=_checksum(checkpoint))


def load_weights(path: Path, checkpoint: Checkpoint) -> Loaded:
    with _open(path) as file:
        loaded = (
            read_bin(file, checkpoint)
            if _is_bin(path)
            else SafetensorsReader(file).read(checkpoint)
        )
    if _needs_companion(path, checkpoint) and _companion(path).exists():
        with _open(_companion(path)) as file:
            reader = SafetensorsReader(file)
            # NNTrainer may have trained the .bin further since.
            if reader.metadata.get("beside") == _checksum(checkpoint):
                return reader.read(_moments_of(checkpoint))
    return loaded


def set_aside(path: Path) -> Path:
    """Keep an earlier run's file as NAME.1.EXT, moving older ones up. Returns its new name."""
    names = [path, *(path.with_suffix(f".{n + 1}{path.suffix}") for n in range(EARLIER_RUNS_KEPT))]
    for newer, older in reversed(list(pairwise(names))):
        for source, target in ((newer.resolve(), older), (_companion(newer), _companion(older))):
            if source.exists():
                source.replace(target)
    return names[1]


def _is_bin(path: Path) -> bool:
    return path.suffix.lower() != ".safetensors"


def _needs_companion(path: Path, checkpoint: Checkpoint) -> bool:
    return _is_bin(path) and bool(checkpoint.moments) and not holds_moments(checkpoint)


def _companion(path: Path) -> Path:
    """For the optimizer state that a .bin has no place for."""
    return path.with_name(f"{path.name}.safetensors")


def _moments_of(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint({}, checkpoint.optimizer, checkpoint.moments)


def _checksum(checkpoint: Checkpoint) -> str:
    checksum = 0
    for array in checkpoint.weights.values():
        for piece in pieces(array):
            checksum = crc32(np.ascontiguousarray(piece).data, checksum)
    return f"{checksum:08x}"


def _open(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(path, f"cannot read the weights: {error.strerror}") from None
