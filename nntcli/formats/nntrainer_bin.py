"""NNTrainer's .bin: the weights, Adam's moments behind the tag "adam", then two counters.

The file has no names or shapes, so only its size tells which of those parts it has.
"""

import os
import struct
from typing import IO

from nntcli.errors import InputError
from nntcli.formats.checkpoint import (
    Arrays,
    Checkpoint,
    Counters,
    Loaded,
    read_arrays,
    write_arrays,
)

ADAM_TAG = b"adam"
COUNTERS = struct.Struct("<II")
MOST_EPOCHS = 2**24  # the bits of any ordinary float, read as an integer, are more


def holds_moments(checkpoint: Checkpoint) -> bool:
    return checkpoint.optimizer == "adam"


def write_bin(file: IO[bytes], checkpoint: Checkpoint, counters: Counters) -> None:
    write_arrays(file, checkpoint.weights)
    if holds_moments(checkpoint):
        file.write(ADAM_TAG)
        write_arrays(file, checkpoint.moments)
    file.write(COUNTERS.pack(*counters))


def read_bin(file: IO[bytes], checkpoint: Checkpoint) -> Loaded:
    size, weight_bytes = os.fstat(file.fileno()).st_size, _bytes(checkpoint.weights)
    is_tagged = os.pread(file.fileno(), 4, weight_bytes).lower() == ADAM_TAG
    trailer_bytes = size - weight_bytes - len(ADAM_TAG) * is_tagged
    counters = Counters()
    if trailer_bytes >= COUNTERS.size:
        counters = Counters(
            *COUNTERS.unpack(os.pread(file.fileno(), COUNTERS.size, size - COUNTERS.size))
        )
    # The file's run may have frozen other layers than this one, so any number of moments will do.
    allowed = range(0, 2 * weight_bytes * is_tagged + COUNTERS.size + 1, 8)
    if trailer_bytes not in allowed or counters.epoch > MOST_EPOCHS:
        raise _misfit(file.name, size, checkpoint.weights)

    read_arrays(file, checkpoint.weights)
    has_moments = (
        holds_moments(checkpoint) and trailer_bytes == _bytes(checkpoint.moments) + COUNTERS.size
    )
    if is_tagged and has_moments:
        file.seek(len(ADAM_TAG), os.SEEK_CUR)
        read_arrays(file, checkpoint.moments)
    return Loaded(counters, is_tagged and has_moments)


def _bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def _misfit(name: str, size: int, weights: Arrays) -> InputError:
    needed = _bytes(weights)
    cause = f"it has {size:,} bytes, but the model's {needed // 4:,} weights take {needed:,}"
    end = 0
    for weight, array in weights.items():
        end += array.nbytes
        if end > size:
            return InputError(name, f"{cause}; it ends in '{weight}'", "Is it another model's?")
    return InputError(name, f"{cause}, and the rest is no trailer", "Is it another model's?")
