"""NNTrainer's .bin: the weights, Adam's moments behind the tag "adam", then two counters.

The file has no names or shapes, so only its size tells which of those parts it has.
"""

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from nntcli.errors import InputError
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.weights.atomic import check_suffix
from nntcli.weights.checkpoint import Checkpoint, Contents, Place, Progress, Write

ADAM_TAG = b"adam"
COUNTERS = struct.Struct("<II")
MOST_EPOCHS = 2**23  # as a float's bits, fewer would be a denormal, which no weight is


UNSHARED_KEY = "unshared"
"""In the metadata, if merging adapters has given layers their own copies of a shared weight."""


def is_bin(path: Path) -> bool:
    check_suffix(path, (".safetensors", ".bin"), "the weights have")
    return path.suffix.lower() == ".bin"


def holds_everything(checkpoint: Checkpoint, progress: Progress) -> bool:
    has_other_state = checkpoint.masters or (checkpoint.moments and checkpoint.optimizer != "adam")
    has_metadata = checkpoint.preparation or checkpoint.notes or progress != Progress(*progress[:2])
    return not (has_other_state or checkpoint.bin_dtypes or has_metadata)


def write_bin(write: Write, checkpoint: Checkpoint, progress: Progress) -> None:
    checkpoint.write(
        write, checkpoint.weights, lambda name: checkpoint.bin_dtypes.get(name, FLOAT32).numpy
    )
    if checkpoint.optimizer == "adam":
        write(ADAM_TAG)
        checkpoint.write(write, checkpoint.moments, lambda name: "f4")
    write(COUNTERS.pack(progress.epoch, progress.iteration))


def bin_contents(file: IO[bytes], checkpoint: Checkpoint) -> Contents:
    # A half-precision model can also start from its float32 twin's file.
    layouts: list[dict[str, DType]] = [checkpoint.bin_dtypes, {}]
    for dtypes in layouts:
        if trailer := _trailer(file, checkpoint, dtypes):
            break
    else:
        raise _misfit(file, checkpoint)
    progress, moment_bytes = trailer
    has_state = moment_bytes == sum(array.bytes for array in checkpoint.moments.values())
    has_state = has_state and checkpoint.optimizer == "adam" and not checkpoint.masters
    places, start = {}, 0
    for arrays in (checkpoint.weights, checkpoint.moments)[: 1 + has_state]:
        for name, array in arrays.items():
            places[name] = Place(start, np.dtype(dtypes.get(name, FLOAT32).numpy))
            start += array.size * places[name].dtype.itemsize
        start += len(ADAM_TAG)
    return Contents(file, progress, places, has_state)


def _trailer(
    file: IO[bytes], checkpoint: Checkpoint, dtypes: Mapping[str, DType]
) -> tuple[Progress, int] | None:
    """The counters and the bytes of moments, if what follows such weights can be a trailer."""
    size, end = os.fstat(file.fileno()).st_size, sum(_sizes(checkpoint, dtypes).values())
    is_tagged = os.pread(file.fileno(), len(ADAM_TAG), end).lower() == ADAM_TAG
    rest = size - end - len(ADAM_TAG) * is_tagged
    last_bytes = os.pread(file.fileno(), COUNTERS.size, max(size - COUNTERS.size, 0))
    epoch, iteration = COUNTERS.unpack(last_bytes.rjust(COUNTERS.size, b"\0"))
    if rest == 0:  # unless the last two weights are really a smaller model's counters
        return None if 0 < epoch <= iteration + 1 < MOST_EPOCHS and not dtypes else (Progress(), 0)
    # The file's run may have frozen other layers than this one, so any number of moments will do.
    most = 8 * sum(array.size for array in checkpoint.weights.values()) * is_tagged
    moment_bytes = rest - COUNTERS.size
    fits = moment_bytes in range(0, most + 1, 8) and epoch < MOST_EPOCHS
    return (Progress(epoch, iteration), moment_bytes) if fits else None


def _sizes(checkpoint: Checkpoint, dtypes: Mapping[str, DType]) -> dict[str, int]:
    weights = checkpoint.weights.items()
    return {
        name: array.size * np.dtype(dtypes.get(name, FLOAT32).numpy).itemsize
        for name, array in weights
    }


def _misfit(file: IO[bytes], checkpoint: Checkpoint) -> InputError:
    size, sizes = os.fstat(file.fileno()).st_size, _sizes(checkpoint, checkpoint.bin_dtypes)
    count, end = sum(array.size for array in checkpoint.weights.values()), 0
    cause = f"it has {size:,} bytes, but the model's {count:,} weights take {sum(sizes.values()):,}"
    for name, weight_bytes in sizes.items():
        if (end := end + weight_bytes) > size:
            return InputError(file.name, f"{cause}; it ends in '{name}'", "Is it another model's?")
    return InputError(
        file.name, f"{cause}, and it does not end in a trailer", "Is it another model's?"
    )
