"""Saves a checkpoint in the format that the file's name asks for."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

from nntcli.config.source import Notice
from nntcli.errors import RunError
from nntcli.weights.atomic import check_suffix, check_writable, draft_of, replacing
from nntcli.weights.backups import back_up, keep_if_base, mark_as_base
from nntcli.weights.checkpoint import Checkpoint, Progress, Write
from nntcli.weights.nntrainer_bin import (
    BESIDE_KEY,
    companion_of,
    is_bin,
    needs_companion,
    write_bin,
)
from nntcli.weights.safetensors import (
    BASE_CRC_KEY,
    BASE_FILE_KEY,
    BASE_WEIGHTS_KEY,
    read_header,
    write_safetensors,
    write_with_checksum,
)
from nntcli.weights.store import WeightStore
from nntcli.weights.tensor_file import TensorFile, checksum_of


class Base(NamedTuple):
    """A whole weight file, and the weights that a save can leave to it."""

    store: WeightStore
    names: list[str]


def check_format(path: Path) -> None:
    check_suffix(path, (".safetensors", ".bin"), "the weights have")


def check_target(path: Path, inputs: Collection[Path]) -> None:
    """Refuses a name that cannot be saved to, or where saving would replace one of `inputs`."""
    check_format(path)
    for file in files_of(path):
        check_writable(file, inputs)


def files_of(path: Path) -> list[Path]:
    """The files that saving under this name may replace."""
    return [path, companion_of(path)] if is_bin(path) else [path]


def relative_name(target: Path, folder: Path) -> str:
    """How a file in `folder` names `target`, so that the two can be moved together."""
    return os.path.relpath(target.parent.resolve() / target.name, folder.resolve())


def save_weights(
    path: Path,
    checkpoint: Checkpoint,
    progress: Progress,
    notice: Notice,
    with_backup: bool = True,
    base: Base | None = None,
    with_checksum: bool = False,
) -> None:
    """Replaces the file atomically. A .bin and a file with a checksum are whole, despite `base`."""
    with replacing(path) as file:
        if is_bin(path):
            checksum = _write_bin_with_checksum(file.write, checkpoint, progress)
        elif with_checksum:
            write_with_checksum(file, checkpoint, progress)
        elif base and _can_rely_on(base.store):
            record = _record_of(base, path)
            write_safetensors(file.write, checkpoint.without(base.names), progress, **record)
        else:
            write_safetensors(file.write, checkpoint, progress)
        file.flush()  # a full disk must fail the save before any other file is touched

        for old in files_of(path):
            keep_if_base(old, notice)
        is_backed_up = with_backup and path.exists()
        if is_backed_up and with_checksum:
            # Exports for several targets would otherwise push a device's save out of the backups.
            is_backed_up = not _equals_its_draft(path)
        if is_backed_up:
            back_up(path, notice, companion_of)
        if is_bin(path):
            _save_companion(path, checkpoint, progress, checksum, is_backed_up)


def _equals_its_draft(path: Path) -> bool:
    import filecmp  # most runs never need it

    return filecmp.cmp(path, draft_of(path), shallow=False)


def save_temporary(checkpoint: Checkpoint, progress: Progress) -> WeightStore:
    with temporary_file() as handle:
        write_safetensors(handle.write, checkpoint, progress)
    file = TensorFile(Path("<temporary weights>"), handle)
    return WeightStore(file.path, [file], read_header(file))


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """A file without a name, which the system frees however the process ends.

    It stays open after the block that writes it, unless that fails.
    """
    import tempfile  # most runs never need it

    try:
        with ExitStack() as on_failure:
            handle = on_failure.enter_context(tempfile.TemporaryFile(prefix="nntcli-"))
            yield handle
            handle.flush()
            on_failure.pop_all()
    except OSError as error:
        cause = f"cannot keep the weights in a temporary file: {error.strerror}"
        raise RunError("", cause, "Set TMPDIR to a folder with room.") from None


def _can_rely_on(base: WeightStore) -> bool:
    if not base.shard_paths:  # nntcli never writes an index
        mark_as_base(base.path)  # first, so that a run which replaces it after the check keeps it
    return base.is_still_at_path()


def _record_of(base: Base, path: Path) -> dict[str, str]:
    return {
        BASE_FILE_KEY: relative_name(base.store.path, path.resolve().parent),
        BASE_CRC_KEY: base.store.checksum,
        BASE_WEIGHTS_KEY: json.dumps(base.names, separators=(",", ":")),
    }


def _write_bin_with_checksum(write: Write, checkpoint: Checkpoint, progress: Progress) -> str:
    checksum = 0

    def write_and_sum(content: Any) -> None:
        nonlocal checksum
        checksum = crc32(content, checksum)
        write(content)

    write_bin(write_and_sum, checkpoint, progress)
    return f"{checksum:08x}"


def _save_companion(
    path: Path, checkpoint: Checkpoint, progress: Progress, checksum: str, is_backed_up: bool
) -> None:
    """Called before the new .bin, which has that `checksum`, takes the place of the old one."""
    if needs_companion(checkpoint, progress):
        checksums = [checksum]
        if path.exists() and not is_backed_up:
            # If the run is killed before the .bin is replaced, it resumes from this companion.
            checksums.append(checksum_of([TensorFile(path)]))
        with replacing(companion_of(path)) as file:
            write_safetensors(file.write, checkpoint, progress, **{BESIDE_KEY: " ".join(checksums)})
    elif is_backed_up:
        # If the new weights were equal to the old, they would take on the old companion's scaling.
        companion_of(path).unlink(missing_ok=True)
