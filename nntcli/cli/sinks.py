"""Where `infer` sends predictions: to files, into the JSON object, or to the screen."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from nntcli.cli.json_report import Rows
from nntcli.cli.output import Output
from nntcli.config.values import Shape
from nntcli.data.preparation import Preparation
from nntcli.formats.checkpoint import Array, pieces_of
from nntcli.formats.predictions import Legend, Sink, array_file, records_file
from nntcli.graph.node import LayerNode
from nntcli.layers.centroid import CentroidKnn
from nntcli.training.model import Model

TEXT_VALUES = 2**12


def open_sinks(
    model: Model,
    preparation: Preparation,
    samples: int,
    paths: Sequence[Path],
    output: Output,
    stack: ExitStack,
) -> list[Sink]:
    """One for each of the model's outputs."""
    nodes = [model.graph.nodes[name] for name, _ in model.graph.outputs]
    shapes = list(map(model.graph.shape_of, model.graph.outputs))
    legends = [_legend(node, shape, preparation) for node, shape in zip(nodes, shapes, strict=True)]
    if paths:
        return [
            stack.enter_context(
                array_file(path, (samples, *shape))
                if path.suffix.lower() == ".npy"
                else records_file(path, legend)
            )
            for path, shape, legend in zip(paths, shapes, legends, strict=True)
        ]
    if not output.as_json:
        prefixes = [f"{node.section.name}  " * (len(nodes) > 1) for node in nodes]
        return [_printer(output, *pair) for pair in zip(legends, prefixes, strict=True)]
    values, labels = [Rows() for _ in nodes], [Rows() for _ in nodes]
    output.report |= {"predictions": Rows(*values), "labels": Rows(*labels)}
    return list(map(_collector, legends, values, labels))


def _legend(node: LayerNode, shape: Shape, preparation: Preparation) -> Legend:
    size, names = shape.size, preparation.classes
    if node.function == "softmax" and size == shape.width:
        measure = "score" if isinstance(node.layer, CentroidKnn) else "probability"
        return Legend(size, [*names[:size], *map(str, range(len(names), size))], measure=measure)
    if node.function == "sigmoid" and (size, len(names)) == (1, 2):
        return Legend(size, names)
    return Legend(size, targets=preparation.targets if len(preparation.targets) == size else ())


def _collector(legend: Legend, values: Rows, labels: Rows) -> Sink:
    def collect(batch: Array, names: Sequence[str]) -> None:
        for name, sample in zip(names, batch, strict=True):
            values.append_in_pieces(
                piece.ravel().tolist() for piece in pieces_of(sample, TEXT_VALUES)
            )
            if legend.classes:
                label, value = legend.verdict(sample)
                labels.append({"sample": name, "label": label, legend.measure: value})

    return collect


def _printer(output: Output, legend: Legend, prefix: str) -> Sink:
    def words(name: str, sample: Array) -> Iterator[str]:
        yield f"{name}  {prefix}"
        if legend.classes:
            label, value = legend.verdict(sample)
            yield f"class {label}  {legend.measure} {value:.4f}"
        elif legend.targets:
            yield "  ".join(map("{} {:.6g}".format, legend.targets, sample.flat))
        else:
            yield from (f"{' ' * bool(n)}{value:.6g}" for n, value in enumerate(sample.flat))
        yield "\n"

    def show(batch: Array, names: Sequence[str]) -> None:
        text = chain.from_iterable(map(words, names, batch))
        while piece := "".join(islice(text, TEXT_VALUES)):
            output.line(piece, end="")

    return show
