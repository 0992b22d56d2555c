"""nntcli infer --generate"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nntcli.cli.infer import check_files, open_test_set
from nntcli.cli.request import Request, saved_weights
from nntcli.config.values import integer, items
from nntcli.data.checks import check_values
from nntcli.data.dataset import open_input
from nntcli.data.loader import batch_sizes
from nntcli.errors import InputError
from nntcli.formats.predictions import predictions_file
from nntcli.formats.weight_files import load_weights
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.training.incremental import Incremental, vocabulary_of
from nntcli.training.model import Model


def run_generate(
    request: Request,
    count: int,
    prompt: str | None,
    weights: Path | None,
    inputs: Sequence[Path],
    outputs: Sequence[Path],
) -> None:
    model, output = request.load_model(Mode.INFER), request.output
    vocabulary = vocabulary_of(model)
    check_files(model, inputs, outputs)
    weights = saved_weights(model, weights)
    prompts = _typed(prompt, vocabulary) if prompt else _stored(model, inputs, vocabulary)
    (samples, length), batch_size = prompts.shape, model.spec.model.batch_size
    with ExitStack() as stack:
        engine = stack.enter_context(Engine(model.threads, output.notice))
        sequences = Incremental(
            model, engine, length + count - 1, {length, 1}, batch_sizes(samples, batch_size)
        )
        if weights:
            load_weights(weights, sequences.checkpoint(with_state=False))
        files = [
            stack.enter_context(predictions_file(path, (samples, length + count), "<i8"))
            for path in outputs
        ]
        for first in range(0, samples, batch_size):
            tokens = sequences.generate(prompts[first : first + batch_size], count)
            if files:
                files[0](tokens)
            elif output.as_json:
                output.report.setdefault("sequences", []).extend(tokens.tolist())
            else:
                output.line("\n".join(" ".join(map(str, row)) for row in tokens))
    output.finish(samples=samples, outputs=list(map(str, outputs)))


def _typed(prompt: str, vocabulary: int) -> np.ndarray:
    tokens = [item for item in items(prompt, ", ") if item] or [prompt]
    try:
        return np.array([[integer(item, 0, vocabulary - 1) for item in tokens]])
    except ValueError:
        raise InputError("--prompt", f"expected whole numbers from 0 to {vocabulary - 1}") from None


def _stored(model: Model, paths: Sequence[Path], vocabulary: int) -> np.ndarray:
    with ExitStack() as files:
        if paths:
            array = open_input(paths[0], model.ports.inputs[0], model.ports, False, files)
            array = array if array.shape else array.as_one_sample()
        else:
            array = open_test_set(model, files).inputs[0].array
        check_values(array, np.full(array.size, float(vocabulary)))
        return np.concatenate([chunk for _, chunk in array.chunks()])
