"""`nntcli infer`: predicts with saved weights, and writes or prints the predictions."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, islice, repeat
from math import nan
from pathlib import Path
from time import perf_counter

from nntcli.api.runs import open_samples
from nntcli.api.weights import saved_weights
from nntcli.cli.reports.predictions import open_sinks
from nntcli.cli.reports.profile import check_trace, report_profile
from nntcli.cli.reports.scores import report_texts
from nntcli.cli.request import Request
from nntcli.config.spec import ModelSpec
from nntcli.data.dataset import Dataset
from nntcli.data.kinds import kind_of
from nntcli.data.ports import Port
from nntcli.data.preparation import Preparation
from nntcli.data.sources import check_count, check_input_count
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.exchange.predictions import SUFFIXES, SampleName, Sink
from nntcli.graph.lowering import Mode
from nntcli.system import peak_resident_bytes
from nntcli.training.model import Model
from nntcli.training.session import Session
from nntcli.weights.atomic import check_suffix, check_writable
from nntcli.weights.values import Array


def run(
    request: Request,
    layer: str | None,
    profile: bool,
    trace: Path | None,
    weights: Path | None,
    inputs: Sequence[Path],
    outputs: Sequence[Path],
) -> None:
    model, output = request.load_model(Mode.INFER), request.output
    check_files(model.ending_at(layer) if layer else model, inputs, outputs)
    check_trace(trace, model.spec, *inputs, *outputs)
    source = saved_weights(model, weights, output.notice)
    with ExitStack() as stack:
        model, (dataset, names, preparation, identifiers) = open_samples(
            model, inputs, source, request.listener, stack
        )
        if layer:
            model, preparation = model.ending_at(layer), Preparation()
        elif dataset.texts and model.ports.predicts_tokens:
            model = model.at_last_token()
            if not outputs:
                output.notice("These are the texts' next tokens. For an answer, use --prompt.")
        is_timed = profile or bool(trace)
        engine = stack.enter_context(
            Engine(model.threads, output.notice, is_timed, output.progress)
        )
        session = Session(model, engine, {"samples": (Mode.INFER, dataset)}, source)
        report_texts(output, session.datasets)
        columns, cells = identifiers or ([], repeat(()))
        if layer:  # a hidden layer's output is not divided into a forecast's steps
            cells = (each[: len(columns)] for each in cells)
        ports = _ports_of(session.model, dataset)
        sinks = open_sinks(
            session.model,
            ports,
            preparation,
            dataset,
            source.store.progress.usual_loss if source else nan,
            columns,
            outputs,
            output,
            stack,
        )
        if dataset.texts:
            sinks = list(map(partial(_by_text, session), ports, sinks))
        sources = zip(names or map(str, count(1)), cells, strict=False)
        start, done, samples = perf_counter(), 0, dataset.count
        for batch in session.passes["samples"].batches():
            batch.run()
            batch_sources = list(islice(sources, batch.size))
            for sink, predictions in zip(sinks, batch.outputs, strict=True):
                sink(predictions, batch_sources)
            if not done:  # it also waits for the system to supply the arena's pages
                output.report["first_batch_seconds"] = perf_counter() - start
            done += batch.size
            output.progress("predicting", done / samples)
        output.report["seconds"] = perf_counter() - start
        if engine.is_timed:
            report_profile(output, engine, session.passes["samples"], trace)
    if outputs:
        output.line(f"Wrote {dataset.count:,} predictions to {', '.join(map(str, outputs))}.")
    output.finish(
        samples=dataset.count, outputs=list(map(str, outputs)), peak_rss_bytes=peak_resident_bytes()
    )


def _ports_of(model: Model, dataset: Dataset) -> list[Port]:
    if not dataset.texts:
        return model.output_ports
    from nntcli.training.text_outputs import text_ports

    return text_ports(model, longest=max(text.length for text in dataset.each_text()))


def _by_text(session: Session, port: Port, sink: Sink) -> Sink:
    """Wraps a sink so that it receives each text's own part of a step's output."""
    from nntcli.data.text.loader import TextLoader
    from nntcli.training.text_outputs import by_text

    loader = session.passes["samples"].loader
    assert isinstance(loader, TextLoader)

    def take_apart(output: Array, sources: Sequence[SampleName]) -> None:
        parts = by_text(session.model, port, output, [text.length for text in loader.batch])
        for part, source in zip(parts, sources, strict=True):
            sink(part[None], [source])

    return take_apart


def check_files(
    model: Model,
    inputs: Sequence[Path],
    outputs: Sequence[Path],
    suffixes: Sequence[str] = SUFFIXES,
) -> None:
    """Refuses a wrong number of --input or --output files, and outputs that cannot be written."""
    output_layers = [model.graph.nodes[name].section.name for name, _ in model.graph.outputs]
    check_input_count(inputs, model.ports)
    check_count("--output", outputs, output_layers)
    for number, path in enumerate(outputs):
        check_suffix(path, suffixes, "to write")
        check_writable(path, [*inputs, *outputs[:number], *model.spec.read_paths])
        _check_outside_sets(path, inputs, model.spec)


def _check_outside_sets(path: Path, inputs: Sequence[Path], spec: ModelSpec) -> None:
    """A table that is written into a folder of tables would replace a recording, or become one."""
    sets = [data.keys.path for data in spec.data.values() if not data.keys.files]
    for folder in (*inputs, *sets):
        is_inside = folder.resolve() in path.resolve().parents
        if is_inside and kind_of(path) == kind_of(folder) == "table":
            cause = f"every table in {folder} is read as data"
            raise InputError(path, cause, "Write it to another folder.")
