"""The input layer."""

from nntcli.config.values import Flag
from nntcli.layers.context import RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.movement import Copy
from nntcli.ops.rowwise import RescaleRows, StandardizeRows


class InputLayer(Layer, names="input"):
    """`normalization` maps each sample's range onto 0 .. 1. `standardization` then centres it and,
    as in NNTrainer, gives its N values the length N."""

    normalization: Flag = False
    standardization: Flag = False

    passes_derivative = False

    def forward(self, run: RunLayerContext) -> Ops:
        samples = run.input.reshape(run.input.shape[0], -1)
        if self.normalization:
            rescaled = run.tensor("normalized", samples.shape)
            yield RescaleRows(rescaled, samples)
            samples = rescaled
        out = run.output.reshape(*samples.shape)
        if self.standardization:
            yield StandardizeRows(out, samples, float(samples.shape[1]))
        else:
            yield Copy(out, samples)
