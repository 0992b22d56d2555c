"""Replacing a file so that it is, at every moment, either the old one or the new one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nntcli import system
from nntcli.errors import InputError, RunError


def check_suffix(path: Path, suffixes: Sequence[str], what: str) -> None:
    if path.suffix.lower() not in suffixes:
        cause = f"the name does not say which format {what}"
        raise InputError(path, cause, f"End it in {' or '.join(suffixes)}.")


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse before the work what would fail after it, or would replace one of the `inputs`."""
    target = Path(os.path.realpath(path))  # resolve() would raise for a loop of links
    if target.is_symlink():
        raise InputError(path, "this link leads back to itself", "Remove it.")
    if any(_is_same_name(target, Path(os.path.realpath(other))) for other in inputs):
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
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(path, "the file is read-only", "Choose another, or allow writing it.")


def _is_same_name(first: Path, second: Path) -> bool:
    """On a file system that ignores letter case, as FAT does, a name has several spellings."""
    if first == second:
        return True
    if str(first).casefold() != str(second).casefold():
        return False
    return first.exists() and second.exists() and first.samefile(second)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The draft's name is always the same, so what a killed process leaves is used up later."""
    target = path.resolve()
    try:
        with hidden_beside(path, "part") as (draft, file):
            file.truncate()
            with suppress(OSError):  # there is no old file, or FAT has no permissions to keep
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise RunError(path, f"cannot write it: {error.strerror}", "It is unchanged.") from None
    system.sync_folder(target.parent)


@contextmanager
def hidden_beside(path: Path, ending: str) -> Iterator[tuple[Path, IO[bytes]]]:
    """.NAME.ENDING, for this process alone. Unless it is renamed, it is removed at the end."""
    target = path.resolve()
    hidden = target.with_name(f".{target.name}.{ending}")
    try:
        file = system.open_alone(hidden)
    except BlockingIOError:
        hint = "Wait for it to end, or choose another file."
        raise InputError(path, "another nntcli is writing it", hint) from None
    except OSError as error:
        raise RunError(path, f"cannot write {hidden.name} beside it: {error.strerror}") from None
    with file:
        try:
            yield hidden, file
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), hidden.lstat()):
                    hidden.unlink()
