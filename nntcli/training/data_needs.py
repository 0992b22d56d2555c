"""The memory that a model's data will take, judged before any of it is opened."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nntcli.data.kinds import kind_of
from nntcli.data.ports import Ports
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.memory.allowance import Need
from nntcli.training.model import Model

# Upper bounds for all the copies while the data is read and its preparation saved, as measured.
COLUMN_BYTES = 700
FEATURE_BYTES = 1250  # more, for a column that the model uses
CATEGORY_BYTES = 1100  # or a class
LETTER_BYTES = 15  # of a name, as JSON writes it

DELIMITERS = "\t;,|"
FIRST_LINES, MOST_LINE_BYTES = 4, 2**22
SAMPLES, SAMPLE_BYTES = 8, 2**13
MOST_NAME_LETTERS = 1200  # 200 characters, each of which JSON may escape


def paths_of(model: Model, sets: Iterable[str]) -> list[Path]:
    return [model.spec.data[name].keys.path for name in sets if name in model.spec.data]


def names_bytes(model: Model, paths: Iterable[Path]) -> int:
    """For the columns, categories and classes, which stay in memory. The files share them."""
    stated_types = {data.keys.path: data.keys.type for data in model.spec.data.values()}
    sizes = [0]
    for path in paths:
        with suppress(OSError, ValueError):  # opening the data will say what is wrong
            if path.is_dir():
                sizes.append(_class_folders_bytes(path, model.ports))
            elif path.is_file() and kind_of(path, stated_types.get(path)) == "table":
                sizes.append(_table_bytes(path, model.ports))
    return max(sizes)


def decoding_needs(
    model: Model, labelled: Sequence[Path], others: Sequence[Path] = ()
) -> list[Need]:
    """Of the largest picture of each source. Only headers are read."""
    sources = [([path], True) for path in labelled if _is_pictures(path)]
    if paths := list(filter(_is_pictures, others)):
        sources.append((paths, False))
    needs = []
    for source, has_classes in sources:
        from nntcli.data.pictures.conversion import decoding_need

        with suppress(InputError):  # opening the data will say what is wrong
            needs += [decoding_need(source, port.shape, has_classes) for port in model.ports.inputs]
    return needs


def usual_decoding_needs(model: Model) -> list[Need]:
    """Of the sets that the model's mode reads. Samples to predict are not known ahead."""
    sets = {Mode.TRAIN: list(model.spec.data), Mode.EVALUATE: model.spec.scored_sets}
    return decoding_needs(model, paths_of(model, sets.get(model.mode, [])))


def _is_pictures(path: Path) -> bool:
    return kind_of(path) == "pictures"


def _class_count(ports: Ports) -> int:
    return sum(port.class_count for port in ports.labels if port.takes_classes)


def _class_folders_bytes(path: Path, ports: Ports) -> int:
    from nntcli.data.pictures.folders import folders_in

    names = (folder.name for folder in islice(folders_in(path), _class_count(ports)))
    return sum(CATEGORY_BYTES + LETTER_BYTES * len(json.dumps(name)) for name in names)


def _table_bytes(path: Path, ports: Ports) -> int:
    """The values of a row that outnumber the columns must be categories, one-hot."""
    with path.open(encoding="latin-1") as file:
        lines = [file.readline(MOST_LINE_BYTES) for _ in range(FIRST_LINES)]
    columns = 1 + max(line.count(each) for line in lines for each in DELIMITERS)
    header = lines[0].encode("latin-1")
    if columns == 1:
        columns = len(header.split())
    classes = _class_count(ports)
    values = sum(port.shape.width for port in ports.inputs)
    values += sum(port.shape.width for port in ports.labels if not port.takes_classes)
    features = min(values, columns)
    size = COLUMN_BYTES * columns + FEATURE_BYTES * features + LETTER_BYTES * _letters(header)
    longest = min(max(map(_letters, _sampled_cells(path)), default=0), MOST_NAME_LETTERS)
    return size + (classes + values - features) * (CATEGORY_BYTES + LETTER_BYTES * longest)


def _sampled_cells(path: Path) -> Iterator[bytes]:
    """The longest of each of a few stretches of the file."""
    with path.open("rb") as file:
        for number in range(SAMPLES):
            file.seek(path.stat().st_size * number // SAMPLES)
            yield max(re.split(f"[{DELIMITERS}\r\n]".encode(), file.read(SAMPLE_BYTES)), key=len)


def _letters(text: bytes) -> int:
    return len(json.dumps(text.decode(errors="replace")))
