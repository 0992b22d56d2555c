"""Loss and accuracy over a whole data set."""

from typing import NamedTuple

import numpy as np

from nntcli.formats.checkpoint import Array
from nntcli.graph.finalize import final_activation
from nntcli.graph.network import NetworkGraph
from nntcli.layers.loss import Loss
from nntcli.training.session import Session


class Score(NamedTuple):
    loss: float
    accuracy: float | None  # none for regression
    samples: int


def score(session: Session, name: str) -> Score:
    """The loss is weighted by samples. Accuracy is that of the first label that has classes."""
    data, loss = session.passes[name], session.array(session.model.controls.loss)
    index, function = _classifier(session.model.graph)
    total = correct = 0.0
    for batch in data.batches():
        loss[0] = 0
        batch.program.run()
        total += float(loss[0]) * batch.size
        if function:
            correct += _accuracy(batch.outputs[index], batch.labels[index], function) * batch.size
    return Score(total / data.samples, correct / data.samples if function else None, data.samples)


def _classifier(graph: NetworkGraph) -> tuple[int, str | None]:
    for index, node in enumerate(graph.losses):
        assert isinstance(node.layer, Loss)
        if node.layer.activation != "none":
            return index, node.layer.activation
        if final_activation(node, graph.nodes) == "softmax":
            return index, "softmax"
    return 0, None


def _accuracy(outputs: Array, labels: Array, function: str) -> float:
    """The share of rows along W that are right; for sigmoids, every output of the row must be."""
    if function == "softmax":
        return float(np.mean(outputs.argmax(axis=-1) == labels.argmax(axis=-1)))
    return float(np.mean(((outputs > 0.5) == (labels > 0.5)).all(axis=-1)))
