"""`nntcli export` and `nntcli import`: convert a model or its weights to and from other formats."""

from collections.abc import Sequence
from pathlib import Path

from nntcli.api.exporting import Format, Lora, export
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
) -> None:
    model = request.load_model(Mode.INFER)
    export(model, weights, outputs, lora, request.output.notice, unrounded, format)
    request.output.line(f"Wrote {', '.join(map(str, outputs))}.")
    request.output.finish(outputs=list(map(str, outputs)))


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
