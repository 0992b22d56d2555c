"""From a NetworkGraph to the ops of one step, by asking each layer in execution order."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import StrEnum, auto
from typing import NamedTuple

from nntcli.config.values import Connection
from nntcli.graph.fusion import fuse
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.graph.passes import drop_unused, make_views
from nntcli.layers.context import RunLayerContext
from nntcli.layers.weight import Weight
from nntcli.ops.elementwise import Fill
from nntcli.ops.movement import Copy
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.reduction import Penalty, add_penalty
from nntcli.ops.step import Step
from nntcli.ops.tensor import Layout, Role, View, new_tensor


class Mode(StrEnum):
    TRAIN = auto()  # the loss and the update
    EVALUATE = auto()  # the loss and the predictions
    INFER = auto()  # the predictions


class Controls(NamedTuple):
    """The tensors through which a run and its steps talk."""

    clock: View
    loss: View


def new_controls() -> Controls:
    return Controls(
        clock=new_tensor("clock", (2,), Role.CONTROL, dtype="int64"),
        loss=new_tensor("loss", (1,), Role.CONTROL, dtype="float64"),
    )


Update = Callable[[Weight, View], Op]
"""The op that applies a gradient to a weight."""


def lower(graph: NetworkGraph, mode: Mode, batch: int, controls: Controls, update: Update) -> Step:
    step = _Lowering(graph, mode, batch, controls, update).step()
    return fuse(drop_unused(make_views(step)))


class _Lowering:
    def __init__(
        self, graph: NetworkGraph, mode: Mode, batch: int, controls: Controls, update: Update
    ) -> None:
        self._graph, self._mode, self._batch = graph, mode, batch
        self._controls, self._update = controls, update
        self._runs: dict[str, RunLayerContext] = {}
        self._derivatives: dict[Connection, View] = {}

    def step(self) -> Step:
        phases = {
            Phase.FORWARD: self._forward,
            Phase.CALC_GRADIENT: self._calc_gradient,
            Phase.CALC_DERIVATIVE: self._calc_derivative,
            Phase.APPLY_GRADIENT: self._apply_gradient,
        }
        graph, runs = self._graph, self._runs
        ops = [
            replace(op, site=Site(node.name, phase))
            for node, phase in graph.execution_order(self._mode is Mode.TRAIN)
            for op in phases[phase](node)
        ]
        outputs = {
            Mode.TRAIN: [],
            Mode.EVALUATE: [Connection(node.name) for node in graph.losses],
            Mode.INFER: graph.outputs,
        }[self._mode]
        return Step(
            ops,
            inputs=[view for node in graph.inputs for view in runs[node.name].stored_inputs],
            labels=[label for node in graph.losses if (label := runs[node.name].label)],
            outputs=[runs[layer].outputs[output] for layer, output in outputs],
        )

    def _forward(self, node: LayerNode) -> Iterable[Op]:
        training = self._mode is Mode.TRAIN
        stored = [self._runs[layer].outputs[output] for layer, output in node.inputs]
        stored = stored or self._tensors(node, "input", node.input_shapes, Role.PLACEHOLDER, None)
        inputs: list[View] = []
        yield from _arrange(stored, node.layout, inputs)
        run = self._runs[node.name] = RunLayerContext(
            name=node.name,
            training=training,
            trainable=node.keys.trainable,
            needs_derivative=training and node.needs_derivative,
            inputs=inputs,
            stored_inputs=stored,
            outputs=self._tensors(node, "output", node.output_shapes, Role.ACTIVATION, node.layout),
            weights={name: weight.view for name, weight in node.weights.items()},
            clock=self._controls.clock,
            loss=self._controls.loss,
        )
        if self._mode is not Mode.INFER:
            if node in self._graph.losses:
                (run.label,) = self._tensors(
                    node, "label", node.output_shapes, Role.PLACEHOLDER, None
                )
            for weight in node.trained_weights.values():
                if factor := weight.regularizer / 2:
                    yield from add_penalty(run.loss, Penalty.SQUARE, weight.view, None, factor)
        yield from node.layer.forward(run)

    def _calc_gradient(self, node: LayerNode) -> Iterable[Op]:
        run = self._runs[node.name]
        yield from self._receive_derivatives(node)
        for name, weight in node.trained_weights.items():
            run.gradients[name] = weight.view.like(f"{weight.name}:gradient", Role.GRADIENT)
        yield from node.layer.calc_gradient(run)

    def _calc_derivative(self, node: LayerNode) -> Iterable[Op]:
        run = self._runs[node.name]
        yield from self._receive_derivatives(node)
        shapes = node.input_shapes
        run.input_grads = self._tensors(node, "input_grad", shapes, Role.DERIVATIVE, node.layout)
        self._derivatives.update(zip(node.inputs, run.input_grads, strict=True))
        yield from node.layer.calc_derivative(run)

    def _apply_gradient(self, node: LayerNode) -> Iterable[Op]:
        for name, gradient in self._runs[node.name].gradients.items():
            yield self._update(node.weights[name], gradient)

    def _receive_derivatives(self, node: LayerNode) -> Iterable[Op]:
        run = self._runs[node.name]
        if run.output_grads:
            return
        received = []
        for index, output in enumerate(run.outputs):
            derivative = self._derivatives.get(Connection(node.name, index))
            if derivative is None:  # nobody uses this output
                derivative = output.like(f"{output.tensor.name}_grad", Role.DERIVATIVE)
                yield Fill(derivative, 0.0)
            received.append(derivative)
        yield from _arrange(received, node.layout, run.output_grads)

    def _tensors(
        self,
        node: LayerNode,
        what: str,
        shapes: Iterable[Iterable[int]],
        role: Role,
        layout: Layout | None,
    ) -> list[View]:
        return [
            new_tensor(f"{node.name}:{what}{index or ''}", (self._batch, *shape), role, layout)
            for index, shape in enumerate(shapes)
        ]


def _arrange(views: list[View], layout: Layout, arranged: list[View]) -> Iterable[Op]:
    """Append each view to `arranged` in the layout, transposing those that have another."""
    for view in views:
        if view.has_layout(layout):
            arranged.append(view)
            continue
        role = Role.DERIVATIVE if view.tensor.role is Role.DERIVATIVE else Role.ACTIVATION
        arranged.append(new_tensor(f"{view.tensor.name}:transposed", view.shape, role, layout))
        yield Copy(arranged[-1], view)
