"""`nntcli export` and `nntcli import`: convert a model or its weights to and from other formats."""

from collections.abc import Sequence
from pathlib import Path

from nntcli.api.exporting import Format, Lora, ObjectOptions, export, output_files
from nntcli.api.importing import import_model
from nntcli.cli.output import Output
from nntcli.cli.request import Request
from nntcli.config.values import Shape, shape
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode


def run_export(
    request: Request,
    weights: Path | None,
    outputs: Sequence[Path],
    lora: Lora,
    unrounded: bool,
    format: Format | None,
    target: str | None,
    mode: str | None,
) -> None:
    model = request.load_model(Mode.INFER)
    for_object = ObjectOptions(target, mode, request.seed)
    export(model, weights, outputs, lora, request.listener, unrounded, format, for_object)
    names = [str(file) for path in outputs for file in output_files(path)]
    request.output.line(f"Wrote {', '.join(names)}.")
    request.output.finish(outputs=names)


def run_import(
    output: Output, source: str, target: Path, input_shape: str | None, **scaling: str | None
) -> None:
    sizes = parse_input_shape(input_shape)
    given = {key: text for key, text in scaling.items() if text is not None}
    model = import_model(source, target, given, sizes, output.notice)
    layers, weights = len(model.spec.layers), model.spec.save_path
    count = sum(weight.view.size for weight in model.graph.weights)
    output.line(f"Wrote {layers} layers to {target}, and {count:,} weights to {weights}.")
    output.finish(model=str(target), weights=str(weights), layers=layers, parameters=count)


def parse_input_shape(text: str | None) -> Shape | None:
    try:
        return shape(text) if text else None
    except ValueError:
        raise InputError("--input-shape", f"'{text}' is not a shape such as 3:224:224") from None
