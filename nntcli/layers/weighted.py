"""The keys that set how a layer's weights and biases are initialized and regularized."""

from collections.abc import Sequence
from typing import Literal

from nntcli.config.values import Flag, NonNegative
from nntcli.layers.context import InitLayerContext
from nntcli.layers.layer import Layer
from nntcli.layers.weight import Initializer, Use
from nntcli.ops.dtypes import DType
from nntcli.ops.tensor import Layout


class WeightedLayer(Layer):
    """These keys say how a layer's weights start, and how they are kept small.

    A decay adds decay * weight to the gradient, after clipping, and nothing to the loss. With the
    optimizer `adamw` it instead replaces that optimizer's `weight_decay`, even if it is 0; see
    `layer_decay` there. The layer's `weight_decay` then applies to its biases too, unless it has a
    `bias_decay`.
    """

    weight_initializer: Initializer = "xavier_uniform"
    """How the layer's matrices or filters are filled before training."""
    bias_initializer: Initializer = "zeros"
    """How the biases are filled before training."""
    weight_regularizer: Literal["none", "l2norm"] = "none"
    """`l2norm` adds constant / 2 times the sum of the squared weights to the loss."""
    weight_regularizer_constant: NonNegative | None = None
    """The constant of `l2norm`, which needs it."""
    weight_decay: NonNegative | None = None
    """The decay of the layer's matrices or filters."""
    bias_decay: NonNegative | None = None
    """The decay of its biases."""
    disable_bias: Flag = False
    """Whether to leave out the biases."""

    def request_weight(
        self,
        init: InitLayerContext,
        name: str,
        shape: Sequence[int],
        layout: Layout | None = None,
        initializer: Initializer | None = None,
        has_gradient: bool = True,
        use: Use = Use.EXACT,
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
            initializer or self.weight_initializer,
            layout=layout,
            regularizer=regularizer,
            decay=self.weight_decay,
            has_gradient=has_gradient,
            use=use,
        )

    def request_bias(
        self,
        init: InitLayerContext,
        name: str,
        size: int,
        dtype: DType | None = None,
        has_gradient: bool = True,
    ) -> None:
        if not self.disable_bias:
            init.request_weight(
                name,
                (size,),
                self.bias_initializer,
                dtype=dtype,
                decay=self.bias_decay,
                default_decay=self.weight_decay,
                has_gradient=has_gradient,
            )
