"""nntcli infer"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from time import perf_counter

from nntcli.api.runs import open_samples, saved_weights
from nntcli.cli.profile import check_trace, report_profile
from nntcli.cli.request import Request
from nntcli.cli.sinks import open_sinks
from nntcli.data.kinds import kind_of
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.formats.predictions import SUFFIXES, check_predictions_target
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.system import peak_resident_bytes
from nntcli.training.model import Model
from nntcli.training.session import Session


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
    weights = saved_weights(model, weights, output.notice)
    with ExitStack() as stack:
        model, (dataset, names, preparation) = open_samples(
            model, inputs, weights, request.listener, stack
        )
        if layer:
            model, preparation = model.ending_at(layer), Preparation()
        engine = stack.enter_context(Engine(model.threads, output.notice, profile or bool(trace)))
        session = Session(model, engine, {"samples": (Mode.INFER, dataset)}, weights)
        sinks = open_sinks(model, preparation, dataset.count, outputs, output, stack)
        names = names or map(str, count(1))
        start = perf_counter()
        for batch in session.passes["samples"].batches():
            batch.run()
            own_names = list(islice(names, batch.size))
            for sink, predictions in zip(sinks, batch.outputs, strict=True):
                sink(predictions, own_names)
        output.report["seconds"] = perf_counter() - start
        if engine.is_timed:
            report_profile(output, session.passes["samples"], trace)
    if outputs:
        output.line(f"Wrote {dataset.count:,} predictions to {', '.join(map(str, outputs))}.")
    output.finish(
        samples=dataset.count, outputs=list(map(str, outputs)), peak_rss_bytes=peak_resident_bytes()
    )


def check_files(
    model: Model,
    inputs: Sequence[Path],
    outputs: Sequence[Path],
    suffixes: Sequence[str] = SUFFIXES,
) -> None:
    ends = [model.graph.nodes[name].section.name for name, _ in model.graph.outputs]
    for option, paths, layers in (
        ("--input", inputs, [p.layer for p in model.ports.inputs]),
        ("--output", outputs, ends),
    ):
        holds_all = paths is inputs and [*map(kind_of, paths)] in (["table"], ["archive"])
        if paths and len(paths) != len(layers) and not holds_all:
            hint = f"Give one for each of these, in order: {', '.join(layers)}."
            raise InputError(option, f"{len(paths)} given, but the model needs {len(layers)}", hint)
    for number, path in enumerate(outputs):
        check_predictions_target(
            path, [*inputs, *outputs[:number], *model.spec.read_paths], suffixes
        )
