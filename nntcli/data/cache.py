"""The data cache. Slow decoding is done once, in a child process, and its result is a file.

An entry is the decoded bytes, then notes on them as JSON, then the length of those notes, and last
a CRC-32 of its name and all of that. One that fails the check is decoded again.
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from importlib.util import source_hash
from pathlib import Path
from time import time_ns
from typing import IO, Any, NamedTuple
from zlib import crc32

from nntcli import system
from nntcli.config.values import byte_count
from nntcli.errors import InputError, RunError
from nntcli.kernels.cache import cache_root

USUAL_LIMIT = "4GiB"
LENGTH_BYTES, CHECKSUM_BYTES = 8, 4
PIECE_BYTES = 2**16

Decode = Callable[[IO[bytes]], Any]
"""Writes the bytes, and returns the notes."""


class Decoded(NamedTuple):
    file: IO[bytes]
    notes: Any


def stamp(paths: Iterable[str | Path]) -> str:
    """A digest that changes with the files, even if their mtime is set back."""
    digest = b""
    for path in paths:
        status = os.stat(path)  # noqa: PTH116
        facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest = source_hash(digest + os.fsencode(path) + repr(facts).encode())
    return digest.hex()


def decoded(key: object, decode: Decode, files: ExitStack) -> Decoded:
    """Opens the entry for `key`, and runs `decode` first if there is none.

    The `repr` of `key` must hold all that the result depends on, such as a `stamp`.
    """
    decoders = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
    path = cache_root() / "data" / source_hash(decoders + ascii(key).encode()).hex()
    limit = _limit()
    with suppress(OSError):  # it is missing or cannot be read
        if _is_intact(file := files.enter_context(path.open("rb")), path.name):
            _mark_used(path)
            return _read(file)
    try:
        return _read(_build(path, decode, limit, files))
    except OSError as error:
        hint = "Set NNTCLI_CACHE_DIR to a folder with room."
        raise RunError(
            path.parent, f"cannot store the decoded data: {error.strerror}", hint
        ) from None


def _build(path: Path, decode: Decode, limit: int, files: ExitStack) -> IO[bytes]:
    import tempfile  # most runs never need it

    with suppress(OSError):
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700)
    if not os.access(path.parent, os.W_OK):  # then it is decoded anew for each run
        file: IO[bytes] = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        system.run_in_child(lambda: _write(file, path.name, decode))
        return file
    descriptor, draft = tempfile.mkstemp(".part", dir=path.parent)
    file = files.enter_context(os.fdopen(descriptor, "r+b"))
    try:
        system.run_in_child(lambda: _write(file, path.name, decode))
        with suppress(OSError):  # another run has deleted the draft, or a folder is in the way
            Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    _mark_used(path)
    system.run_in_child(lambda: _trim(path.parent, limit))  # listing may take much memory
    return file


def _write(file: IO[bytes], name: str, decode: Decode) -> None:
    notes = json.dumps(decode(file)).encode()
    file.seek(0, os.SEEK_END)
    file.writelines([notes, len(notes).to_bytes(LENGTH_BYTES, "little")])
    file.flush()
    file.write(_checksum(file, name, file.tell()))
    file.flush()
    os.fsync(file.fileno())  # a full disk may show only now


def _is_intact(file: IO[bytes], name: str) -> bool:
    end = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
    return end > 0 and os.pread(file.fileno(), CHECKSUM_BYTES, end) == _checksum(file, name, end)


def _checksum(file: IO[bytes], name: str, end: int) -> bytes:
    """It covers the name too, so that an intact entry under a wrong name fails the check."""
    checksum = crc32(name.encode())
    for start in range(0, end, PIECE_BYTES):
        checksum = crc32(os.pread(file.fileno(), min(PIECE_BYTES, end - start), start), checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def _read(file: IO[bytes]) -> Decoded:
    end = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES - LENGTH_BYTES
    length = int.from_bytes(os.pread(file.fileno(), LENGTH_BYTES, end), "little")
    return Decoded(file, json.loads(os.pread(file.fileno(), length, end - length)))


def _mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time_ns(),) * 2)  # the file system's own clock is coarse


def _trim(folder: Path, limit: int) -> None:
    """Deletes the least recently used entries. A run that has one open can still read it."""
    with suppress(OSError):  # another run is trimming too
        statuses = ((path.stat(), path.name) for path in folder.iterdir())
        entries = [(status.st_mtime_ns, status.st_size, name) for status, name in statuses]
        for _, size, name in sorted(entries, reverse=True):
            if size <= limit:
                limit -= size
            else:
                (folder / name).unlink()


def _limit() -> int:
    try:
        return byte_count(text := os.environ.get("NNTCLI_CACHE_LIMIT") or USUAL_LIMIT)
    except ValueError:
        raise InputError("NNTCLI_CACHE_LIMIT", f"'{text}' is not a size such as 4GiB") from None
