"""Layers that are one matrix: multiplied, looked up in, or handed out."""

from collections.abc import Sequence

from nntcli.config.values import Count, OneShape, Positive, Shape, Text
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.layers.weight import DTYPES, Precision
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.formula import value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign
from nntcli.ops.matmul import linear
from nntcli.ops.tensor import PLAIN


class FullyConnected(WeightedLayer, names="fully_connected"):
    """y = x @ weight + bias, along W: C:H:W becomes C:H:unit.

    With `lora_rank`, those are frozen, and y gains x @ loraA @ loraB * lora_alpha / lora_rank.
    """

    unit: Count
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, width, rank = PLAIN, init.input.width, self.lora_rank
        self.request_weight(init, "weight", (width, self.unit), has_gradient=not rank)
        self.request_bias(init, "bias", self.unit, init.activation_dtype, has_gradient=not rank)
        if rank:
            self.request_weight(init, "loraA", (width, rank), initializer="zeros")
            self.request_weight(init, "loraB", (rank, self.unit), initializer="lecun_normal")
        return init.input._replace(width=self.unit)

    def forward(self, run: RunLayerContext) -> Ops:
        y, x, weights = run.output, run.input, run.weights
        yield linear(y, x, weights["weight"], weights.get("bias"))
        if rank := self.lora_rank:
            low, scaled = (run.tensor(name, (*x.shape[:3], rank)) for name in ("low", "scaled"))
            yield linear(low, x, weights["loraA"])
            yield assign(scaled, value(low) * self.lora_scale)
            yield linear(y, scaled, weights["loraB"], accumulate=True)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,)


class Embedding(WeightedLayer, names="embedding"):
    """Looks up a row of `out_dim` values for each index: 1:1:L becomes 1:L:out_dim.

    Indices count from 0, are below `in_dim`, and lose any fraction.
    """

    in_dim: Count
    out_dim: Count

    passes_derivative = False

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, init.limits[0] = PLAIN, self.in_dim
        init.expect(0, "the input", 1, 1, None)
        self.request_weight(init, "Embedding", (self.in_dim, self.out_dim))
        return Shape(1, init.input.width, self.out_dim)

    def forward(self, run: RunLayerContext) -> Ops:
        table = run.weights["Embedding"].reshape(1, -1, self.out_dim)
        yield Gather(
            run.output.reshape(1, -1, self.out_dim), table, run.input.reshape(1, -1, 1), run.samples
        )

    def increment(self, init: InitLayerContext) -> int | None:
        return 2


class WeightLayer(WeightedLayer, names="weight"):
    """Outputs its one weight, of the shape `dim`, for every sample.

    It reads nothing. With `input_shape`, as NNTrainer needs, data files have a field for it.
    """

    dim: OneShape
    weight_name: Text = "weight"
    tensor_dtype: Precision | None = None

    input_counts = range(2)
    passes_derivative = False

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        init.weight_dtype = DTYPES[self.tensor_dtype] if self.tensor_dtype else init.weight_dtype
        shape = (1, *self.dim) if self.dim.channels > 1 else self.dim[1 + (self.dim.height == 1) :]
        self.request_weight(init, self.weight_name.lower(), shape)
        return self.dim

    def forward(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, *run.weights.values())
