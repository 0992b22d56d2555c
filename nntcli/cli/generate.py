"""`nntcli infer --generate`: continues token sequences, one token at a time."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nntcli.api.weights import saved_weights
from nntcli.cli.display.json_report import Rows
from nntcli.cli.infer import check_files
from nntcli.cli.request import Request
from nntcli.config.values import integer, items
from nntcli.data.arrays.source import open_input
from nntcli.data.checks import check_values
from nntcli.data.listener import Listener
from nntcli.data.loader import Batching
from nntcli.data.sets import open_inputs
from nntcli.data.stored import StoredArray
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.exchange.predictions import array_file
from nntcli.graph.lowering import Mode
from nntcli.system import peak_resident_bytes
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
    check_files(model, inputs, outputs, [".npy"])
    source = saved_weights(model, weights, output.notice)
    batch_size = model.spec.model.batch_size
    with ExitStack() as stack:
        if prompt:
            typed = _parse_prompt(prompt, vocabulary)
            prompts: Iterable[np.ndarray] = [typed]
            samples, length = typed.shape
        else:
            stored = _open_prompts(model, inputs, vocabulary, stack)
            prompts = (chunk for _, chunk in stored.chunks(batch_size))
            samples, length = stored.count, stored.size
        engine = stack.enter_context(Engine(model.threads, output.notice, progress=output.progress))
        batches = Batching(samples, batch_size).sizes
        sequences = Incremental(model, engine, length + count - 1, {length, 1}, batches, source)
        files = [
            stack.enter_context(array_file(path, (samples, length + count), "<i8"))
            for path in outputs
        ]
        if output.as_json and not files:
            output.report["sequences"] = Rows()
        for tokens in (sequences.generate(batch, count) for batch in prompts):
            if files:
                files[0](tokens, ())
            elif output.as_json:
                for row in tokens:
                    output.report["sequences"].append(row.tolist())
            else:
                for row in tokens:
                    output.line(" ".join(map(str, row)))
    output.finish(
        samples=samples, outputs=list(map(str, outputs)), peak_rss_bytes=peak_resident_bytes()
    )


def _parse_prompt(prompt: str, vocabulary: int) -> np.ndarray:
    tokens = [item for item in items(prompt, ", ") if item] or [prompt]
    try:
        return np.array([[integer(item, 0, vocabulary - 1) for item in tokens]])
    except ValueError:
        raise InputError("--prompt", f"expected whole numbers from 0 to {vocabulary - 1}") from None


def _open_prompts(
    model: Model, paths: Sequence[Path], vocabulary: int, files: ExitStack
) -> StoredArray:
    if paths:
        array = open_input(paths[0], model.ports.inputs[0], model.ports, False, files)
        if not array.shape:
            array = array.as_one_sample()
    else:
        test_set = open_inputs([], model.spec, model.ports, None, Listener(), files).dataset
        array = test_set.inputs[0].array
    check_values(array, np.full(array.size, float(vocabulary)))
    return array
