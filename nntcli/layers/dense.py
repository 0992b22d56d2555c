"""Layers with a single weight: fully connected, embedding, and a weight as an output."""

from collections.abc import Mapping, Sequence

from nntcli.config.values import Count, OneShape, Shape, Text
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.layers.projection import EMBEDDING_TABLE, ProjectingLayer, Projection
from nntcli.layers.weight import DTYPES, Precision, Use
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign
from nntcli.ops.tensor import PLAIN


class FullyConnected(ProjectingLayer, names="fully_connected"):
    """A dense layer, in which every output is a weighted sum of all values of its row.

    y = x @ weight + bias, along W, so C:H:W becomes C:H:unit. With `lora_rank`, y gains x @ loraA @
    loraB * lora_alpha / lora_rank.

    With `tied_to`, the table stays the embedding's: only that layer's keys say whether and how it
    is trained, and its gradient is the sum over both layers.
    """

    unit: Count
    """The number of outputs in each row."""
    tied_to: Text | None = None
    """An embedding layer with `unit` rows, whose table, transposed, is the weight."""

    @property
    def projections(self) -> Mapping[str, Projection]:
        return {"output": Projection("weight", "bias", self.adapter(), self.tied_to)}

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        self.request_projection(
            init, self.projections["output"], init.input.width, self.unit, init.activation_dtype
        )
        return init.input._replace(width=self.unit)

    def forward(self, run: RunLayerContext) -> Ops:
        return self.projections["output"].apply(run, run.output, run.input)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,)


class Embedding(WeightedLayer, names="embedding"):
    """Looks up a learned vector for each index, such as a token's number.

    1:1:L becomes 1:L:out_dim. Indices count from 0, are below `in_dim`, and lose any fraction.
    """

    in_dim: Count
    """The number of different indices, such as the size of the vocabulary."""
    out_dim: Count
    """The number of values for each index."""

    passes_derivative = False

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, init.limits[0] = PLAIN, self.in_dim
        init.expect(0, "the input", 1, 1, None)
        self.request_weight(init, EMBEDDING_TABLE, (self.in_dim, self.out_dim), use=Use.TABLE)
        return Shape(1, init.input.width, self.out_dim)

    def forward(self, run: RunLayerContext) -> Ops:
        table = run.weights[EMBEDDING_TABLE].reshape(1, -1, self.out_dim)
        yield Gather(
            run.output.reshape(1, -1, self.out_dim), table, run.input.reshape(1, -1, 1), run.samples
        )

    def increment(self, init: InitLayerContext) -> int | None:
        return 2

    def pack(self, init: InitLayerContext) -> int | None:
        return 2


class WeightLayer(WeightedLayer, names="weight"):
    """Outputs a weight of its own for every sample, such as a learned token or a constant.

    It needs no input. NNTrainer requires an `input_shape`; with one, data files have a field for
    that input, which is ignored.
    """

    dim: OneShape
    """The shape of the weight."""
    weight_name: Text = "weight"
    """The weight's name in files, after that of the layer."""
    tensor_dtype: Precision | None = None
    """The type in which the weight is stored."""

    input_counts = range(2)
    passes_derivative = False

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, use = PLAIN, Use.EXACT
        if self.tensor_dtype:
            init.weight_type = init.weight_dtype = DTYPES[self.tensor_dtype]
            use = Use.FACTOR
        shape: tuple[int, ...] = (self.dim.width,)
        if self.dim.channels > 1:
            shape = (1, *self.dim)
        elif self.dim.height > 1:
            shape = (self.dim.height, self.dim.width)
        self.request_weight(init, self.weight_name.lower(), shape, use=use)
        return self.dim

    def forward(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, *run.weights.values())
