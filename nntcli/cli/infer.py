"""nntcli infer"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from nntcli.cli.output import Output
from nntcli.cli.request import Request, saved_weights
from nntcli.config.source import DATA_SECTIONS
from nntcli.data.dataset import Dataset, open_dataset, open_inputs
from nntcli.errors import InputError
from nntcli.formats.checkpoint import Array
from nntcli.formats.predictions import check_predictions_target, predictions_file
from nntcli.formats.weight_files import load_weights
from nntcli.graph.lowering import Mode
from nntcli.graph.node import LayerNode
from nntcli.runtime.engine import Engine
from nntcli.training.model import Model
from nntcli.training.session import Session

Sink = Callable[[Array], object]


def run(
    request: Request, weights: Path | None, inputs: Sequence[Path], outputs: Sequence[Path]
) -> None:
    model, output = request.load_model(Mode.INFER), request.output
    ends = [model.graph.nodes[name] for name, _ in model.graph.outputs]
    _check_count("--input", inputs, [port.layer for port in model.input_ports])
    _check_count("--output", outputs, [node.section.name for node in ends])
    _check_outputs(outputs, inputs)
    weights = saved_weights(model, weights)
    with ExitStack() as stack:
        dataset = _open_samples(model, inputs, stack)
        engine = stack.enter_context(Engine(model.threads, output.notice))
        session = Session(model, engine, {"samples": (Mode.INFER, dataset)})
        if weights:
            load_weights(weights, session.checkpoint(with_moments=False))
        sinks: list[Sink] = [
            stack.enter_context(predictions_file(path, (dataset.count, *node.output_shapes[index])))
            for path, node, (_, index) in zip(outputs, ends, model.graph.outputs, strict=False)
        ] or [
            _collector(output) if output.as_json else _printer(output, node, len(ends) > 1)
            for node in ends
        ]
        for batch in session.passes["samples"].batches():
            batch.program.run()
            for sink, predictions in zip(sinks, batch.outputs, strict=True):
                sink(predictions)
    if outputs:
        output.line(f"Wrote {dataset.count:,} predictions to {', '.join(map(str, outputs))}.")
    output.finish(samples=dataset.count, outputs=list(map(str, outputs)))


def _check_count(option: str, paths: Sequence[Path], layers: list[str]) -> None:
    if paths and len(paths) != len(layers):
        hint = f"Give one for each of these, in order: {', '.join(layers)}."
        raise InputError(option, f"{len(paths)} given, but the model needs {len(layers)}", hint)


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = [path.resolve() for path in inputs]
    for path in outputs:
        check_predictions_target(path)
        if path.resolve() in taken:
            raise InputError(path, "writing it would replace an input or another output")
        taken.append(path.resolve())


def _open_samples(model: Model, paths: Sequence[Path], stack: ExitStack) -> Dataset:
    sets, ports = model.spec.data, (model.input_ports, model.label_ports)
    if paths:
        scaled_like = next((sets[name] for name in DATA_SECTIONS if name in sets), None)
        return open_inputs(paths, *ports, scaled_like, stack)
    if "test_set" not in sets:
        hint = "Name the samples with --input FILE."
        raise InputError(model.spec.path, "there is no test set to predict", hint)
    return open_dataset(sets["test_set"], *ports, stack, labelled=False)


def _collector(output: Output) -> Sink:
    """Under --json, `predictions` has a list for each output, with a flat list for each sample."""
    rows: list[list[float]] = []
    output.report.setdefault("predictions", []).append(rows)
    return lambda batch: rows.extend(batch.reshape(len(batch), -1).tolist())


def _printer(output: Output, node: LayerNode, is_named: bool) -> Sink:
    rows = count(1)
    is_classifier = getattr(node.layer, "activation", None) == "softmax"
    prefix = f"{node.section.name}  " if is_named else ""

    def text(sample: Array) -> str:
        values = " ".join(f"{value:.6g}" for value in sample.flat)
        if is_classifier and sample.size == sample.shape[-1]:
            return f"class {sample.argmax()}  probability {sample.max():.4f}"
        return values

    return lambda batch: output.line("\n".join(f"{next(rows)}  {prefix}{text(s)}" for s in batch))
