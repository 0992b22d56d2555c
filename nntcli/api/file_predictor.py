"""Inference on the files that a Python program names, which are read as `infer` reads them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nntcli.api.runs import open_samples
from nntcli.data.listener import Listener
from nntcli.data.scaling import apply, inverse
from nntcli.data.sources import check_input_count
from nntcli.engine import Engine
from nntcli.graph.lowering import Mode
from nntcli.training.model import Model
from nntcli.training.session import Session
from nntcli.weights.loading import WeightSource
from nntcli.weights.values import Array


def predict_files(
    model: Model, paths: Sequence[Path], weights: WeightSource, listener: Listener
) -> list[Array]:
    """Returns an array for each output, in the labels' units."""
    check_input_count(paths, model.ports, "files")
    with ExitStack() as stack:
        model, inputs = open_samples(model, paths, weights, listener, stack)
        engine = stack.enter_context(Engine(model.threads, listener.notice))
        session = Session(model, engine, {"samples": (Mode.INFER, inputs.dataset)}, weights)
        ports, first = session.model.output_ports, 0
        results = [np.empty((inputs.dataset.count, *port.shape), np.float32) for port in ports]
        for batch in session.passes["samples"].batches():
            batch.run()
            for result, output in zip(results, batch.outputs, strict=True):
                result[first : first + batch.size] = output
            first += batch.size
    to_units = map(inverse, inputs.preparation.label_affines(ports))
    return [
        result if affine is None else apply(affine, result)
        for affine, result in zip(to_units, results, strict=True)
    ]
