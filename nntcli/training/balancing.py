"""`class_weight = balanced`: each class adds as much to the loss as any other, however rare."""

from collections.abc import Iterator

import numpy as np

from nntcli.data.dataset import Dataset
from nntcli.ops.tensor import View
from nntcli.training.instance import Instance
from nntcli.training.model import Model
from nntcli.weights.values import Array


def balance_classes(instance: Instance, dataset: Dataset) -> None:
    for view, factors in class_weights(instance.model, dataset):
        instance.array(view)[:] = factors


def class_weights(model: Model, dataset: Dataset) -> Iterator[tuple[View, Array]]:
    """Of k classes, one that occurs in n of N rows gets the weight N / (k n). The mean is 1."""
    for present, absent in model.graph.class_weights.values():
        port = model.ports.labels[0]
        counts = dataset.class_counts(port)[-port.shape.width :]
        rows = dataset.count * port.shape.size // port.shape.width
        if port.are_class_numbers(dataset.label_sizes[0]):
            rows = int(counts.sum())  # without those that are not scored
        table = np.array([counts, rows - counts]) if absent else counts[:, None]
        occurs = table > 0
        factors = np.divide(rows / occurs.sum(axis=0), table, out=np.ones_like(table), where=occurs)
        if absent:
            yield from zip((present, absent), factors, strict=True)
        else:
            yield present, factors[:, 0]
