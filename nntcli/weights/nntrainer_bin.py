"""NNTrainer's .bin: the weights, then Adam's moments after the tag "adam", then two counters.

The file has no names or shapes, so only its size tells which of those parts it has. What it cannot
hold goes in a companion, NAME.bin.safetensors: a whole native save with the .bin's checksum.
"""

import struct
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

from nntcli.errors import InputError
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.weights.checkpoint import Checkpoint, Progress, Write, write_tensor
from nntcli.weights.tensor_file import StoredTensor, TensorFile
from nntcli.weights.values import Values

ADAM_TAG = b"adam"
COUNTERS = struct.Struct("<II")  # the epoch and the iteration
MOMENT_BYTES = 8  # Adam's two float32 values for each value of a weight
MAX_EPOCHS = 2**23
"""A smaller counter, read as a float32, is a denormal. So it cannot be mistaken for a weight."""

BESIDE_KEY = "beside"
"""In a companion's metadata: the checksum of its .bin, then that of the .bin which it replaced."""
UNSHARED_KEY = "unshared"
"""In the metadata, if merging adapters has given layers their own copies of a shared weight."""


class BinContents(NamedTuple):
    tensors: dict[str, StoredTensor]
    progress: Progress
    has_state: bool  # whether `tensors` includes the optimizer's


def is_bin(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def companion_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.safetensors")


def needs_companion(checkpoint: Checkpoint, progress: Progress) -> bool:
    has_other_state = checkpoint.masters or (checkpoint.moments and checkpoint.optimizer != "adam")
    has_more_progress = progress != Progress(progress.epoch, progress.iteration)
    has_metadata = checkpoint.preparation or checkpoint.notes or has_more_progress
    return bool(has_other_state or checkpoint.bin_dtypes or has_metadata)


def write_bin(write: Write, checkpoint: Checkpoint, progress: Progress) -> None:
    for name, values in checkpoint.weights.items():
        write_tensor(write, name, values, checkpoint.bin_dtypes.get(name, FLOAT32))
    if checkpoint.optimizer == "adam":
        write(ADAM_TAG)
        for name, values in checkpoint.moments.items():
            write_tensor(write, name, values, FLOAT32)
    write(COUNTERS.pack(progress.epoch, progress.iteration))


def read_bin(file: TensorFile, checkpoint: Checkpoint) -> BinContents:
    """Works out where the checkpoint's tensors are, from their order and their sizes."""
    # A half-precision model can also start from the file of the same model in float32.
    for dtypes in (checkpoint.bin_dtypes, {}):
        weights, end = _lay_out(file, 0, checkpoint.weights, dtypes)
        if trailer := _read_trailer(file, weights, end):
            break
    else:
        raise _size_error(file, checkpoint)
    progress, moment_bytes = trailer
    has_all_moments = moment_bytes == sum(values.bytes for values in checkpoint.moments.values())
    if not (checkpoint.optimizer == "adam" and has_all_moments and not checkpoint.masters):
        return BinContents(weights, progress, has_state=False)
    moments, _ = _lay_out(file, end + len(ADAM_TAG), checkpoint.moments, {})
    return BinContents(weights | moments, progress, has_state=True)


def _lay_out(
    file: TensorFile, offset: int, tensors: Mapping[str, Values], dtypes: Mapping[str, DType]
) -> tuple[dict[str, StoredTensor], int]:
    """Places the tensors one after another from `offset`, and also returns where they end."""
    stored = {}
    for name, values in tensors.items():
        dtype = dtypes.get(name, FLOAT32)
        stored[name] = StoredTensor(file, offset, dtype, values.shape)
        offset += dtype.bytes_of(values.size)
    return stored, offset


def _read_trailer(
    file: TensorFile, weights: Mapping[str, StoredTensor], end: int
) -> tuple[Progress, int] | None:
    """The counters and the size of the moments, or None if the bytes after `end` are no trailer."""
    has_tag = file.read(end, len(ADAM_TAG)).lower() == ADAM_TAG
    rest = file.size - end - (len(ADAM_TAG) if has_tag else 0)
    last_bytes = file.read(max(file.size - COUNTERS.size, 0), COUNTERS.size)
    epoch, iteration = COUNTERS.unpack(last_bytes.rjust(COUNTERS.size, b"\0"))
    if rest == 0:
        # The last two "weights" may really be the counters of a model with two fewer weights.
        is_float32 = all(weight.dtype is FLOAT32 for weight in weights.values())
        ends_in_counters = is_float32 and 0 < epoch <= iteration + 1 < MAX_EPOCHS
        return None if ends_in_counters else (Progress(), 0)
    # The file's run may have frozen other layers than this one, so any number of moments will do.
    most_moments = sum(prod(weight.shape) for weight in weights.values()) if has_tag else 0
    moments, remainder = divmod(rest - COUNTERS.size, MOMENT_BYTES)
    if remainder or not 0 <= moments <= most_moments or epoch >= MAX_EPOCHS:
        return None
    return Progress(epoch, iteration), moments * MOMENT_BYTES


def _size_error(file: TensorFile, checkpoint: Checkpoint) -> InputError:
    weights, end = _lay_out(file, 0, checkpoint.weights, checkpoint.bin_dtypes)
    count = sum(values.size for values in checkpoint.weights.values())
    cause = f"it has {file.size:,} bytes, but the model's {count:,} weights take {end:,}"
    if end > file.size:
        begun = [name for name, weight in weights.items() if weight.offset <= file.size]
        cause += f"; it ends in '{begun[-1]}'"
    else:
        cause += ", and it does not end in a trailer"
    return InputError(file.path, cause, "Is it another model's?")
