"""Loss and accuracy over a whole data set."""

from typing import NamedTuple

import numpy as np

from nntcli.formats.checkpoint import CHUNK_VALUES, Array, pieces_of
from nntcli.ops.controls import LOSS
from nntcli.training.session import Session


class Score(NamedTuple):
    loss: float
    accuracy: float | None  # none for regression
    samples: int


def score(session: Session, name: str) -> Score:
    """The loss is weighted by samples. Accuracy is that of the first label that has classes."""
    data, loss = session.passes[name], session.array(LOSS)
    labels = enumerate(session.model.ports.labels)
    index, function = next(
        ((n, port.function) for n, port in labels if port.has_classes), (0, None)
    )
    total = correct = 0.0
    for batch in data.batches():
        loss[0] = 0
        batch.run()
        total += float(loss[0]) * batch.size
        if function:
            correct += _accuracy(batch.outputs[index], batch.labels[index], function) * batch.size
    return Score(total / data.samples, correct / data.samples if function else None, data.samples)


def _accuracy(outputs: Array, labels: Array, function: str) -> float:
    """The share of rows along W that are right; for sigmoids, every output of the row must be."""
    right, most = 0, max(CHUNK_VALUES, labels.shape[-1])
    for found, wanted in zip(pieces_of(outputs, most), pieces_of(labels, most), strict=True):
        if function == "softmax":
            right += int(np.sum(found.argmax(axis=-1) == wanted.argmax(axis=-1)))
        else:
            right += int(np.sum(((found > 0.5) == (wanted > 0.5)).all(axis=-1)))
    return float(right * labels.shape[-1] / labels.size)
