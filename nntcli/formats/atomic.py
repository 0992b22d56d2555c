"""Replacing a file so that it is, at every moment, either the old one or the new one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from nntcli.errors import InputError, RunError


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse before the work what would fail after it, or would replace one of the `inputs`."""
    target = path.resolve()
    if target in (each.resolve() for each in inputs):
        raise InputError(
            path, "writing it would replace another file of this command", "Choose another."
        )
    if not target.parent.is_dir():
        raise InputError(path, f"there is no folder {path.parent}", "Create it first.")
    if target.exists() and not target.is_file():
        raise InputError(
            path, "this is not a file, so it cannot be replaced", "Give a file's name."
        )
    if not os.access(target.parent, os.W_OK):
        raise InputError(path, f"the folder {target.parent} cannot be written", "Choose another.")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise RunError(path, f"cannot write it: {error.strerror}", "It is unchanged.") from None
    finally:
        draft.unlink(missing_ok=True)
