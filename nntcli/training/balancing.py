"""`class_weight = balanced`: every class has the same say in the loss, however rare it is."""

import numpy as np

from nntcli.data.dataset import Dataset
from nntcli.training.instance import Instance


def balance_classes(instance: Instance, dataset: Dataset) -> None:
    """A class that occurs n times among k gets the weight all / (k n), so the mean is 1."""
    for present, absent in instance.model.graph.class_weights.values():
        port = instance.model.ports.labels[0]
        rows = dataset.count * port.shape.size // port.shape.width
        counts = dataset.class_counts(port)[-port.shape.width :]
        table = np.array([counts, rows - counts]) if absent else counts[:, None]
        occurs = table > 0
        factors = np.divide(rows / occurs.sum(axis=0), table, out=np.ones_like(table), where=occurs)
        if absent:
            instance.array(present)[:], instance.array(absent)[:] = factors
        else:
            instance.array(present)[:] = factors[:, 0]
