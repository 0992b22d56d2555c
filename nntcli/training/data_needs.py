"""Estimates the memory that a model's data will take, before any of it is opened."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntcli import system
from nntcli.data.kinds import MEDIA_KINDS, Kind, are_sounds, kind_of, text_kind_of
from nntcli.data.ports import Ports
from nntcli.data.resizing import STRETCH, stated_resizing
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.memory.allowance import Need
from nntcli.training.footprint import OPENED_BYTES, unopened_bytes, usual_startup_bytes
from nntcli.training.model import Model

# Measured upper bounds, for all copies made while the data and its preparation are read or saved.
COLUMN_BYTES = 700
FEATURE_BYTES = 1450  # in addition, for a column that the model uses
CATEGORY_BYTES = 1100  # for a category or a class
TABLE_BYTES = 400  # for each file in a set of tables
CHARACTER_BYTES = 15  # for each character of a name, as JSON writes it
DATES_BYTES = 6 << 20  # for the days and minutes that the parser of dates remembers

FIRST_LINES, MAX_LINE_BYTES = 4, 2**22
SAMPLES, SAMPLE_BYTES = 8, 2**13
MAX_NAME_JSON_LENGTH = 1200  # 200 characters, each of which JSON may escape
USUAL_CLASS_LENGTH = 60  # for texts, among which a sample of the file would not show the classes


def paths_of(model: Model, sets: Iterable[str]) -> list[Path]:
    return [model.spec.data[name].keys.path for name in sets if name in model.spec.data]


def names_bytes(model: Model, paths: Iterable[Path]) -> int:
    """Estimates the memory for the names of columns, categories and classes.

    They stay in memory during the run. The files share them, so the largest estimate counts.
    """
    sizes = [0]
    for path in paths:
        with suppress(OSError, ValueError, InputError):  # opening the data will say what is wrong
            if path.is_dir() and kind_of(path, _stated_type(model, path)) == "table":
                sizes.append(_table_set_bytes(path, model))
            elif path.is_dir():
                sizes.append(_class_folders_bytes(path, model.ports))
            elif text_kind(model, path):
                classes = 0 if model.ports.predicts_tokens else _class_count(model.ports)
                sizes.append(classes * (CATEGORY_BYTES + CHARACTER_BYTES * USUAL_CLASS_LENGTH))
            elif path.is_file() and kind_of(path, _stated_type(model, path)) == "table":
                sizes.append(_table_bytes(path, model))
    return max(sizes)


def decoding_needs(
    model: Model, labelled: Sequence[Path], others: Sequence[Path] = ()
) -> list[Need]:
    """Estimates the memory to tokenize each text, and to decode pictures or sounds."""
    sources = [([path], True) for path in labelled if _is_media(path)]
    if paths := list(filter(_is_media, others)):
        sources.append((paths, False))
    stated = (stated_resizing(data.keys) for data in model.spec.data.values())
    resizing = next(filter(None, stated), STRETCH)
    needs = []
    for source, has_classes in sources:
        with suppress(InputError):  # opening the data will say what is wrong
            if are_sounds(source, model.ports):
                from nntcli.data.sound.source import sounds_need

                needs.append(sounds_need(source, model.ports.inputs[0], has_classes))
            else:
                from nntcli.data.pictures.conversion import decoding_need

                needs += [
                    decoding_need(source, port.shape, has_classes, resizing)
                    for port in model.ports.inputs
                ]
    # Those were measured here, but a run may have other sets open when it decodes one.
    needs = [need._replace(held=need.held + unopened_bytes(model)) for need in needs]
    return needs + _tokenizing_needs(model, [*labelled, *others])


def usual_decoding_needs(model: Model) -> list[Need]:
    """The `decoding_needs` of the sets that the model's mode reads. Inference has none yet."""
    sets = {Mode.TRAIN: list(model.spec.data), Mode.EVALUATE: model.spec.scored_sets}
    return decoding_needs(model, paths_of(model, sets.get(model.mode, [])))


def _tokenizing_needs(model: Model, paths: Sequence[Path]) -> list[Need]:
    if not (tokenizer := model.spec.model.tokenizer):
        return []
    from nntcli.data.text.memory import tokenizing_need

    # The child process copies some of the pages that it shares with the run.
    run_bytes = max(usual_startup_bytes(model), model.startup_bytes) + OPENED_BYTES
    held, needs = int(run_bytes * (1 + system.USUALLY_COPIED)), []
    for path in paths:
        with suppress(OSError):  # opening the data will say what is wrong
            if kind := text_kind(model, path):
                by_lines = not (kind == "text" and model.ports.predicts_tokens)
                needs.append(tokenizing_need(path, tokenizer, by_lines, held))
    return needs


def text_kind(model: Model, path: Path) -> Kind | None:
    """The kind of text in the file, if the model will tokenize it."""
    return text_kind_of(path, _stated_type(model, path), model.ports) if path.is_file() else None


def _stated_type(model: Model, path: Path) -> str | None:
    return {data.keys.path: data.keys.type for data in model.spec.data.values()}.get(path)


def _is_media(path: Path) -> bool:
    return kind_of(path) in MEDIA_KINDS


def _class_count(ports: Ports) -> int:
    return sum(port.class_count for port in ports.labels if port.takes_classes)


def _class_folders_bytes(path: Path, ports: Ports) -> int:
    from nntcli.data.folders import folders_in

    names = (folder.name for folder in islice(folders_in(path), _class_count(ports)))
    return sum(CATEGORY_BYTES + CHARACTER_BYTES * len(json.dumps(name)) for name in names)


def _table_set_bytes(folder: Path, model: Model) -> int:
    from nntcli.data.tables.table_sets import tables_in

    names = [name for name, _ in tables_in(folder)]
    own = sum(TABLE_BYTES + CHARACTER_BYTES * len(name) for name in names)
    return own + _table_bytes(Path(names[0]), model)


class _TableSample(NamedTuple):
    """What a look at a few parts of a table shows. Lengths are those of the text as JSON."""

    columns: int
    header_length: int
    longest_cell: int


def _indexed_categories(model: Model) -> int:
    """The columns of `indices` come last, and have at most as many as their embeddings' rows."""
    columns = max((len(data.keys.indices) for data in model.spec.data.values()), default=0)
    limits = [port.limits.ravel() for port in model.ports.inputs if port.limits is not None]
    rows = [int(limit) for each in limits for limit in each[np.isfinite(each)]]
    return sum(rows[-columns:]) if columns else 0


def _table_bytes(path: Path, model: Model) -> int:
    """Assumes that the model's values beyond one for each column are one-hot categories."""
    from nntcli.data.cache import stamp

    table, ports = _sample_table(path, stamp([path])), model.ports
    values = sum(port.shape.width for port in ports.inputs)
    values += sum(port.shape.width for port in ports.labels if not port.takes_classes)
    features = min(values, table.columns)
    categories = _class_count(ports) + _indexed_categories(model) + values - features
    has_dates = any(data.keys.dates for data in model.spec.data.values())
    return (
        COLUMN_BYTES * table.columns
        + FEATURE_BYTES * features
        + CHARACTER_BYTES * table.header_length
        + categories * (CATEGORY_BYTES + CHARACTER_BYTES * table.longest_cell)
        + (DATES_BYTES if has_dates else 0)
    )


@lru_cache(maxsize=8)
def _sample_table(path: Path, version: str) -> _TableSample:
    """Reads little, because the real parser's memory is what is being estimated.

    Loading a model and opening its data both ask. `version` changes whenever the file does.
    """
    from nntcli.data.tables.text import DELIMITERS

    # Spaces also occur within cells, so they count only if no other delimiter is found.
    delimiters = "".join(mark for mark in DELIMITERS.values() if mark != " ")
    with path.open(encoding="latin-1") as file:
        lines = [file.readline(MAX_LINE_BYTES) for _ in range(FIRST_LINES)]
    columns = 1 + max(line.count(mark) for line in lines for mark in delimiters)
    header = lines[0].encode("latin-1")
    if columns == 1:
        columns = len(header.split())
    longest = max(map(_json_length, _longest_cells(path, delimiters)))
    return _TableSample(columns, _json_length(header), min(longest, MAX_NAME_JSON_LENGTH))


def _longest_cells(path: Path, delimiters: str) -> Iterator[bytes]:
    """Yields the longest cell in each of a few evenly spaced parts of the file."""
    with path.open("rb") as file:
        for number in range(SAMPLES):
            file.seek(path.stat().st_size * number // SAMPLES)
            yield max(re.split(f"[{delimiters}\r\n]".encode(), file.read(SAMPLE_BYTES)), key=len)


def _json_length(text: bytes) -> int:
    return len(json.dumps(text.decode(errors="replace")))
