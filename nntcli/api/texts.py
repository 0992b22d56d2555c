"""Texts that a Python program gives: strings, or records as a JSON Lines file has them."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nntcli.config.data_sets import DataSpec
from nntcli.data.dataset import Text
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import apply, inverse
from nntcli.data.text.encoding import encode_samples
from nntcli.data.text.reading import Record
from nntcli.data.text.samples import LanguageSamples, whole_texts
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.data.text_batches import Capacity, in_order
from nntcli.data.text_loader import TextInputs
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.training.data_budget import reserve_data_memory
from nntcli.training.instance import Instance
from nntcli.training.jobs import Job
from nntcli.training.model import Model
from nntcli.training.text_jobs import FEWEST_PREDICTED_ROWS, predicting_capacity
from nntcli.training.text_outputs import by_text, text_ports
from nntcli.weights.loading import WeightSource
from nntcli.weights.values import Array

GROWTH = 4
"""Each step of a predictor takes this many times the tokens of the one before."""

TOKENS_PER_SLOT = 4


class TextPredictor(Instance):
    """It has steps of a few sizes, so that a short text does not pay for the longest."""

    def __init__(
        self, model: Model, engine: Engine, weights: WeightSource, preparation: Preparation
    ) -> None:
        self._tokenizer = Tokenizer(tokenizer_of(model))
        reserve_data_memory(model, preparation)
        self._field = _text_field(preparation)
        self._is_language_model = model.ports.predicts_tokens
        if self._is_language_model:
            model = model.at_last_token()
        self._length = model.ports.inputs[0].shape.size
        self._to_units = list(map(inverse, preparation.label_affines(model.output_ports)))
        self._jobs = {
            capacity: Job(model.for_texts(capacity), Mode.INFER, 1)
            for capacity in _capacities(self._length)
        }
        super().__init__(engine, list(self._jobs.values()), weights)

    def _bind_all(self) -> None:
        self._steps = {
            capacity: self.bind(job, lambda sample: "a text")
            for capacity, job in self._jobs.items()
        }

    def predict(self, given: Iterable[Any]) -> list[Array]:
        tokens = list(self._tokenized(given))
        texts = [Text(row, 0, len(own), len(own)) for row, own in enumerate(tokens)]
        ports = text_ports(self.model, longest=max(map(len, tokens)))
        results: list[Array] = [np.empty((len(texts), *p.shape), np.float32) for p in ports]
        for batch in in_order(texts, max(self._steps)):
            lengths = [text.length for text in batch]
            fitting = (c for c in self._steps if sum(lengths) <= c.tokens and len(batch) <= c.slots)
            step = self._steps[min(fitting)]
            TextInputs(*map(np.ravel, step.inputs)).fill([tokens[text.row] for text in batch])
            step.run()
            for result, output, port in zip(results, step.outputs, ports, strict=True):
                for text, own in zip(
                    batch, by_text(self.model, port, output, lengths), strict=True
                ):
                    result[text.row] = own
        pairs = zip(results, self._to_units, strict=True)
        return [result if affine is None else apply(affine, result) for result, affine in pairs]

    def _tokenized(self, given: Iterable[Any]) -> Iterator[Array]:
        tokenizer, rows = self._tokenizer, enumerate(_records(given, self._field), 1)
        records = (Record(Path("texts"), number, fields, 0) for number, fields in rows)
        samples = whole_texts(records, self._field, tokenizer)
        if self._is_language_model:
            samples = map(LanguageSamples(tokenizer, labelled=False), records)
        cut = 0
        for sample in encode_samples(samples, tokenizer, self._length):
            if not (tokens := sample.tokens or tokenizer.end_tokens[:1]):
                raise InputError(f"texts, line {sample.line}", "the text is empty")
            cut += sample.is_cut
            yield np.array(tokens, np.int32)
        if cut:
            self.engine.waiting(f"Cut {cut:,} text(s) to {self._length:,} tokens.")


def _capacities(longest: int) -> list[Capacity]:
    """The largest comes first, since planning favours it."""
    sizes = [FEWEST_PREDICTED_ROWS, GROWTH * FEWEST_PREDICTED_ROWS]
    while sizes[-1] < longest:
        sizes.append(min(GROWTH * sizes[-1], longest))
    return [predicting_capacity(size, size // TOKENS_PER_SLOT) for size in reversed(sizes)]


def tokenizer_of(model: Model) -> Path:
    if not (model.ports.tokenizer and model.ports.vocabulary):
        hint = "A text model has a 'tokenizer', and one input of token numbers."
        raise InputError(model.spec.path, "texts were given, but the model takes numbers", hint)
    return model.ports.tokenizer


def write_texts(
    data: DataSpec, texts: Collection[Any], labels: Any, known: Preparation
) -> DataSpec:
    """Writes the set's file as JSON Lines. Returns the set with the names of its columns."""
    name, field = data.section.name, _text_field(known)
    records = _records(texts, field)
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


def _records(texts: Iterable[Any], field: str) -> Iterator[Mapping[str, Any]]:
    return (text if isinstance(text, Mapping) else {field: text} for text in texts)


def _text_field(known: Preparation) -> str:
    return known.table.features[0].name if known.table else "text"


def _new_label_names(count: int) -> Sequence[str]:
    return ["label"] if count == 1 else [f"label_{number}" for number in range(count)]


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise InputError("", f"a text or a label cannot be a {type(value).__name__}")
