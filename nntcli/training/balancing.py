"""`class_weight = balanced`: each class adds as much to the loss as any other, however rare."""

import numpy as np

from nntcli.data.dataset import Dataset
from nntcli.training.instance import Instance


def balance_classes(instance: Instance, dataset: Dataset) -> None:
    """Of k classes, one that occurs in n of N rows gets the weight N / (k n). The mean is 1."""
    for present, absent in instance.model.graph.class_weights.values():
        port = instance.model.ports.labels[0]
        counts = dataset.class_counts(port)[-port.shape.width :]
        rows = dataset.count * port.shape.size // port.shape.width
        if port.are_class_numbers(dataset.label_sizes[0]):
            rows = int(counts.sum())  # without those that are not scored
        table = np.array([counts, rows - counts]) if absent else counts[:, None]
        occurs = table > 0
        factors = np.divide(rows / occurs.sum(axis=0), table, out=np.ones_like(table), where=occurs)
        if absent:
            instance.array(present)[:], instance.array(absent)[:] = factors
        else:
            instance.array(present)[:] = factors[:, 0]
