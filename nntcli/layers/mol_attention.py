"""Attention by a mixture of logistic distributions."""

from math import inf

from nntcli.config.values import Count, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Ops
from nntcli.layers.projection import Projection
from nntcli.layers.weight import Use
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import count, exp, if_greater, sigmoid, tanh
from nntcli.ops.map import assign, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN


class MolAttention(WeightedLayer, names="mol_attention"):
    """Attention that only moves forwards through a sequence, as in speech synthesis.

    The inputs are the query 1:1:D, the value 1:T:E, the state 1:1:mol_k and an optional length
    1:1:1. For each of `mol_k` logistic distributions, the query gives a step that moves its centre
    on from the state, a width, and its weight in the mixture. Output 0 is the sum of the values,
    weighted by the mixture, up to the length. The length may be a float or the bits of an integer.
    Output 1, if another layer reads it, is the new state.
    """

    unit: Count
    """The width of the hidden layer that computes the mixture from the query."""
    mol_k: Count
    """The number of logistic distributions in the mixture."""

    input_counts = range(3, 5)

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        init.layout, init.weight_dtype = PLAIN, FLOAT32  # as in NNTrainer's files
        init.expect(0, "the query", 1, 1, None)
        init.expect(1, "the value", 1, None, None)
        init.expect(2, "the state", 1, 1, self.mol_k)
        if len(init.inputs) == 4:
            init.limits[3] = inf
            init.expect(3, "the length", 1, 1, 1)
        self.request_weight(init, "fc_w", (init.input.width, self.unit), use=Use.PACKABLE)
        self.request_weight(init, "fc_bias", (self.unit,), initializer=self.bias_initializer)
        self.request_weight(init, "fc_proj_w", (self.unit, 3 * self.mol_k), use=Use.PACKABLE)
        context, state = init.inputs[1]._replace(height=1), init.inputs[2]
        return [context, state] if init.used_outputs > 1 else [context]

    def forward(self, run: RunLayerContext) -> Ops:
        (query, values, state, *lengths), batch = run.inputs, run.batch
        projected, hidden = (
            run.tensor(name, (batch, self.unit)) for name in ("projected", "hidden")
        )
        mixture = run.tensor("mixture", (batch, 1, 1, 3 * self.mol_k))
        yield from Projection("fc_w", "fc_bias").apply(run, projected, query)
        yield assign(hidden, tanh(projected))
        yield from Projection("fc_proj_w").apply(run, mixture, hidden)

        step, width, share = mixture.parts(3, 3)
        centres, logits, shares = (
            run.tensor(n, state.shape) for n in ("centres", "logits", "shares")
        )
        yield assign(centres, exp(step) + state)
        yield assign(logits, share)
        yield Softmax(rows_of(shares), rows_of(logits))
        if len(run.outputs) > 1:
            yield assign(run.outputs[1], centres)

        masses = run.tensor("masses", (batch, 1, values.shape[2], self.mol_k))
        row, spread = positions(masses.shape, 2), exp(width) + 1e-8
        mass = (
            sigmoid((row + 1.5 - centres) / spread) - sigmoid((row + 0.5 - centres) / spread)
        ) * shares
        yield assign(masses, if_greater(count(lengths[0]), row, mass, 0) if lengths else mass)
        scores = run.tensor("scores", (*masses.shape[:3], 1))
        yield Sum(scores, masses)
        yield matmul(
            "bd <- bt, btd", rows_of(run.output), scores.transpose(0, 2), values.transpose(0, 2, 3)
        )
