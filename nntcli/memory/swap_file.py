"""The swap file. It never has a name, so it is private, and gone however the process ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from nntcli import system
from nntcli.errors import InputError, RunError
from nntcli.runtime.pools import FilePool

ELSEWHERE = "Choose a folder on a disk with room: --set model.fsu_path=FOLDER."


def open_swap_file(size: int, folder: Path | None, near: Path, files: ExitStack) -> FilePool:
    """In `folder`, or else in the first usual one that is on a disk and has room."""
    failures = []
    folders = [folder] if folder else _usual_folders(near)
    for each in folders:
        try:
            return _open(size, each, files)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            kind = InputError if is_missing else RunError
            cause = f"cannot make a swap file of {size / 2**20:,.0f} MiB here: {error.strerror}"
            failures.append(kind(each, cause, ELSEWHERE))
    raise failures[0] if failures else RunError("", "found no disk for the swap file", ELSEWHERE)


def _usual_folders(near: Path) -> Iterator[Path]:
    for folder in (os.environ.get("TMPDIR"), "/var/tmp", near, Path()):
        with suppress(OSError):
            if folder and os.access(folder, os.W_OK) and not system.is_in_memory(Path(folder)):
                yield Path(folder)


def _open(size: int, folder: Path, files: ExitStack) -> FilePool:
    import tempfile

    with ExitStack() as attempt:
        file = attempt.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
        os.posix_fallocate(file.fileno(), 0, size)  # so that a full disk shows now
        files.push(attempt.pop_all())
    cause = "the swap file cannot be written or read, so the disk may be full"
    return FilePool(file, RunError(folder, cause, ELSEWHERE))
