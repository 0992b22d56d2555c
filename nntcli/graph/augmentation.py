"""`augment`: the ops that change a training step's pictures at random, before any layer reads them.

A few formulas turn each sample's random numbers into two small matrices, one for its geometry and
one for its colours, and one `Warp` applies both. No other step has these ops.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import radians
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.augmentation import LUMA
from nntcli.config.spec import ModelSpec
from nntcli.config.values import Shape
from nntcli.errors import InputError
from nntcli.graph.limits import input_limits
from nntcli.graph.network import NetworkGraph
from nntcli.ops.dividing import ceil_div
from nntcli.ops.formula import Formula, Term, cos, if_greater, sin, total, value
from nntcli.ops.map import assign_all, noise, positions
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.warp import Warp

DRAWS = ("left", "right", "top", "bottom", "angle", "flip", "brightness", "contrast", "saturation")
"""The random numbers of one sample."""

COLOR_CHANNELS = {1: 1, 3: 3, 4: 3}  # by a picture's channels; the fourth is its opacity

MEAN_GRID = 32
"""A picture's mean is taken over at most this many rows and columns. Sums that short are never cut
into parts, so their bits do not depend on the size of the batch."""


class Palette(NamedTuple):
    """What colours are in an input's scaled values. A run fills it in once it knows the scaling."""

    black: View  # [K]
    to_grey: View  # [K, K]: the matrix that turns a pixel minus black into its grey minus black

    def values(self, affine: NDArray[np.float64] | None) -> dict[View, NDArray[np.float64]]:
        """`affine` has a factor and then an offset, for each channel or for all."""
        count = self.black.size
        scaling = np.array([[1.0], [0.0]]) if affine is None else affine[:, :count]
        factor, offset = np.broadcast_to(scaling, (2, count))
        shares = LUMA if count == 3 else (1.0,)
        weights = np.divide(shares, factor, out=np.zeros(count), where=factor != 0)
        return {self.black: offset, self.to_grey: np.outer(factor, weights).ravel()}


@dataclass(frozen=True)
class Augmentation:
    """Of one input. All the inputs of a sample draw the same numbers, so they stay aligned."""

    amounts: Mapping[str, float]
    palette: Palette | None

    def ops(self, y: View, x: View, samples: range, whole_batch: int) -> Iterator[Op]:
        """x and y hold those `samples` of the batch."""
        numbers = noise("augment", (whole_batch, len(DRAWS))).slice(0, samples)
        draws = dict(zip(DRAWS, map(value, numbers.parts(1, len(DRAWS))), strict=True))
        places = _intermediate(y, "places", 2, 3)
        entries = places.reshape(len(samples), -1).parts(1, 6)
        yield assign_all(dict(zip(entries, self._places(draws, *x.shape[2:]), strict=True)))
        colors = None
        if self.palette:
            count = self.palette.black.size
            colors = _intermediate(y, "colors", count, count + 1)
            yield from self._colors(colors, x.slice(1, range(count)), draws, self.palette)
        yield Warp(y, x, places, colors)

    def _spread(self, change: str, draw: Formula) -> Term:
        """Uniform between minus and plus the change's amount."""
        amount = self.amounts.get(change)
        return draw * (2 * amount) - amount if amount else 0.0

    def _places(self, draws: Mapping[str, Formula], height: int, width: int) -> Iterator[Term]:
        """The entries of a matrix from (column, row, 1) in the result to a place in the picture.

        The result shows a window, whose four edges each move in or out. The window is then mirrored
        and turned about its own centre.
        """
        left, right, top, bottom = (self._spread("crop", draws[edge]) for edge in DRAWS[:4])
        wide, high = value(right) - left + 1, value(bottom) - top + 1
        if chance := self.amounts.get("flip"):
            wide *= if_greater(chance, draws["flip"], -1, 1)
        sine, cosine = value(0), value(1)
        if "rotate" in self.amounts:
            angle = value(self._spread("rotate", draws["angle"])) * radians(1)
            sine, cosine = sin(angle), cos(angle)
        middle_column, middle_row = (width - 1) / 2, (height - 1) / 2
        for per_column, per_row, centre in (
            (cosine * wide, -sine * high, (value(left) + right) * (width / 2) + middle_column),
            (sine * wide, cosine * high, (value(top) + bottom) * (height / 2) + middle_row),
        ):
            yield from (per_column, per_row)
            yield centre - per_column * middle_column - per_row * middle_row

    def _colors(
        self, colors: View, x: View, draws: Mapping[str, Formula], palette: Palette
    ) -> Iterator[Op]:
        """Writes each sample's matrix. With black as 0, and random factors b, c and s:

        pixel = grey + s * (pixel - grey)              the saturation
        pixel = mean grey + c * (pixel - mean grey)    the contrast
        pixel = b * pixel                              the brightness
        """
        batch, count = colors.shape[:2]
        rows = _thinned(x, axis=2)
        column_sums = _intermediate(colors, "column_sums", count, 1, x.shape[3])
        columns = _thinned(column_sums, axis=3)
        sums = _intermediate(colors, "sums", count, 1, 1)
        yield Sum(column_sums, rows)
        yield Sum(sums, columns)

        b, c, s = (value(self._spread("color", draws[name])) + 1 for name in DRAWS[-3:])
        channel, pixels = positions((batch, count), 1), rows.shape[2] * columns.shape[3]
        black = palette.black.reshape(1, count)
        weights, offsets = [], [value(black)]
        for other in range(count):
            one = range(other, other + 1)
            to_grey = palette.to_grey.reshape(count, count).transpose(1, 0).slice(0, one)
            own_share = if_greater(0.5, abs(channel - other), s, 0)
            weights.append(b * c * (own_share + (1 - s) * to_grey))
            mean = value(sums.reshape(batch, count).slice(1, one)) / pixels - black.slice(1, one)
            offsets.append(b * (1 - c) * to_grey * mean - weights[-1] * black.slice(1, one))
        entries = (entry.transpose(0, 1) for entry in colors.parts(2, count + 1))
        yield assign_all(dict(zip(entries, [*weights, total(offsets)], strict=True)))


def _intermediate(owner: View, name: str, *sample_shape: int) -> View:
    shape = owner.shape[0], *sample_shape
    return new_tensor(f"{owner.tensor.name}:{name}", shape, Role.ACTIVATION)


def _thinned(x: View, axis: int) -> View:
    step = ceil_div(x.shape[axis], MEAN_GRID)
    return x.slice(axis, range(step // 2, x.shape[axis], step))


def augmentations(graph: NetworkGraph, spec: ModelSpec) -> dict[int, Augmentation]:
    """For each input of pictures, by its number among the model's inputs."""
    amounts, found = dict(spec.model.augment), {}
    _check_model(graph, spec)
    shapes = [shape for node in graph.inputs for shape in node.input_shapes]
    for number, (shape, limits) in enumerate(zip(shapes, input_limits(graph), strict=True)):
        if limits is None and _is_picture(shape):
            palette = _palette(f"augment{number}", shape, spec) if "color" in amounts else None
            found[number] = Augmentation(amounts, palette)
    if not found:
        cause = f"'augment' needs an input of pictures, but the model takes {shapes[0]}"
        raise _error(spec, cause, "Remove it, or give an input_shape such as 3:64:64.")
    return found


def _is_picture(shape: Shape) -> bool:
    return min(shape.height, shape.width) > 1


def _palette(name: str, shape: Shape, spec: ModelSpec) -> Palette:
    if not (count := COLOR_CHANNELS.get(shape.channels)):
        cause = f"'color' needs pictures of 1, 3 or 4 channels, but the model takes {shape}"
        raise _error(spec, cause, "List the other changes, as in [crop, rotate].")
    return Palette(
        black=new_tensor(f"{name}:black", (count,), Role.CONTROL),
        to_grey=new_tensor(f"{name}:to_grey", (count * count,), Role.CONTROL),
    )


def _check_model(graph: NetworkGraph, spec: ModelSpec) -> None:
    if spec.model.cache_features:
        cause = "'augment' makes new pictures in each epoch, so their features cannot be cached"
        raise _error(spec, cause, "Set `cache_features` to false, or remove `augment`.")
    moves_pixels = any(change.name != "color" for change in spec.model.augment)
    for loss in graph.losses:
        if moves_pixels and _is_picture(shape := loss.output_shapes[0]):
            cause = f"'augment' would move the pictures but not their labels, which are {shape}"
            raise _error(spec, cause, "Remove it, or list only `color`.")


def _error(spec: ModelSpec, cause: str, hint: str) -> InputError:
    return spec.model_section.error("augment", cause, hint)
