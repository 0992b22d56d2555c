"""The layer that adds a border to its input."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple

from nntcli.config.values import Number, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.padding import Amounts, Pairs
from nntcli.ops.map import assign

AXIS_KEYS = ("channels", "height", "width")


class Segment(NamedTuple):
    """Positions along an axis of the output, and those of the input that they copy, if any."""

    target: range
    source: range | None


class Pad(Layer, names="pad"):
    """Adds a border: `height = 1,2` adds one row above and two below."""

    channels: Amounts = (0, 0)
    """The number of channels to add before and after."""
    height: Amounts = (0, 0)
    """The number of rows to add above and below."""
    width: Amounts = (0, 0)
    """The number of columns to add at the left and at the right."""
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    """What the border holds: `value` (`constant`), the mirror image without the edge (`reflect`),
    copies of the edge (`edge`), or the values at the other end (`wrap`)."""
    value: Number = 0.0
    """The value of a `constant` border."""

    @property
    def amounts(self) -> tuple[Pairs, Pairs, Pairs]:
        return self.channels, self.height, self.width

    def finalize(self, init: InitLayerContext) -> Shape:
        sizes = []
        for key, size, amounts in zip(AXIS_KEYS, init.input, self.amounts, strict=True):
            limit = {"reflect": size - 1, "wrap": size}.get(self.mode)
            if limit is not None and max(amounts) > limit:
                cause = f"{self.mode} can add at most {limit} to the {key} of {init.input}"
                raise init.error(key, cause, "Pad less.")
            sizes.append(size + sum(amounts))
        return Shape(*sizes)

    def forward(self, run: RunLayerContext) -> Ops:
        for block in product(*map(self._segments, run.input.shape[1:], self.amounts)):
            out, x = run.output, run.input
            for axis, (target, source) in enumerate(block, 1):
                out = out.slice(axis, target)
                if source:
                    x = x.slice(axis, source)
            is_copy = all(segment.source for segment in block)
            yield assign(out, x if is_copy else self.value)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return [axis for axis, amounts in enumerate(self.amounts, 1) if any(amounts)]

    def _segments(self, size: int, amounts: Pairs) -> Iterator[Segment]:
        """The input's own positions along one axis, and the borders before and after them."""
        before, after = amounts
        leading, trailing = {
            "constant": (None, None),
            "reflect": (range(before, 0, -1), range(size - 2, size - 2 - after, -1)),
            "edge": (range(1), range(size - 1, size)),
            "wrap": (range(size - before, size), range(after)),
        }[self.mode]
        yield Segment(range(before, before + size), range(size))
        if before:
            yield Segment(range(before), leading)
        if after:
            yield Segment(range(before + size, before + size + after), trailing)
