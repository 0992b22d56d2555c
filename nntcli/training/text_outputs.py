"""Takes apart the outputs of a step on `Packed` texts."""

from collections.abc import Iterator, Sequence

import numpy as np

from nntcli.data.ports import Port
from nntcli.training.model import Model
from nntcli.weights.values import Array


def text_ports(model: Model, longest: int) -> list[Port]:
    """What a model `for_texts` outputs for each text. Unless pooled, that has `longest` rows."""
    return [
        port
        if model.graph.is_pooled(port.layer)
        else port._replace(shape=port.shape._replace(height=longest))
        for port in model.output_ports
    ]


def by_text(model: Model, port: Port, output: Array, lengths: Sequence[int]) -> Iterator[Array]:
    """Each text's part of a step's output, in the shape of its port. Zeros follow its last row."""
    if model.graph.is_pooled(port.layer):
        yield from output[: len(lengths)]
        return
    start = 0
    for length in lengths:
        padded = np.zeros(port.shape, output.dtype)
        padded[:, :length] = output[0, :, start : start + length]
        start += length
        yield padded
