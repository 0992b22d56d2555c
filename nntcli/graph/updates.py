"""Places the weight updates in a training step.

A weight is normally updated right after its last read. Updates are deferred until all gradients
are known if clipping needs their joint norm, or if there is a loss scale, since a step that
overflows must change nothing.
"""

from collections.abc import Callable, Iterable
from math import inf

from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.layers.weight import Weight
from nntcli.ops.controls import GRADIENT_NORM, LOSS_SCALE
from nntcli.ops.formula import Formula, Term, if_greater, minimum, sqrt, value
from nntcli.ops.map import assign
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.reduction import Sum, sum_of_squares
from nntcli.ops.tensor import Role, View, new_tensor

Update = Callable[[Weight, View, View | None], Iterable[Op]]
"""The ops that apply a gradient to a weight, after multiplying it by a factor if there is one."""

NORM_FLOOR = 1e-6
"""Added to a norm before dividing by it. A clipping limit no larger than this means no clipping."""
ALL_LAYERS = "(all)"
"""The layer name in the `Site` of ops that belong to no single layer."""


def scales_loss(graph: NetworkGraph) -> bool:
    """Whether some derivative is float16, and so needs a loss scale."""
    return any(node.dtype.needs_loss_scale and node.runs_backward for node in graph.nodes.values())


class Updates:
    def __init__(self, graph: NetworkGraph, update: Update) -> None:
        self._graph, self._update = graph, update
        self.scales_loss = scales_loss(graph)
        self._gradients: dict[str, View] = {}
        self._deferred: list[tuple[str, Weight]] = []

    def collect(self, weight: Weight, gradient: View) -> Iterable[Op]:
        """The gradient of a shared weight is the sum over its users, and over a split batch."""
        earlier = self._gradients.get(weight.name)
        self._gradients[weight.name] = gradient
        if earlier:
            self._gradients[weight.name] = gradient.like(
                f"{gradient.tensor.name}_sum", Role.GRADIENT
            )
            yield assign(self._gradients[weight.name], value(earlier) + gradient)

    def apply_or_defer(self, node: LayerNode) -> Iterable[Op]:
        for weight in self._graph.updates[node.name]:
            if self.scales_loss or weight.clip_norm > NORM_FLOOR:
                self._deferred.append((node.name, weight))
            else:
                yield from self._update(weight, self._gradients[weight.name], None)

    def complete(self, ops: list[Op]) -> list[Op]:
        """The step's ops, followed by the deferred updates."""
        if not self._deferred:
            return ops
        limits = dict.fromkeys(weight.clip_norm for _, weight in self._deferred)
        factors = {
            limit: new_tensor(f"gradient_factor:{limit}", (1,), Role.WORKSPACE) for limit in limits
        }
        saving, restoring = self._statistics_guards(ops) if self.scales_loss else ([], [])
        updates: list[Op] = []
        for layer, weight in self._deferred:
            update = self._update(weight, self._gradients[weight.name], factors[weight.clip_norm])
            updates += _at(layer, Phase.APPLY_GRADIENT, update)
        return [
            *_at(ALL_LAYERS, Phase.FORWARD, saving),
            *ops,
            *_at(ALL_LAYERS, Phase.CALC_GRADIENT, [*self._compute_factors(factors), *restoring]),
            *updates,
        ]

    def _compute_factors(self, factors: dict[float, View]) -> Iterable[Op]:
        """For each clipping limit, the factor that clips and unscales its gradients.

        After an overflow the factor is -1, which makes `ApplyGradient` skip the update.
        """
        # The clipped weights come first, so that their squares are one slice.
        weights = sorted((weight for _, weight in self._deferred), key=lambda w: -w.clip_norm)
        squares = new_tensor("gradient_squares", (len(weights),), Role.WORKSPACE)
        every, clipped = (
            new_tensor(f"gradient_squares:{n}", (1,), Role.WORKSPACE) for n in ("all", "clipped")
        )
        for weight, square in zip(weights, squares.parts(0, len(weights)), strict=True):
            yield from sum_of_squares(square, self._gradients[weight.name])
        yield Sum(every, squares)
        yield assign(GRADIENT_NORM, sqrt(every))
        if count := sum(weight.clip_norm > NORM_FLOOR for weight in weights):
            yield Sum(clipped, squares.slice(0, range(count)))
        unscale = 1 / value(LOSS_SCALE) if self.scales_loss else value(1)
        for limit, out in factors.items():
            factor = unscale
            if limit > NORM_FLOOR:
                factor *= minimum(1, limit / (sqrt(clipped) * unscale + NORM_FLOOR))
            if self.scales_loss:
                factor = if_norm_is_finite(factor, -1)
            yield assign(out, factor)

    def _statistics_guards(self, ops: list[Op]) -> tuple[list[Op], list[Op]]:
        """Ops that back up batch norm's statistics and the like, and restore them on overflow."""
        written = {view.tensor for op in ops for view in op.writes}
        copies = {
            view: view.like(f"{view.tensor.name}:before", Role.WORKSPACE)
            for view in map(self._graph.in_training, self._graph.weights)
            if view.tensor in written
        }
        return (
            [assign(copy, view) for view, copy in copies.items()],
            [assign(view, if_norm_is_finite(view, copy)) for view, copy in copies.items()],
        )


def if_norm_is_finite(then: Term, otherwise: Term) -> Formula:
    return if_greater(inf, GRADIENT_NORM, then, otherwise)  # NaN also fails this comparison


def _at(layer: str, phase: Phase, ops: Iterable[Op]) -> list[Op]:
    return [op.placed(Site(layer, phase)) for op in ops]
