"""Where `infer` sends predictions: to files, into the JSON object, or to the screen."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from math import log10
from pathlib import Path

from nntcli.cli.display.json_report import Rows
from nntcli.cli.output import Output
from nntcli.config.values import Shape
from nntcli.data.dataset import Dataset
from nntcli.data.ports import Port
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import Affine, apply, inverse
from nntcli.data.stored import in_chunks
from nntcli.exchange.predictions import (
    ERRORS,
    WORST_COLUMN,
    Legend,
    SampleName,
    Sink,
    array_file,
    as_errors,
    by_step,
    records_file,
)
from nntcli.graph.node import LayerNode
from nntcli.layers.centroid import CentroidKnn
from nntcli.training.model import Model
from nntcli.weights.values import Array, pieces_of

VALUES_PER_WRITE = 2**12
DIGITS = 6


def open_sinks(
    model: Model,
    ports: Sequence[Port],
    preparation: Preparation,
    dataset: Dataset,
    usual_error: float,
    identifiers: Sequence[str],
    paths: Sequence[Path],
    output: Output,
    stack: ExitStack,
) -> list[Sink]:
    """Returns a sink for each of the `ports`, which are the outputs of the model.

    `identifiers` names the table columns that are repeated beside each prediction. An .npy file
    gets the output as it is. Everywhere else, a forecast has a record for each step, and an
    autoencoder has its errors, which are compared with the `usual_error`.
    """
    sinks, values, labels = [], [], []
    recipe = preparation.table
    steps, reconstructs = (recipe.steps or 1, recipe.reconstruct) if recipe else (1, False)
    if reconstructs:
        identifiers = [*identifiers, WORST_COLUMN]
    for number, affine in enumerate(preparation.label_affines(ports)):
        node, shape = model.graph.nodes[ports[number].layer], ports[number].shape
        step_shape = Shape(1, 1, shape.size // steps) if steps > 1 else shape
        legend = _legend(node, step_shape, _label_names(number, model, preparation))
        legend = (ERRORS if reconstructs else legend)._replace(identifiers=identifiers)
        to_units = inverse(affine)
        is_array = bool(paths) and paths[number].suffix.lower() == ".npy"
        if is_array:
            dtype = "<f4" if to_units is None else "<f8"
            sink = stack.enter_context(array_file(paths[number], (dataset.count, *shape), dtype))
        elif paths:
            sink = stack.enter_context(records_file(paths[number], legend))
        elif output.as_json:
            values.append(Rows())
            labels.append(Rows())
            sink = _json_sink(legend, values[-1], labels[-1])
            if identifiers and not number:
                output.report["identifiers"] = rows = Rows()
                sink = _with_identifiers(sink, identifiers, rows)
        else:
            prefix = f"{node.section.name}  " if len(ports) > 1 else ""
            sink = _text_sink(output, legend, prefix, DIGITS if reconstructs else _digits(to_units))
        if recipe and reconstructs and not is_array:
            sinks.append(as_errors(sink, dataset, affine, recipe.value_names, usual_error))
            continue
        if steps > 1 and not is_array:
            sink = by_step(sink, steps)
        sinks.append(sink if to_units is None else _in_label_units(sink, to_units))
    if values:
        output.report |= {"predictions": Rows(*values), "labels": Rows(*labels)}
    return sinks


def _label_names(output: int, model: Model, preparation: Preparation) -> Preparation:
    """Returns a Preparation with the class or target names of one output.

    The saved names describe the first label. Any other output is named from its own label column.
    """
    ports = model.output_ports
    columns = preparation.table.labels if preparation.table else []
    if len(ports) == 1 or len(columns) <= max(len(preparation.targets), 1):
        return preparation  # one label serves every output
    layers = [model.graph.nodes[port.layer].section.name for port in ports]
    listed = [connection.layer for connection in model.spec.model.label_layers]
    place = listed.index(layers[output]) if layers[output] in listed else output
    if place and len(columns) == len(ports):
        return Preparation(classes=columns[place].categories, targets=[columns[place].name])
    return Preparation() if place else preparation


def _legend(node: LayerNode, shape: Shape, preparation: Preparation) -> Legend:
    size, names = shape.size, preparation.classes
    if node.function == "softmax" and size == shape.width:
        measure = "score" if isinstance(node.layer, CentroidKnn) else "probability"
        return Legend(size, [*names[:size], *map(str, range(len(names), size))], measure=measure)
    if node.function == "sigmoid" and (size, len(names)) == (1, 2):
        return Legend(size, names)
    return Legend(size, targets=preparation.targets if len(preparation.targets) == size else ())


def _in_label_units(sink: Sink, to_units: Affine) -> Sink:
    """Wraps a sink so that it receives predictions with the label's scaling undone."""

    def convert(batch: Array, sources: Sequence[SampleName]) -> None:
        remaining = iter(sources)
        for samples in in_chunks(batch):
            sink(apply(to_units, samples), list(islice(remaining, len(samples))))

    return convert


def _digits(to_units: Affine | None) -> int:
    """The significant digits to print: more if the labels' mean dwarfs their deviation."""
    if to_units is None:
        return DIGITS
    deviation, mean = to_units
    return min(DIGITS + int(log10(max((abs(mean) / deviation).max(), 1))), 17)


def _json_sink(legend: Legend, values: Rows, labels: Rows) -> Sink:
    def collect(batch: Array, sources: Sequence[SampleName]) -> None:
        for (name, _), sample in zip(sources, batch, strict=True):
            values.append_in_pieces(
                piece.ravel().tolist() for piece in pieces_of(sample, VALUES_PER_WRITE)
            )
            if legend.classes:
                label, value = legend.top_class(sample)
                labels.append({"sample": name, "label": label, legend.measure: value})

    return collect


def _with_identifiers(sink: Sink, columns: Sequence[str], rows: Rows) -> Sink:
    def collect(batch: Array, sources: Sequence[SampleName]) -> None:
        for _, cells in sources:
            rows.append(dict(zip(columns, cells, strict=True)))
        sink(batch, sources)

    return collect


def _text_sink(output: Output, legend: Legend, prefix: str, digits: int) -> Sink:
    def words(source: SampleName, sample: Array) -> Iterator[str]:
        name, identifiers = source
        for cell in (name, *map("{} {}".format, legend.identifiers, identifiers)):
            yield f"{' '.join(cell.splitlines())}  "
        yield prefix
        numbers = (f"{value:.{digits}g}" for value in sample.flat)
        if legend.classes:
            label, value = legend.top_class(sample)
            yield f"class {label}  {legend.measure} {value:.4f}"
        elif legend.targets:
            yield "  ".join(map("{} {}".format, legend.targets, numbers))
        else:
            yield next(numbers)
            yield from (f" {number}" for number in numbers)
        yield "\n"

    def show(batch: Array, sources: Sequence[SampleName]) -> None:
        text = chain.from_iterable(map(words, sources, batch))
        while piece := "".join(islice(text, VALUES_PER_WRITE)):
            output.line(piece, end="")

    return show
