"""Pooling a sequence into one row."""

from collections.abc import Sequence

from nntcli.config.values import Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import SUMMARY, Layer, Ops
from nntcli.ops.sequence_pooling import Pooling, PoolSequences
from nntcli.ops.tensor import PLAIN


class SequencePooling(Layer, names="sequence_pooling"):
    """Sums up a sequence in one row, such as for a classifier: 1:T:D becomes 1:1:D.

    On text data, only the rows of a text's own tokens count.
    """

    pooling: Pooling
    """Whether to take the first row, the mean of the rows, or the last row."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        init.expect(0, "the sequence", 1, None, None)
        return init.input._replace(height=1)

    def forward(self, run: RunLayerContext) -> Ops:
        starts = run.packed.starts if run.packed else None
        yield PoolSequences(rows_of(run.output), rows_of(run.input), starts, self.pooling)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (2,)

    def pack(self, init: InitLayerContext) -> int | None:
        return SUMMARY
