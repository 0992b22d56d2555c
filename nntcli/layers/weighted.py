"""The keys that layers with a matrix or filter and a bias have in common."""

from collections.abc import Sequence
from typing import Literal

from nntcli.config.values import Flag, NonNegative
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weight import Initializer
from nntcli.ops.reduction import sum_rows
from nntcli.ops.tensor import Layout


class WeightedLayer(Layer):
    weight_initializer: Initializer = "xavier_uniform"
    bias_initializer: Initializer = "zeros"
    weight_regularizer: Literal["none", "l2norm"] = "none"
    weight_regularizer_constant: NonNegative | None = None
    weight_decay: NonNegative = 0.0
    bias_decay: NonNegative = 0.0
    disable_bias: Flag = False
    print: Flag = False  # NNTrainer accepts it, to no effect

    def request_weight(
        self, init: InitLayerContext, name: str, shape: Sequence[int], layout: Layout | None = None
    ) -> None:
        regularizer = (
            self.weight_regularizer_constant if self.weight_regularizer == "l2norm" else 0.0
        )
        if regularizer is None:
            hint = "Add it, for example 1e-4."
            raise init.error(
                "weight_regularizer", "l2norm needs 'weight_regularizer_constant'", hint
            )
        init.request_weight(
            name,
            shape,
            self.weight_initializer,
            layout=layout,
            regularizer=regularizer,
            decay=self.weight_decay,
        )

    def request_bias(self, init: InitLayerContext, size: int) -> None:
        if not self.disable_bias:
            init.request_weight("bias", (size,), self.bias_initializer, decay=self.bias_decay)

    def bias_gradient(self, run: RunLayerContext) -> Ops:
        """For a bias along the output's fastest axis."""
        if gradient := run.gradients.get("bias"):
            yield from sum_rows(gradient, run.output_grad.reshape(-1, gradient.size))
