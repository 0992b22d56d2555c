"""Writing files safely: checks before the work, atomic replacement, and locks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from nntcli import system
from nntcli.errors import InputError, RunError

DRAFT_ENDING = "part"


def check_suffix(path: Path, suffixes: Sequence[str], what: str) -> None:
    if path.suffix.lower() not in suffixes:
        cause = f"the name does not say which format {what}"
        raise InputError(path, cause, f"End it in {' or '.join(suffixes)}.")


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses a path that cannot be written, or that is one of the `inputs`."""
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
    """Also true of two spellings of a name on a file system that ignores case, such as FAT."""
    if first == second:
        return True
    if str(first).casefold() != str(second).casefold():
        return False
    return first.exists() and second.exists() and first.samefile(second)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a draft that replaces the file at the end, so the file is never partly written.

    The draft's name is always the same, so one that a killed process leaves behind is reused.
    """
    target = path.resolve()
    try:
        with _locked_beside(path, DRAFT_ENDING) as (draft, file):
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


def replace_text(path: Path, text: str) -> None:
    """Names of files in the text keep their bytes, even if those are not UTF-8."""
    with replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Yields a draft that becomes the folder at the end. The folder must not exist, or be empty."""
    import shutil  # most runs never need it

    draft = draft_of(path)
    with _locked_beside(path, "lock"):
        try:
            shutil.rmtree(draft, ignore_errors=True)  # a killed process may have left it
            draft.mkdir()
            yield draft
            draft.replace(path.resolve())
        except OSError as error:
            raise RunError(path, f"cannot write it: {error.strerror}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    system.sync_folder(draft.parent)


class FileLock:
    """Keeps other runs from writing a file. It is released however the process ends.

    A new run records in the lock file which file it is going to replace. The lock file is left
    behind only by a kill, and then tells `--resume` that the file is from an earlier run.
    """

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._path = path
        _, lock_file = files.enter_context(_locked_beside(path, "lock"))
        self._descriptor = lock_file.fileno()

    def mark_outdated(self) -> None:
        try:
            if self._path.exists():
                os.pwrite(self._descriptor, self._identity(), 0)
        except OSError as error:
            raise RunError(self._path, f"cannot write beside it: {error.strerror}") from None

    @property
    def is_outdated(self) -> bool:
        """Whether a run that was killed had marked the file that is there now."""
        if not self._path.exists():
            return False
        identity = self._identity()
        return os.pread(self._descriptor, len(identity), 0) == identity

    def _identity(self) -> bytes:
        status = self._path.stat()
        return f"{status.st_ino:32}{status.st_mtime_ns:32}".encode()


def draft_of(path: Path) -> Path:
    """The name of the draft that `replacing` yields, for a library that opens files itself."""
    return hidden_path(path, DRAFT_ENDING)


def hidden_path(path: Path, ending: str) -> Path:
    """.NAME.ENDING beside the file, or beside its target if it is a link."""
    target = path.resolve()
    return target.with_name(f".{target.name}.{ending}")


@contextmanager
def _locked_beside(path: Path, ending: str) -> Iterator[tuple[Path, IO[bytes]]]:
    """Opens and locks a hidden file. Unless it is renamed, it is removed at the end."""
    hidden = hidden_path(path, ending)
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
