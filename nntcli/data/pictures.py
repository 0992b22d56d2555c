"""Pictures, brought to a model's input shape as bytes from 0 to 255."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple
from zlib import crc32

import numpy as np

from nntcli import system
from nntcli.data.cache import decoded, stamp
from nntcli.data.classes import in_order
from nntcli.data.listener import Listener
from nntcli.data.ports import Port
from nntcli.data.stored import FLOAT32, UINT8, StoredArray
from nntcli.errors import InputError
from nntcli.wording import nearest

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
FOLDERS_HINT = "Put each class's pictures in a folder named after it."
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SET_WORDS = {
    "train_set": {"train", "training"},
    "valid_set": {"val", "valid", "validation", "validate", "dev"},
    "test_set": {"test", "testing", "eval", "evaluation"},
}


class Pictures(NamedTuple):
    pixels: StoredArray
    numbers: StoredArray  # of their classes; zeros if they have none
    classes: list[str]

    def names(self) -> Iterator[str]:
        """Each one's path."""
        with open(self.pixels.file.fileno(), "rb", closefd=False) as file:
            file.seek(self.pixels.count * self.pixels.record_bytes)
            for _ in range(self.pixels.count):
                yield json.loads(file.readline())


class Survey(NamedTuple):
    total: int
    classes: dict[str, int]  # the folders that hold pictures, and how many
    skipped: int
    first_skipped: str
    stamp: str


def is_pictures(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def set_folders(path: Path) -> dict[str, Path]:
    """The folder of each data set, if `path` holds folders such as train/ and val/, not classes.

    A validation or test folder without class folders has no labels, and is left out.
    """
    folders = _folders_in(path)
    sets: dict[str, Path] = {}
    others = []
    for folder in folders:
        if name := _set_named_by(folder):
            sets.setdefault(name, folder)
        else:
            others.append(folder)
    if "train_set" not in sets:
        return {}
    # Beside car/ and bus/, train/ is a class, even if all three have folders of their own.
    if others and not (len(sets) > 1 and _folders_in(sets["train_set"])):
        return {}
    return {
        name: sets[name]
        for name in SET_WORDS
        if name in sets and (name == "train_set" or _folders_in(sets[name]))
    }


def _set_named_by(folder: Path) -> str | None:
    """A longer name, such as seg_train or test_set, counts only if the folder holds classes."""
    words = re.findall("[a-z]+", folder.name.lower())
    for name, set_words in SET_WORDS.items():
        if set_words.intersection(words) and (len(words) == 1 or _folders_in(folder)):
            return name
    return None


def _folders_in(path: Path) -> list[Path]:
    try:
        with os.scandir(path) as entries:
            names = [each.name for each in entries if _is_visible(each.name) and each.is_dir()]
    except OSError:  # it is no folder, or `survey` will say why it cannot be read
        return []
    return [path / name for name in in_order(names)]


def open_pictures(
    path: Path,
    port: Port,
    classes: Sequence[str] | None,
    listener: Listener,
    files: ExitStack,
    labelled: bool = True,
) -> Pictures:
    """One picture, or a folder. If they are `labelled`, each folder in it is a class.

    Classes are numbered as in `classes`, or without those in the order of their names.
    """
    if port.shape.channels not in MODES:
        cause = f"pictures have 1, 3 or 4 channels, but [{port.layer}] takes {port.shape}"
        raise InputError(path, cause, "Give it an input_shape such as 3:64:64.")
    found = survey(path, labelled)
    if found.skipped:
        what = "pictures in a class's folder" if labelled else "pictures of a known format"
        listener.notice(
            f"{path}: skipped {found.skipped:,} file(s) that are not {what}, "
            f"such as {found.first_skipped}."
        )
    known = list(classes or found.classes) if labelled else []
    for name in found.classes if labelled else ():
        if name not in known:
            raise InputError(path / name, "the model knows no such class", nearest(name, known))

    def decode(file: IO[bytes]) -> str:
        from nntcli.data.picture_files import read_pixels

        checksum = 0
        for done, (name, folder) in enumerate(_pictures(path, labelled)):
            listener.progress(f"decoding {path}", done / found.total)
            pixels = read_pixels(name, port.shape, MODES[port.shape.channels])
            file.write(record := pixels + np.float32(numbers.get(folder, 0)).tobytes())
            checksum = crc32(record, checksum)
        if file.tell() != found.total * record_bytes:
            raise InputError(path, "the folder changed while it was read", "Try again.")
        file.writelines(f"{json.dumps(name)}\n".encode() for name, _ in _pictures(path, labelled))
        listener.progress("", 1)
        return f"{checksum:08x}"

    numbers, record_bytes = {name: n for n, name in enumerate(known)}, port.shape.size + 4
    file, digest = decoded(("pictures", found.stamp, port.shape, known), decode, files)
    pixels = StoredArray(str(path), file, 0, record_bytes, found.total, port.shape, UINT8, digest)
    labels = replace(pixels, start=port.shape.size, shape=(), dtype=FLOAT32, digest=f"{digest}y")
    return Pictures(pixels, labels, known)


def survey(path: Path, labelled: bool) -> Survey:
    """In a child process, since the names in a large folder take much memory."""
    if not path.exists():
        raise InputError(path, "there is no such file")
    try:
        found = system.run_in_child(lambda: _survey(path, labelled))
    except OSError as error:
        raise InputError(error.filename or path, f"cannot read it: {error.strerror}") from None
    if not found.total:
        where = "in folders below this one" if labelled else "here"
        hint = FOLDERS_HINT * labelled
        raise InputError(path, f"there are no pictures {where}", hint)
    return found


def sample_paths(path: Path) -> Iterator[str]:
    return (name for name, _ in _pictures(path, labelled=True))


def _survey(path: Path, labelled: bool) -> Survey:
    pictures, strays = [], []
    counts: dict[str, int] = {}
    for name, folder in _files(path):
        if _is_picture(name, folder, labelled):
            pictures.append(name)
            counts[folder] = counts.get(folder, 0) + 1
        else:
            strays.append(name)
    classes = {name: counts[name] for name in in_order(counts)}
    return Survey(len(pictures), classes, len(strays), "".join(strays[:1]), stamp(pictures))


def _pictures(path: Path, labelled: bool) -> Iterator[tuple[str, str]]:
    return (file for file in _files(path) if _is_picture(*file, labelled))


def _is_picture(name: str, folder: str, labelled: bool) -> bool:
    return name.lower().endswith(SUFFIXES) and bool(folder or not labelled)


def _files(path: Path) -> Iterator[tuple[str, str]]:
    """Each with the name of the folder in `path` that it is under. Hidden ones are left out."""

    def fail(error: OSError) -> None:
        raise error

    if not path.is_dir():
        yield str(path), ""
        return
    for top in in_order(filter(_is_visible, os.listdir(path))):  # noqa: PTH208
        if not (path / top).is_dir():
            yield str(path / top), ""
            continue
        for folder, below, names in os.walk(path / top, onerror=fail):
            below[:] = in_order(filter(_is_visible, below))
            yield from ((f"{folder}/{name}", top) for name in in_order(filter(_is_visible, names)))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
