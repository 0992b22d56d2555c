"""Inference on the texts that a Python program gives."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nntcli.api.text_records import as_records, text_field
from nntcli.data.dataset import Text
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import apply, inverse
from nntcli.data.text.batches import Capacity, in_order
from nntcli.data.text.encoding import encode_samples
from nntcli.data.text.loader import TextInputs
from nntcli.data.text.reading import Record
from nntcli.data.text.samples import LanguageSamples, whole_texts
from nntcli.data.text.tokenizer import Tokenizer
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
"""A step has room for one text for every so many of its tokens."""


class TextPredictor(Instance):
    """It has steps of a few sizes, so that a short text does not pay for the longest."""

    def __init__(
        self, model: Model, engine: Engine, weights: WeightSource, preparation: Preparation
    ) -> None:
        self._tokenizer = Tokenizer(_tokenizer_of(model))
        reserve_data_memory(model, preparation)
        self._field = text_field(preparation)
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
                for row, own in enumerate(by_text(self.model, port, output, lengths), batch[0].row):
                    result[row] = own
        pairs = zip(results, self._to_units, strict=True)
        return [result if affine is None else apply(affine, result) for result, affine in pairs]

    def _tokenized(self, given: Iterable[Any]) -> Iterator[Array]:
        tokenizer, rows = self._tokenizer, enumerate(as_records(given, self._field), 1)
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
            self.engine.notice(f"Cut {cut:,} text(s) to {self._length:,} tokens.")


def _capacities(longest: int) -> list[Capacity]:
    """The largest comes first, since planning favours it."""
    sizes = [FEWEST_PREDICTED_ROWS, GROWTH * FEWEST_PREDICTED_ROWS]
    while sizes[-1] < longest:
        sizes.append(min(GROWTH * sizes[-1], longest))
    return [predicting_capacity(size, size // TOKENS_PER_SLOT) for size in reversed(sizes)]


def _tokenizer_of(model: Model) -> Path:
    if not (model.ports.tokenizer and model.ports.vocabulary):
        hint = "A text model has a 'tokenizer', and one input of token numbers."
        raise InputError(model.spec.path, "texts were given, but the model takes numbers", hint)
    return model.ports.tokenizer
