"""nntcli infer"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path
from time import perf_counter

from nntcli.cli.output import Output
from nntcli.cli.profile import check_trace, report_profile
from nntcli.cli.request import Request, saved_weights
from nntcli.cli.sinks import open_sinks
from nntcli.config.source import DATA_SECTIONS
from nntcli.config.values import Shape
from nntcli.data.dataset import Dataset, input_columns, open_dataset, open_input
from nntcli.data.preparation import Preparation
from nntcli.data.stored import StoredArray
from nntcli.errors import InputError
from nntcli.formats.predictions import SUFFIXES, check_predictions_target
from nntcli.formats.weight_files import read_preparation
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
    weights = saved_weights(model, weights)
    with ExitStack() as stack:
        model, dataset = _open_samples(model, inputs, output, stack)
        model = model.ending_at(layer) if layer else model
        engine = stack.enter_context(Engine(model.threads, output.notice, profile or bool(trace)))
        session = Session(model, engine, {"samples": (Mode.INFER, dataset)}, weights)
        preparation = (weights and not layer and read_preparation(weights)) or Preparation()
        sinks = open_sinks(model, preparation, dataset.count, outputs, output, stack)
        names = map(str, count(1))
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
        if paths and len(paths) != len(layers):
            hint = f"Give one for each of these, in order: {', '.join(layers)}."
            raise InputError(option, f"{len(paths)} given, but the model needs {len(layers)}", hint)
    for number, path in enumerate(outputs):
        check_predictions_target(
            path, [*inputs, *outputs[:number], *model.spec.data_paths], suffixes
        )


def open_test_set(model: Model, stack: ExitStack) -> Dataset:
    if "test_set" not in model.spec.data:
        hint = "Name the samples with --input FILE."
        raise InputError(model.spec.path, "there is no test set to predict", hint)
    return open_dataset(model.spec.data["test_set"], model.ports, stack, labelled=False)


def _open_samples(
    model: Model, paths: Sequence[Path], output: Output, stack: ExitStack
) -> tuple[Model, Dataset]:
    if not paths:
        return model, open_test_set(model, stack)
    labelled = {path.resolve() for path in model.spec.data_paths}
    pairs = zip(paths, model.ports.inputs, strict=True)
    arrays = [
        open_input(path, port, model.ports, path.resolve() in labelled, stack)
        for path, port in pairs
    ]
    model = _sized_for(model, arrays, output)
    scaled_like = next(
        (model.spec.data[name] for name in DATA_SECTIONS if name in model.spec.data), None
    )
    return model, Dataset(input_columns(arrays, model.ports, scaled_like), [])


def _sized_for(model: Model, arrays: Sequence[StoredArray], output: Output) -> Model:
    """Pictures and sequences may have other sizes than in training, if the weights allow it."""
    shapes = {
        port.layer: Shape(*(1, 1, *array.shape)[-3:])
        for array, port in zip(arrays, model.ports.inputs, strict=True)
        if 1 <= len(array.shape) <= 3 and array.size != port.shape.size
    }
    with suppress(InputError):  # the samples are then refused, as those of the model as written
        if shapes:
            model = model.resized(shapes)
            output.notice(
                "; ".join(f"[{name}] is planned for {shape}" for name, shape in shapes.items())
                + "."
            )
    return model
