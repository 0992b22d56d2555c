"""`nntcli infer --generate`: continues a text, or sequences of token numbers."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nntcli.api.generating import Generation
from nntcli.api.prompts import Prompt, open_tokenizer, text_prompt
from nntcli.api.weights import saved_weights
from nntcli.cli.display.json_report import Rows
from nntcli.cli.infer import check_files
from nntcli.cli.output import Output
from nntcli.cli.request import Request
from nntcli.config.values import integer, items
from nntcli.data.arrays.source import open_input
from nntcli.data.checks import check_values
from nntcli.data.kinds import text_kind_of
from nntcli.data.listener import Listener
from nntcli.data.loader import Batching
from nntcli.data.sets import open_inputs
from nntcli.data.stored import StoredArray
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.exchange.predictions import array_file
from nntcli.graph.lowering import Mode
from nntcli.system import peak_resident_bytes
from nntcli.training.generator import Generator, runs_for, vocabulary_of
from nntcli.training.model import Model
from nntcli.training.sampling import Sampling


def run_generate(
    request: Request,
    count: int,
    prompt: str | None,
    system: str | None,
    sampling: Sampling,
    weights: Path | None,
    inputs: Sequence[Path],
    outputs: Sequence[Path],
) -> None:
    model, output = request.load_model(Mode.INFER), request.output
    has_numbers = inputs and not text_kind_of(inputs[0], None, model.ports)
    is_text = model.spec.model.tokenizer and not has_numbers
    if not is_text and system is None:
        _continue_sequences(model, count, prompt, sampling, weights, inputs, outputs, output)
    elif prompt is None or outputs:
        cause = "a model with a tokenizer continues the text of --prompt, and prints the result"
        hint = "Give --prompt, and no --input or --output. For many texts, use Python's `generate`."
        raise InputError("--generate", cause, hint)
    else:
        tokenized = text_prompt(model, open_tokenizer(model), prompt, system, count)
        _continue_text(model, tokenized, sampling, weights, output)


def _continue_text(
    model: Model, prompt: Prompt, sampling: Sampling, weights: Path | None, output: Output
) -> None:
    source, text = saved_weights(model, weights, output.notice), ""
    with Engine(model.threads, output.notice, progress=output.progress) as engine:
        runs = runs_for(len(prompt.tokens))
        generator = Generator(model, engine, prompt.capacity, runs, [1], source)
        generation = Generation(generator, prompt, sampling)
        try:
            for piece in generation:
                output.line(piece, end="")
                text += piece
        finally:  # an error or an interruption also starts on a line of its own
            output.line("")
    if generation.stop_reason == "position_limit":
        output.notice(f"Stopped at the model's limit of {prompt.capacity + 1:,} positions.")
    output.finish(
        text=text,
        tokens=generation.tokens,
        stop_reason=generation.stop_reason,
        prompt_tokens=len(prompt.tokens),
        prompt_seconds=generation.prompt_seconds,
        generated_tokens=len(generation.tokens),
        generation_seconds=generation.generation_seconds,
        peak_rss_bytes=peak_resident_bytes(),
    )


def _continue_sequences(
    model: Model,
    count: int,
    prompt: str | None,
    sampling: Sampling,
    weights: Path | None,
    inputs: Sequence[Path],
    outputs: Sequence[Path],
    output: Output,
) -> None:
    vocabulary = vocabulary_of(model)
    check_files(model, inputs, outputs, [".npy"])
    source = saved_weights(model, weights, output.notice)
    batch_size = model.spec.model.batch_size
    with ExitStack() as stack:
        if prompt is not None:
            typed = _parse_prompt(prompt, vocabulary)
            chunks: Iterable[tuple[int, np.ndarray]] = [(0, typed)]
            samples, length = typed.shape
        else:
            stored = _open_prompts(model, inputs, vocabulary, stack)
            chunks = stored.chunks(batch_size)
            samples, length = stored.count, stored.size
        engine = stack.enter_context(Engine(model.threads, output.notice, progress=output.progress))
        batches = Batching(samples, batch_size).sizes
        generator = Generator(model, engine, length + count - 1, runs_for(length), batches, source)
        files = [
            stack.enter_context(array_file(path, (samples, length + count), "<i8"))
            for path in outputs
        ]
        if output.as_json and not files:
            output.report["sequences"] = Rows()
        for first, prompts in chunks:
            new_tokens = list(generator.generate(prompts, count, sampling, first))
            tokens = np.hstack([prompts.astype(np.int64), np.transpose(new_tokens)])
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
