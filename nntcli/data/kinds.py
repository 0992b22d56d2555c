"""Which kind of data a path holds."""

import os
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from nntcli.config.data_sets import RESIZING_KEYS, DataSpec, TableKeys
from nntcli.data.ports import Ports

Kind = Literal["records", "archive", "array", "table", "pictures", "sounds", "json_lines", "text"]

TEXTUAL_KINDS: tuple[Kind, ...] = "table", "json_lines", "text"
MEDIA_KINDS: tuple[Kind, ...] = "pictures", "sounds"  # they have a file for each sample

TABLES_PER_SAMPLE = 5
"""Pictures and sounds often come with a few text files each, which do not make a folder tables."""

UTF_16_MARKS = BOM_UTF16_LE, BOM_UTF16_BE

SUFFIXES: dict[str, Kind] = {
    **dict.fromkeys((".dat", ".raw", ".bin"), "records"),
    **dict.fromkeys((".npy", ".gz"), "array"),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".data"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_lines"),
    ".md": "text",
    ".npz": "archive",
}


def kind_of(path: Path, stated_type: str | None = None) -> Kind:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir may raise)
        return "table" if stated_type == "table" else _kind_of_folder(path)
    kind = "array" if path.name.endswith("ubyte") else SUFFIXES.get(path.suffix.lower())
    if stated_type == "table":
        return "table"
    if stated_type == "text":
        return "text"
    # NNTrainer's files say `type = file` for all data, so a text file must still count as a table.
    if stated_type == "file" and (not kind or (kind == "table" and not _is_text(path))):
        return "records"
    if kind:
        return kind
    return _kind_of_sample(path.name) or "array"


def kind_of_set(spec: DataSpec) -> Kind:
    """Also refuses a set that does not exist, and keys that do not apply to its kind."""
    path, section = spec.keys.path, spec.section
    try:
        path.stat()
    except PermissionError:
        raise section.error(
            "path", f"you have no permission to read the folder of {path}"
        ) from None
    except (OSError, ValueError):
        hint = "A relative path in a model file starts at that file's folder."
        raise section.error("path", f"there is no file {path}", hint) from None
    kind = kind_of(path, spec.keys.type)
    if spec.keys.files and not (kind == "table" and path.is_dir()):
        hint = "Remove it; or if the folder holds tables, add `type = table`."
        raise section.error("files", f"'files' is for a folder of tables, unlike {path}", hint)
    if spec.keys.label_path and kind != "array":
        raise section.error("label_path", f"{path} holds its own labels", "Remove 'label_path'.")
    if kind not in TEXTUAL_KINDS and (keys := section.entries.keys() & TableKeys.declared()):
        hint = "Remove it; or if this is a table, add `type = table`."
        raise section.error(min(keys), f"'{min(keys)}' is for tables, and {path} is not one", hint)
    if kind != "pictures" and (keys := section.entries.keys() & RESIZING_KEYS):
        raise section.error(min(keys), f"'{min(keys)}' is for pictures, and {path} holds none")
    return kind


def are_sounds(paths: Iterable[Path], ports: Ports) -> bool:
    """Whether pictures or sounds are read from these. Where there are both, the model decides."""
    if any(port.sample_rate for port in ports.inputs):
        return True
    kinds = set(map(kind_of, paths))
    return "sounds" in kinds and "pictures" not in kinds


def is_plain_text(path: Path, stated_type: str | None) -> bool:
    """Whether a model with a tokenizer takes the file for plain text."""
    is_txt = path.suffix.lower() == ".txt" and stated_type != "table"
    return is_txt or kind_of(path, stated_type) == "text"


def text_kind_of(path: Path, stated_type: str | None, ports: Ports) -> Kind | None:
    """The kind of text that a file holds for this model, or None if it is not to be tokenized.

    For a model with a tokenizer, a .txt is plain text, and a table has a column of texts.
    """
    kind = kind_of(path, stated_type)
    if kind != "table":
        return kind if kind in TEXTUAL_KINDS else None
    if not ports.tokenizer:
        return None
    if is_plain_text(path, stated_type):
        return "text"
    from nntcli.data.text.tables import holds_token_numbers

    return None if holds_token_numbers(path, ports.inputs[0].shape.size) else "table"


def _kind_of_folder(path: Path) -> Kind:
    """Judges by the suffixes of some of its files. A folder with none that tell is pictures."""
    from nntcli.data.folders import glance

    counts = Counter(
        _kind_of_sample(name) or SUFFIXES.get(Path(name).suffix.lower()) for name in glance(path)
    )
    medium: Kind = "sounds" if counts["sounds"] > counts["pictures"] else "pictures"
    return "table" if counts["table"] > TABLES_PER_SAMPLE * counts[medium] else medium


def _kind_of_sample(name: str) -> Kind | None:
    from nntcli.data.folders import PICTURES, SOUNDS

    if PICTURES.has(name):
        return "pictures"
    return "sounds" if SOUNDS.has(name) else None


def _is_text(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    is_utf_16 = start.startswith(UTF_16_MARKS)
    codes = map(ord, start.decode("utf-16", "replace")) if is_utf_16 else start
    return all(code >= 32 or code in b"\t\r\n" for code in codes)
