"""Where a `Network` keeps its weights between calls."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from nntcli.errors import InputError, RunError
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.safetensors import write_safetensors


class PrivateWeights:
    """A temporary file without a name, which is replaced as a whole and never changed.

    After a fork, each process therefore has weights of its own, which the other can neither change
    nor delete. The system frees the file however the processes end.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._open_files = ExitStack()
        weakref.finalize(self, self._open_files.close)

    def store(self, checkpoint: Checkpoint) -> None:
        """If this fails, the earlier weights stay."""
        with _explaining_failure(), ExitStack() as attempt:
            file = attempt.enter_context(tempfile.TemporaryFile(prefix="nntcli-"))
            write_safetensors(file, checkpoint, Progress())
            file.flush()
            self.close()
            self._file = file
            self._open_files.push(attempt.pop_all())

    @contextmanager
    def named_copy(self) -> Iterator[Path]:
        """For one call, in a new folder that may also take that call's other files."""
        if self._file is None:
            raise InputError("", "this network has been closed")
        with _scratch_folder() as folder:
            path = folder / "weights.safetensors"
            with _explaining_failure(), path.open("wb") as copy:
                _copy(self._file, copy)
            yield path

    def close(self) -> None:
        self._file = None
        self._open_files.close()


def _copy(source: IO[bytes], target: IO[bytes]) -> None:
    """Without using the source's position, which forked processes share."""
    size, done = os.fstat(source.fileno()).st_size, 0
    while sent := os.sendfile(target.fileno(), source.fileno(), done, size - done):
        done += sent


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a forked child exits."""
    with _explaining_failure():
        folder = Path(tempfile.mkdtemp(prefix="nntcli-"))
    owner = os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot keep the weights in a temporary file: {error.strerror}"
        raise RunError("", cause, "Set TMPDIR to a folder with room.") from None
