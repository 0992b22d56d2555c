"""Opens data sets as the commands do, and loads them as a step would."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import open_inputs, open_sets
from nntcli.graph.lowering import Mode
from nntcli.training.session import Session
from tests.harness import build, model_text


def network(shape=5, unit=3, activation="softmax", **sections):
    layers = [
        {"name": "in", "type": "input", "input_shape": shape, "flatten": True},
        {"name": "out", "type": "fully_connected", "unit": unit, "activation": activation},
    ]
    loss = "mse" if activation == "none" else "cross"
    return model_text(layers, model={"loss": loss, "batch_size": 3}, **sections)


class Loaded(NamedTuple):
    """What the steps receive from one set."""

    arrays: list
    fingerprint: str
    names: list
    columns: list  # that identify a sample
    cells: list

    @property
    def identifiers(self):
        return [dict(zip(self.columns, cells, strict=True)) for cells in self.cells]

    @property
    def x(self):
        return self.arrays[0]

    @property
    def y(self):
        return self.arrays[-1]


def copy_batch(batch, label_ports):
    """The inputs, then the labels. Class numbers are made one-hot."""
    labels = [
        np.float32(label == np.arange(port.shape.width)) if label.dtype == np.int32 else label
        for label, port in zip(batch.labels, label_ports, strict=False)
    ]
    return [array.copy() for array in batch.inputs + labels]


class Reader:
    """Opens data as the commands do, and keeps the preparation as the weights would."""

    def __init__(self, engine):
        self.engine, self.notices, self.saved = engine, [], None
        self.listener = Listener(self.notices.append)

    def train(self, table, model=None, *settings, seed=0, **keys):
        if table is not None:
            Path("t.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        keys = {"path": "t.csv"} | keys
        self.settings = [*(f"train_set.{key}={value}" for key, value in keys.items()), *settings]
        self.text, self.saved = model or network(), None
        return self.open(seed=seed)["train_set"]

    def open(self, *names, settings=(), seed=0):
        model = build(self.text, *self.settings, *settings)
        names = names or ["train_set", *model.spec.scored_sets]
        with ExitStack() as files:
            sets = open_sets(model.spec, model.ports, names, self.saved, seed, self.listener, files)
            self.sets = {
                name: self._load(model, Mode.EVALUATE, sets.by_name[name]) for name in names
            }
            if model.ports.labels[0].has_classes:
                self.counts = sets.by_name[names[0]].class_counts(model.ports.labels[0]).tolist()
        if "train_set" in names:
            self.saved = Preparation.from_json(sets.preparation.to_json() or "{}", "weights")
            assert self.saved == sets.preparation
        return self.sets

    def infer(self, *tables, paths=(), settings=()):
        for number, table in enumerate(tables):
            paths = [*paths, Path(f"new{number}.csv")]
            paths[-1].write_text(table)
        model = build(self.text, *self.settings, *settings, mode=Mode.INFER)
        with ExitStack() as files:
            found = open_inputs(paths, model.spec, model.ports, self.saved, self.listener, files)
            return self._load(
                model, Mode.INFER, found.dataset, found.names or (), found.identifiers
            )

    def _load(self, model, mode, dataset, names=(), identifiers=None):
        batches = Session(model, self.engine, {"set": (mode, dataset)}).passes["set"].batches()
        loaded = [copy_batch(batch, model.ports.labels) for batch in batches]
        arrays = [
            np.concatenate(each).reshape(dataset.count, -1) for each in zip(*loaded, strict=True)
        ]
        columns, rows = identifiers or ((), ())
        values = [array.tolist() for array in arrays]
        return Loaded(values, dataset.fingerprint, list(names), columns, list(map(list, rows)))
