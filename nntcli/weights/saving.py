"""Saving and loading weights, in the format that a file's name asks for.

What a .bin cannot hold goes in a companion: a whole native checkpoint, marked as that .bin's.
"""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

from nntcli.config.source import Notice
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.weights.atomic import check_writable, replacing
from nntcli.weights.backups import keep_aside
from nntcli.weights.checkpoint import Checkpoint, Contents, Progress
from nntcli.weights.nntrainer_bin import (
    UNSHARED_KEY,
    bin_contents,
    holds_everything,
    is_bin,
    write_bin,
)
from nntcli.weights.safetensors import SafetensorsReader, write_safetensors


class Loaded(NamedTuple):
    progress: Progress
    has_state: bool


class Header(NamedTuple):
    """What a file says about its run. A .bin without a companion says nothing."""

    progress: Progress
    metadata: dict[str, str]
    is_ahead: bool = False  # of its .bin: the run was killed between writing the two


def check_target(path: Path, inputs: Collection[Path]) -> None:
    is_bin(path)
    for file in files_of(path):
        check_writable(file, inputs)


def files_of(path: Path) -> list[Path]:
    """All that saving under this name may replace."""
    return [path, companion_of(path)] if path.suffix.lower() == ".bin" else [path]


def save_weights(
    path: Path, checkpoint: Checkpoint, progress: Progress, keeping: Notice | None = None
) -> None:
    """With `keeping`, a file that was there is kept aside, and it is told where."""
    checksum = 0

    def write(content: Any) -> None:
        nonlocal checksum
        checksum = crc32(content, checksum)
        file.write(content)

    with replacing(path) as file:
        if is_bin(path):
            write_bin(write, checkpoint, progress)
        else:
            write_safetensors(file, checkpoint, progress)
        file.flush()
        if keeping and path.exists():
            keep_aside(path, keeping, companion_of)
        if is_bin(path) and not holds_everything(checkpoint, progress):
            # It is marked as the old .bin's too, in case the run stops before that is replaced.
            marks = f"{checksum:08x} {_checksum(path) if path.exists() and not keeping else ''}"
            with replacing(companion_of(path)) as companion:
                write_safetensors(companion, checkpoint, progress, beside=marks.strip())
        elif is_bin(path) and keeping and path.exists():
            # It has been kept aside. Left here, it would lend its scaling to equal weights.
            companion_of(path).unlink(missing_ok=True)


def load_weights(path: Path, checkpoint: Checkpoint) -> Loaded:
    """The optimizer's state is read only if the checkpoint has room for it."""
    with ExitStack() as files:
        contents = open_weights(path, checkpoint, files)
        contents.read_into(checkpoint)
    return Loaded(contents.progress, contents.has_state)


def open_weights(path: Path, checkpoint: Checkpoint, files: ExitStack) -> Contents:
    """Only the checkpoint's names and shapes are used."""
    if not is_bin(path):
        return SafetensorsReader(files.enter_context(open_file(path))).contents(checkpoint)
    reader = _native_reader(path, files)
    # The copies can take just the room that the adapters did, so the size proves nothing.
    if reader and UNSHARED_KEY in reader.metadata and reader.weight_names != [*checkpoint.weights]:
        cause = "merging gave layers their own copies of a weight, so it fits only the merged model"
        raise InputError(path, cause, "Export that with --lora merge --output merged.yaml.")
    contents = bin_contents(files.enter_context(open_file(path)), checkpoint)
    return reader.contents(checkpoint) if reader and checkpoint.optimizer else contents


def read_header(path: Path) -> Header:
    with ExitStack() as files:
        if not (reader := _native_reader(path, files)):
            return Header(Progress(), {})
    is_ahead = is_bin(path) and not reader.metadata["beside"].startswith(_checksum(path))
    return Header(reader.progress, reader.metadata, is_ahead)


def read_preparation(path: Path) -> Preparation | None:
    text = read_header(path).metadata.get("preparation")
    return Preparation.from_json(text, path) if text else None


def _native_reader(path: Path, files: ExitStack) -> SafetensorsReader | None:
    """Of the file itself, or of its companion."""
    if not is_bin(path):
        return SafetensorsReader(files.enter_context(open_file(path)))
    if not companion_of(path).exists():
        return None
    reader = SafetensorsReader(files.enter_context(open_file(companion_of(path))))
    # NNTrainer may have trained the .bin further since.
    return reader if _checksum(path) in str(reader.metadata.get("beside")).split() else None


def companion_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.safetensors")


def _checksum(path: Path) -> str:
    checksum = 0
    with open_file(path) as file:
        for piece in iter(partial(file.read, 2**19), b""):
            checksum = crc32(piece, checksum)
    return f"{checksum:08x}"


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(path, f"cannot read the weights: {error.strerror}") from None
