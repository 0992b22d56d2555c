"""One run's sole right to write a file."""

import os
from contextlib import ExitStack
from pathlib import Path

from nntcli.errors import RunError
from nntcli.weights.atomic import hidden_beside


class Claim:
    """A lock on .NAME.lock, which ends with the process however that ends.

    A new run notes there which file it will replace. The note outlasts only a kill, and then tells
    `--resume` that the file is not the killed run's.
    """

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._path = path
        self._descriptor = files.enter_context(hidden_beside(path, "lock"))[1].fileno()

    @property
    def is_superseded(self) -> bool:
        return self._path.exists() and os.pread(self._descriptor, 64, 0) == self._identity()

    def supersede(self) -> None:
        try:
            if self._path.exists():
                os.pwrite(self._descriptor, self._identity(), 0)
        except OSError as error:
            raise RunError(self._path, f"cannot write beside it: {error.strerror}") from None

    def _identity(self) -> bytes:
        status = self._path.stat()
        return f"{status.st_ino:32}{status.st_mtime_ns:32}".encode()
