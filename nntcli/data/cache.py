"""What is slow to decode is decoded once, in a child process, into a file of the cache.

An entry is the decoded bytes, then notes on them as JSON, then the length of those notes.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from importlib.util import source_hash
from pathlib import Path
from time import time_ns
from typing import IO, Any, NamedTuple

from nntcli import system
from nntcli.config.values import byte_count
from nntcli.errors import InputError, RunError
from nntcli.runtime.cache import cache_root

USUAL_LIMIT = "4GiB"
LENGTH_BYTES = 8

Decode = Callable[[IO[bytes]], Any]
"""Writes the bytes, and returns the notes."""


class Decoded(NamedTuple):
    file: IO[bytes]
    notes: Any


def stamp(paths: Iterable[str | Path]) -> str:
    """Changes with the files, even if their time of modification is set back."""
    digest = b""
    for path in paths:
        status = os.stat(path)  # noqa: PTH116
        facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest = source_hash(digest + os.fsencode(path) + repr(facts).encode())
    return digest.hex()


def decoded(key: object, decode: Decode, files: ExitStack) -> Decoded:
    """The `repr` of `key` must hold all that the result depends on, such as a `stamp`."""
    decoders = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
    path = cache_root() / "data" / source_hash(decoders + ascii(key).encode()).hex()
    limit = _limit()
    with suppress(OSError, ValueError):  # it is missing or damaged
        entry = _read(files.enter_context(path.open("rb")))
        _mark_used(path)
        return entry
    try:
        return _read(_build(path, decode, limit, files))
    except OSError as error:
        hint = "Set NNTCLI_CACHE_DIR to a folder with room."
        raise RunError(
            path.parent, f"cannot store the decoded data: {error.strerror}", hint
        ) from None


def _build(path: Path, decode: Decode, limit: int, files: ExitStack) -> IO[bytes]:
    with suppress(OSError):
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700)
    if not os.access(path.parent, os.W_OK):  # then it is decoded anew for each run
        file: IO[bytes] = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        system.run_in_child(lambda: _write(file, decode))
        return file
    descriptor, draft = tempfile.mkstemp(".part", dir=path.parent)
    file = files.enter_context(os.fdopen(descriptor, "r+b"))
    try:
        system.run_in_child(lambda: _write(file, decode))
        with suppress(FileNotFoundError):  # another run has needed the room
            Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    _mark_used(path)
    _trim(path.parent, limit)
    return file


def _write(file: IO[bytes], decode: Decode) -> None:
    notes = json.dumps(decode(file)).encode()
    file.seek(0, os.SEEK_END)
    file.write(notes + len(notes).to_bytes(LENGTH_BYTES, "little"))
    file.flush()
    os.fsync(file.fileno())


def _read(file: IO[bytes]) -> Decoded:
    end = os.fstat(file.fileno()).st_size - LENGTH_BYTES
    length = int.from_bytes(os.pread(file.fileno(), LENGTH_BYTES, end), "little")
    if length > end:
        raise ValueError
    return Decoded(file, json.loads(os.pread(file.fileno(), length, end - length)))


def _mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time_ns(),) * 2)  # the file system's own clock is coarse


def _trim(folder: Path, limit: int) -> None:
    """What was used longest ago goes first. A run that has it open can still read it."""
    with suppress(OSError):  # another run is trimming too
        entries = sorted(((p.stat(), p) for p in folder.iterdir()), key=lambda e: -e[0].st_mtime_ns)
        for status, path in entries:
            if status.st_size <= limit:
                limit -= status.st_size
            else:
                path.unlink()


def _limit() -> int:
    try:
        return byte_count(text := os.environ.get("NNTCLI_CACHE_LIMIT") or USUAL_LIMIT)
    except ValueError:
        raise InputError("NNTCLI_CACHE_LIMIT", f"'{text}' is not a size such as 4GiB") from None
