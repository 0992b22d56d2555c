"""Texts that a Python program gives: strings, or records as a JSON Lines file has them."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from nntcli.config.data_sets import DataSpec
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError


def are_texts(samples: object) -> TypeGuard[Collection[Any]]:
    if isinstance(samples, np.ndarray):  # first, since each call of `predict` asks
        return samples.ndim == 1 and samples.size > 0 and isinstance(samples[0], str | Mapping)
    if not isinstance(samples, Collection) or isinstance(samples, str | Mapping):
        return False
    return getattr(samples, "ndim", 1) == 1 and isinstance(next(iter(samples), 0), str | Mapping)


def write_texts(
    data: DataSpec, texts: Collection[Any], labels: Any, known: Preparation
) -> DataSpec:
    """Writes the set's file as JSON Lines. Returns the set with the names of its columns."""
    name, field = data.section.name, text_field(known)
    records = as_records(texts, field)
    label_names: Sequence[str] = [label.name for label in known.table.labels] if known.table else []
    if labels is not None:
        rows = np.asarray(labels, object)
        if not rows.ndim or len(rows) != len(texts):
            raise InputError(name, f"there are {len(texts):,} texts, but not as many labels")
        rows = rows.reshape(len(texts), -1)
        label_names = label_names or _new_label_names(rows.shape[1])
        if rows.shape[1] != len(label_names):
            cause = f"a label has {rows.shape[1]} values, but training had {len(label_names)}"
            raise InputError(name, cause)
        pairs = zip(records, rows, strict=True)
        records = ({**record, **dict(zip(label_names, row, strict=True))} for record, row in pairs)
    with data.keys.path.open("w") as file:
        file.writelines(f"{json.dumps(record, default=_plain)}\n" for record in records)
    if labels is None:
        return data
    return replace(data, keys=replace(data.keys, columns=(field,), label=tuple(label_names)))


def as_records(texts: Iterable[Any], field: str) -> Iterator[Mapping[str, Any]]:
    return (text if isinstance(text, Mapping) else {field: text} for text in texts)


def text_field(known: Preparation) -> str:
    return known.table.features[0].name if known.table else "text"


def _new_label_names(count: int) -> Sequence[str]:
    return ["label"] if count == 1 else [f"label_{number}" for number in range(count)]


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise InputError("", f"a text or a label cannot be a {type(value).__name__}")
