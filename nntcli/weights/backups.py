"""Keeps weight files that are about to be replaced.

The files of the last few runs become NAME.earlier-1.EXT and so on. A file that other saves name as
their base becomes NAME.base-CHECKSUM.EXT, where they find it. nntcli never removes that one.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.errors import InputError
from nntcli.weights.atomic import hidden_path, replacing
from nntcli.weights.safetensors import BASE_CRC_KEY, BASE_FILE_KEY, may_have_base, read_header
from nntcli.weights.tensor_file import TensorFile, checksum_of

BACKUPS_KEPT = 3
BASE_MARK = "is-base"

Companion = Callable[[Path], Path]
"""Gives the path of a file that belongs with another, and is backed up with it."""


def back_up(path: Path, notice: Notice, *companions: Companion) -> None:
    """Gives the file a second name, so that it also stays in place until it is replaced.

    If a kill interrupts this, calling it again finishes the job without dropping another backup.
    """
    backups = [backup_path(path, n + 1) for n in range(BACKUPS_KEPT)]
    if not (backups[0].exists() and backups[0].samefile(path)):
        _rotate(path, backups, companions, notice)
    notice(f"The earlier {path} is kept as {backups[0]}.")


def backup_path(path: Path, age: int = 1) -> Path:
    return path.with_suffix(f".earlier-{age}{path.suffix}")


def replace_with_backup(path: Path, content: bytes, notice: Notice) -> None:
    """An old file with the same content needs none."""
    with replacing(path) as file:
        file.write(content)
        if path.exists() and path.read_bytes() != content:
            back_up(path, notice)


def _rotate(
    path: Path, backups: list[Path], companions: Sequence[Companion], notice: Notice
) -> None:
    def group(file: Path) -> list[Path]:
        return [*(companion(file) for companion in companions), file]

    # The backups move up as far as the first free name. If none is free, the oldest is dropped.
    free = next((n for n, name in enumerate(backups) if not name.exists()), len(backups) - 1)
    affected = backups[: free + 1]
    for backup in affected:
        for file in group(backup):
            keep_if_base(file, notice)
    for newer, older in reversed(list(pairwise(affected))):
        for source, target in zip(group(newer), group(older), strict=True):
            if source.exists():
                source.replace(target)
    for source, target in zip(group(path), group(backups[0]), strict=True):
        target.unlink(missing_ok=True)
        if source.exists():
            _link_or_copy(source.resolve(), target)


def mark_as_base(path: Path) -> None:
    """Leaves an empty .NAME.is-base beside the file, which `keep_if_base` looks for."""
    with suppress(OSError):  # where this cannot be written, the file cannot be replaced either
        hidden_path(path, BASE_MARK).open("ab").close()


def restore_base_mark(path: Path) -> None:
    """Marks the file if a save beside it needs it. Call it once, before saving under this name.

    A mark is hidden, so moving or copying the files with `*` leaves it behind.
    """
    if not path.exists():
        return
    needed = set()
    for neighbour in filter(os.path.isfile, path.parent.glob("*.safetensors")):
        with suppress(InputError):  # it is unreadable or damaged
            file = TensorFile(neighbour)
            metadata = read_header(file).metadata if may_have_base(file) else {}
            if Path(metadata.get(BASE_FILE_KEY, "")).name == path.name:
                needed.add(metadata.get(BASE_CRC_KEY))
    if needed and checksum_of([TensorFile(path)]) in needed:
        mark_as_base(path)


def keep_if_base(path: Path, notice: Notice) -> None:
    """Call it before the file is replaced or renamed."""
    mark = hidden_path(path, BASE_MARK)
    if not mark.exists():
        return
    if path.exists():
        kept = kept_base_path(path, checksum_of([TensorFile(path)]))
        if not kept.exists():
            _link_or_copy(path.resolve(), kept)
        notice(f"Other saved weights have {path} as their base, so it is kept as {kept}.")
    mark.unlink(missing_ok=True)


def kept_base_path(path: Path, checksum: str) -> Path:
    target = Path(os.path.realpath(path))
    return target.with_suffix(f".base-{checksum}{path.suffix}")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and some network file systems have no links
        import shutil

        with source.open("rb") as file, replacing(target) as copy:
            shutil.copyfileobj(file, copy)
