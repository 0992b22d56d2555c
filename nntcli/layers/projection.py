"""A projection multiplies each row of its input by a weight matrix, and may add a bias.

Layers with a matrix request and apply it here, so this is the only code that knows about LoRA
adapters and about weights that are tied to an embedding.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from nntcli.config.source import normalized_name
from nntcli.config.values import Count, Positive
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.layers.weight import Initializer, Use, Weight
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.adapter import MAX_ADAPTED_ROWS, ApplyAdapter
from nntcli.ops.dtypes import DType
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.matmul import matmul
from nntcli.ops.tensor import View
from nntcli.wording import nearest

EMBEDDING_TABLE = "Embedding"
"""The name of an embedding layer's weight."""

ADAPTER_INITIALIZERS: dict[str, tuple[Initializer, Initializer]] = {
    "nntrainer": ("zeros", "lecun_normal"),
    "peft": ("pytorch_uniform", "zeros"),
}
"""Of A and B. One of them starts at zero, so a new adapter changes no result."""


class Adapter(NamedTuple):
    """LoRA: adds scale * x @ A @ B, where A is [inputs, rank] and B is [rank, outputs]."""

    prefix: str  # of the names of its weights and tensors
    rank: int
    scale: float

    @property
    def a(self) -> str:
        return f"{self.prefix}loraA"

    @property
    def b(self) -> str:
        return f"{self.prefix}loraB"


class Projection(NamedTuple):
    """y = x @ weight + bias. `weight` and `bias` are their names within the layer."""

    weight: str
    bias: str = ""  # the layer may have no such weight, and then nothing is added
    adapter: Adapter | None = None
    tied_to: str | None = None  # the embedding layer whose table, transposed, is the weight

    def apply(self, run: RunLayerContext, y: View, x: View) -> Ops:
        """Takes `x` and `y` as matrices with the weight's sizes, so both must have no gaps."""
        inputs, outputs = self._matrix(run).shape
        bias = run.weights.get(self.bias)
        y, x = y.reshape(-1, outputs), x.reshape(-1, inputs)
        is_generating = run.first_position != 0 and x.shape[0] <= MAX_ADAPTED_ROWS
        if self.adapter and is_generating:
            return self._multiply_few_rows(run, y, x, bias, self.adapter)
        return self.multiply(run, y, x, bias)

    def multiply(
        self,
        run: RunLayerContext,
        y: View,
        x: View,
        bias: View | None = None,
        accumulate: bool = False,
        columns: range | None = None,
    ) -> Ops:
        """`x` and `y` are [rows, width] or [steps, batch, width], with any strides.

        With `columns`, `y` has only those of the projection's outputs.
        """
        formula = "ru <- rw, wu" if len(x.shape) == 2 else "tbu <- tbw, wu"
        columns = columns or range(y.shape[-1])
        yield matmul(formula, y, x, self._matrix(run).slice(1, columns), bias, accumulate)
        if adapter := self.adapter:
            shape, suffix = (*x.shape[:-1], adapter.rank), columns.start or ""
            low = run.tensor(f"{adapter.prefix}low{suffix}", shape)
            scaled = run.tensor(f"{adapter.prefix}scaled{suffix}", shape)
            a, b = run.weights[adapter.a], run.weights[adapter.b].slice(1, columns)
            yield matmul(formula, low, x, a)
            yield assign(scaled, value(low) * adapter.scale)
            yield matmul(formula, y, scaled, b, accumulate=True)

    def _multiply_few_rows(
        self, run: RunLayerContext, y: View, x: View, bias: View | None, adapter: Adapter
    ) -> Ops:
        """The adapter comes first, so that the product can add its term in the epilogue."""
        term, sums = (run.tensor(adapter.prefix + name, y.shape) for name in ("term", "sums"))
        yield ApplyAdapter(term, x, run.weights[adapter.a], run.weights[adapter.b], adapter.scale)
        yield matmul("ru <- rw, wu", sums, x, self._matrix(run), bias)
        yield assign(y, value(sums) + term)

    def _matrix(self, run: RunLayerContext) -> View:
        """The weight as [inputs, outputs]."""
        weight = run.weights[self.weight]
        return weight.transpose(1, 0) if self.tied_to else weight


class ProjectingLayer(WeightedLayer):
    """A layer whose matrices are projections. `lora_rank` freezes all weights but the adapters."""

    lora_rank: Count | None = None
    """Freeze the layer's weights, and train LoRA adapters of this rank instead."""
    lora_alpha: Positive | None = None
    """Adapters' outputs are multiplied by `lora_alpha` / `lora_rank`, or by 1 without it."""
    lora_initializer: Literal["nntrainer", "peft"] = "nntrainer"
    """Which factor of an adapter starts at zero: A (`nntrainer`) or B (`peft`)."""

    @property
    def projections(self) -> Mapping[str, Projection]:
        raise NotImplementedError

    def adapter(self, prefix: str = "") -> Adapter | None:
        if not self.lora_rank:
            return None
        scale = self.lora_alpha / self.lora_rank if self.lora_alpha else 1
        return Adapter(prefix, self.lora_rank, scale)

    def request_projection(
        self,
        init: InitLayerContext,
        projection: Projection,
        inputs: int,
        outputs: int,
        bias_dtype: DType | None = None,
        use: Use = Use.PACKABLE,
    ) -> None:
        has_gradient = not self.lora_rank
        if projection.tied_to:
            init.weights[projection.weight] = _table(init, projection.tied_to, inputs, outputs)
        else:
            shape = (inputs, outputs)
            self.request_weight(init, projection.weight, shape, has_gradient=has_gradient, use=use)
        if projection.bias:
            self.request_bias(init, projection.bias, outputs, bias_dtype, has_gradient)
        if adapter := projection.adapter:
            of_a, of_b = ADAPTER_INITIALIZERS[self.lora_initializer]
            # In memory, both have their long axis last, so that their products fill whole vectors.
            shape, layout = (inputs, adapter.rank), (1, 0)
            self.request_weight(init, adapter.a, shape, layout, initializer=of_a, use=Use.FACTOR)
            shape = (adapter.rank, outputs)
            self.request_weight(init, adapter.b, shape, initializer=of_b, use=Use.FACTOR)


def _table(init: InitLayerContext, embedding: str, inputs: int, outputs: int) -> Weight:
    """The embedding's own record of its table, so that its keys alone say how that is trained."""
    name = normalized_name(embedding)
    embeddings = [layer for layer, own in init.earlier_weights.items() if EMBEDDING_TABLE in own]
    if name not in embeddings:
        cause = f"'{embedding}' is not an embedding layer that runs before this one"
        raise init.error("tied_to", cause, nearest(name, embeddings))
    table = init.earlier_weights[name][EMBEDDING_TABLE]
    tokens, width = table.view.shape
    if outputs != tokens:
        cause = f"has {outputs} units, but the table of [{name}] has {tokens} rows"
        raise init.error("tied_to", cause, f"Set 'unit' to {tokens}.")
    if inputs != width:
        cause = f"its input is {inputs} wide, but the table of [{name}] is {width} wide"
        raise init.error("tied_to", cause, f"Put a fully_connected with {width} units before it.")
    return table
