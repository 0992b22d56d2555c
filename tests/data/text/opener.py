"""Opens files of text for tiny models, as the commands do, and shows the tokens as text."""

import json
from contextlib import ExitStack
from typing import NamedTuple

from tokenizers import Tokenizer

from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import open_inputs, open_sets
from nntcli.graph.lowering import Mode
from nntcli.ops.loss import UNSCORED
from tests.harness import build, model_text
from tests.tiny_tokenizer import VOCABULARY_SIZE, write_tokenizer


def language_model(length=200, vocabulary=VOCABULARY_SIZE, **sections):
    head = {"type": "fully_connected", "unit": vocabulary, "activation": "softmax"}
    return _model(length, vocabulary, [head], "cross", sections)


def classifier(classes=2, length=200, vocabulary=VOCABULARY_SIZE, **sections):
    """With one class, it is a regression."""
    activation, loss = ("softmax", "cross") if classes > 1 else ("none", "mse")
    head = {"type": "fully_connected", "unit": classes, "activation": activation}
    pooling = {"type": "sequence_pooling", "pooling": "mean"}
    return _model(length, vocabulary, [pooling, head], loss, sections)


def _model(length, vocabulary, last_layers, loss, sections):
    layers = [
        {"name": "tokens", "type": "input", "input_shape": f"1:1:{length}"},
        {"name": "embed", "type": "embedding", "in_dim": vocabulary, "out_dim": 4},
        *last_layers,
    ]
    return model_text(
        layers, model={"loss": loss, "batch_size": 2, "tokenizer": "tokenizer"}, **sections
    )


def json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def chat(*contents, roles=("user", "assistant")):
    turns = enumerate(contents)
    return {"messages": [{"role": roles[n % len(roles)], "content": text} for n, text in turns]}


class Found(NamedTuple):
    tokens: list  # for each sample
    targets: list
    texts: list
    """Each sample decoded. What is scored, which may end in one more token, is in «quotes»."""
    labels: list
    fingerprint: str
    names: list
    identifiers: list


class Opener:
    """It keeps the preparation as the weights would. The tokenizer is at first a chat model's."""

    def __init__(self, folder):
        self.folder, self.notices, self.saved = folder, [], None
        self.tokenizer = write_tokenizer(folder / "tokenizer")
        self.listener = Listener(self.notices.append)

    def write(self, name, content):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def train(self, name, content, model=None, *settings, **keys):
        keys = {"path": self.write(name, content)} | keys
        self.settings = [f"train_set.{key}={value}" for key, value in keys.items()]
        self.settings += [f"model.tokenizer={self.tokenizer}", *settings]
        self.model, self.saved = model or language_model(), None
        return self.open()["train_set"]

    def open(self, *names, settings=()):
        model = build(self.model, *self.settings, *settings)
        names = names or ["train_set", *model.spec.scored_sets]
        with ExitStack() as files:
            sets = open_sets(model.spec, model.ports, names, self.saved, 0, self.listener, files)
            self.sets = {name: self._found(dataset) for name, dataset in sets.by_name.items()}
        if "train_set" in names:
            self.saved = Preparation.from_json(sets.preparation.to_json() or "{}", "weights")
        return self.sets

    def infer(self, name, content):
        model = build(self.model, *self.settings, mode=Mode.INFER)
        paths = [self.write(name, content)]
        with ExitStack() as files:
            found = open_inputs(paths, model.spec, model.ports, self.saved, self.listener, files)
            return self._found(found.dataset, found.names or (), found.identifiers)

    def _found(self, dataset, names=(), identifiers=None):
        def rows(column):
            return [row for chunk in column.array.chunks_at(dataset.rows) for row in chunk.tolist()]

        def of_each(array):
            values = list(array.values()) if array else []
            return [values[start : start + count] for start, count in rows(dataset.inputs[0])]

        labels = [row[0] for column in dataset.labels for row in rows(column)]
        if not dataset.texts:
            return Found(rows(dataset.inputs[0]), [], [], labels, dataset.fingerprint, [], [])
        tokens, targets = of_each(dataset.texts.tokens), of_each(dataset.texts.targets)
        decoder = Tokenizer.from_file(str(self.tokenizer / "tokenizer.json"))
        texts = [_marked(decoder, *pair) for pair in zip(tokens, targets, strict=True)]
        columns, cells = identifiers or ((), ())
        records = [dict(zip(columns, row, strict=True)) for row in cells]
        return Found(tokens, targets, texts, labels, dataset.fingerprint, list(names), records)


def _marked(decoder, tokens, targets):
    runs = [(False, tokens[:1] if targets else tokens)]
    for position, target in enumerate(targets):
        successor = tokens[position + 1] if position + 1 < len(tokens) else target
        assert target in (successor, UNSCORED)
        if runs[-1][0] != (target != UNSCORED):
            runs.append((target != UNSCORED, []))
        runs[-1][1].append(successor)
    texts = [(is_scored, decoder.decode(run, skip_special_tokens=False)) for is_scored, run in runs]
    return "".join(f"«{text}»" if is_scored else text for is_scored, text in texts)
