"""Dropout."""

from nntcli.config.values import Fraction
from nntcli.layers.context import RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.movement import Copy
from nntcli.ops.op import Op
from nntcli.ops.random import Drop, stream_of
from nntcli.ops.tensor import View


class Dropout(Layer, names="dropout"):
    """In training, zeroes each value with probability `dropout_rate` and scales up the rest."""

    dropout_rate: Fraction

    def forward(self, run: RunLayerContext) -> Ops:
        yield self._drop(run, run.output, run.input)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield self._drop(run, run.input_grad, run.output_grad)

    def _drop(self, run: RunLayerContext, out: View, source: View) -> Op:
        if run.training and self.dropout_rate > 0:
            return Drop(out, source, run.clock, stream_of(run.name), self.dropout_rate)
        return Copy(out, source)
