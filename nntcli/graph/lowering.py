"""Lowering turns a NetworkGraph into the ops of one step, by asking each layer for its ops."""

from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum, auto

from nntcli.config.values import Connection, Shape
from nntcli.graph.indices import input_dtype
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.graph.sequences import weigh_slots
from nntcli.graph.updates import Update, Updates
from nntcli.layers.context import ClassNumbers, Packed, RunLayerContext
from nntcli.layers.weight import Weight
from nntcli.ops.controls import FIRST_POSITION, LOSS_SCALE
from nntcli.ops.dividing import cut
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.product import Product
from nntcli.ops.reduction import add_to_loss
from nntcli.ops.step import Step
from nntcli.ops.tensor import PLAIN, Layout, Role, View, new_tensor


class Mode(StrEnum):
    TRAIN = auto()  # the loss and the update
    EVALUATE = auto()  # the loss and the predictions
    INFER = auto()  # the predictions


def can_split(graph: NetworkGraph, mode: Mode) -> bool:
    """Whether running a batch in pieces gives the same results as running it whole."""
    if mode is not Mode.TRAIN:
        return True
    return not any(node.layer.mixes_samples(node.keys.trainable) for node in graph.nodes.values())


class Lowering:
    def __init__(self, graph: NetworkGraph, mode: Mode, batch: int, update: Update) -> None:
        self._graph, self._mode, self._batch = graph, mode, batch
        self._samples = range(batch)
        self._updates = Updates(graph, update)
        self._members = graph.members_by_layer if mode is Mode.TRAIN else {}
        self.runs: dict[str, RunLayerContext] = {}
        self._given = {
            outlet: self._placeholder(
                outlet.layer,
                f"{outlet}:features",
                graph.shape_of(outlet),
                INT32 if graph.nodes[outlet.layer].dtype is INT32 else FLOAT32,
            )
            for outlet in graph.part.given
        }
        self._inputs = {
            node: self._input_placeholders(node)
            for node in graph.inputs
            if not (graph.part.given and node.name in graph.part.skipped)
        }
        self._packed = _packed_placeholders(graph) if graph.slots else None
        losses = graph.losses if mode is not Mode.INFER else ()
        self._labels = {node: self._label_placeholder(node) for node in losses}
        # With class numbers, a loss outputs the predicted class of each row, not its probabilities.
        self._predictions = {
            Connection(node.name): label.like(f"{node.name}:predictions", Role.ACTIVATION)
            for node, label in self._labels.items()
            if node.name in graph.class_number_losses
        }
        self._values: dict[Connection, View] = {}
        self._derivatives: dict[Connection, View] = {}

    def step(self, piece: int = 0) -> Step:
        """With a `piece`, that many samples at a time go through the whole graph."""
        ends = self._ends()
        pieces = cut(self._batch, piece or self._batch)
        copies = self._result_copies(ends, is_split=len(pieces) > 1)
        ops: list[Op] = []
        for samples in pieces:
            self._samples = samples
            ops += self._piece_ops()
            for end, whole in copies.items():
                part = whole.slice(0, self._samples_of(end.layer, samples))
                ops.append(assign(part, self._values[end]).placed(Site(end.layer, Phase.FORWARD)))
        if self._packed and self._mode is Mode.INFER:
            ops = list(map(_batch_invariant, ops))
        inputs = [view for views in self._inputs.values() for view in views]
        return Step(
            self._updates.complete(ops) if self._mode is Mode.TRAIN else ops,
            inputs=[*self._given.values(), *inputs, *(self._packed or ())],
            labels=list(self._labels.values()),
            outputs=[copies.get(e) or self._predictions.get(e) or self._values[e] for e in ends],
        )

    def _result_copies(self, ends: list[Connection], is_split: bool) -> dict[Connection, View]:
        """For the results that are gathered from pieces, or that NumPy has no type for."""
        copies = {}
        for end in (end for end in ends if end not in self._predictions):
            whole = self._output(end, range(self._batch))
            if whole.tensor.dtype is BFLOAT16:
                copies[end] = whole.like(whole.tensor.name, Role.ACTIVATION, FLOAT32)
            elif is_split:
                copies[end] = whole
        return copies

    def _ends(self) -> list[Connection]:
        """The layer outputs that the caller reads after the step."""
        if self._graph.part.ends:
            return list(self._graph.part.ends)
        if self._mode is Mode.INFER:
            return self._graph.outputs
        if self._mode is Mode.EVALUATE:
            return [Connection(node.name) for node in self._graph.losses]
        return []

    def _piece_ops(self) -> Iterable[Op]:
        """The ops for the current samples. Gradients are applied after the last piece."""
        phases = {
            Phase.FORWARD: self._forward,
            Phase.CALC_GRADIENT: self._calc_gradient,
            Phase.CALC_DERIVATIVE: self._calc_derivative,
            Phase.APPLY_GRADIENT: self._updates.apply_or_defer,
        }
        for outlet, view in self._given.items():
            self._values[outlet] = view.slice(0, self._samples_of(outlet.layer, self._samples))
        for node, phase in self._graph.execution_order(self._mode is Mode.TRAIN):
            if phase is not Phase.APPLY_GRADIENT or self._samples.stop == self._batch:
                for op in phases[phase](node):
                    yield op.with_precision(node.precision).placed(Site(node.name, phase))

    def _forward(self, node: LayerNode) -> Iterable[Op]:
        training, samples, whole_batch = self._mode is Mode.TRAIN, self._samples, self._batch
        if self._graph.is_pooled(node.name) and not node.takes_packed:
            samples, whole_batch = range(self._graph.slots), self._graph.slots
        if members := self._members.get(node.name):
            # Each member of an ensemble is trained on its own loss, as if it were another sample.
            samples = range(samples.start * members, samples.stop * members)
            whole_batch *= members
        stored = [view.slice(0, samples) for view in self._inputs.get(node, ())]
        if training and stored and self._graph.augmentations:
            stored, augmenting = self._augmented(stored)
            yield from augmenting
        stored += [self._values[connection] for connection in node.inputs]
        inputs, transpositions = _in_layout(stored, node.input_layout)
        outlets = [Connection(node.name, n) for n in range(len(node.output_shapes))]
        outputs = [self._output(outlet, samples) for outlet in outlets]
        self._values.update(zip(outlets, outputs, strict=True))
        label, class_numbers = self._labels.get(node), None
        if label and members:
            label, repeating = _repeated(label, members)
            yield repeating
        if label and node.name in self._graph.class_number_losses:
            class_numbers = ClassNumbers(label, self._graph.token_means.get(node.name))
        wants_derivatives = [False] * len(stored)
        if training and node.inputs:
            wants_derivatives = [self._graph.nodes[c.layer].runs_backward for c in node.inputs]
        is_incremental = node.position_axis == 2 and not (node.keys.distribute or self._packed)
        run = self.runs[node.name] = RunLayerContext(
            name=node.name,
            training=training,
            trainable=node.keys.trainable,
            samples=samples,
            whole_batch=whole_batch,
            inputs=_as_seen(node, inputs),
            stored_inputs=_as_seen(node, inputs) if node.keys.distribute else stored,
            outputs=_as_seen(node, outputs),
            weights={name: self._view_of(weight) for name, weight in node.weights.items()},
            caches={name: view.slice(0, samples) for name, view in node.caches.items()},
            wants_derivatives=wants_derivatives,
            label=_as_seen(node, [label.slice(0, samples)])[0] if label else None,
            class_numbers=class_numbers,
            class_weights=self._graph.class_weights.get(node.name) if training else None,
            loss_weight=outputs[0].shape[2] if node.keys.distribute else 1,  # each row is a loss
            loss_scale=value(LOSS_SCALE) if self._updates.scales_loss else 1,
            first_position=value(FIRST_POSITION) if is_incremental else 0,
            packed=self._packed if node.takes_packed else None,
        )
        yield from transpositions
        if label and self._packed and self._graph.is_pooled(node.name):
            weights = run.tensor("slot_weights", (*label.shape[:3], 1))
            run.slot_weights = _as_seen(node, [weights])[0]
            yield from weigh_slots(weights, self._packed)
        if self._mode is not Mode.INFER and samples.start == 0:
            for weight in self._graph.updates[node.name]:
                if weight.squares:
                    yield from add_to_loss(weight.squares, weight.regularizer / 2)
                elif weight.regularizer:
                    view = self._view_of(weight)
                    yield from add_to_loss(view, weight.regularizer / 2, squared=True)
        run.forward_ops = list(node.layer.forward(run))
        yield from run.forward_ops

    def _augmented(self, inputs: list[View]) -> tuple[list[View], list[Op]]:
        """Returns what training reads in place of those placeholders, and the ops that make it."""
        placeholders = [view.tensor for views in self._inputs.values() for view in views]
        results, ops = list(inputs), list[Op]()
        for n, x in enumerate(inputs):
            if augmentation := self._graph.augmentations.get(placeholders.index(x.tensor)):
                results[n] = x.like(f"{x.tensor.name}:augmented", Role.ACTIVATION)
                ops += augmentation.ops(results[n], x, self._samples, self._batch)
        return results, ops

    def _calc_gradient(self, node: LayerNode) -> Iterable[Op]:
        run = self.runs[node.name]
        yield from self._start_backward(node)
        yield from node.layer.calc_gradient(run)
        for name, gradient in run.gradients.items():
            yield from self._updates.collect(node.weights[name], gradient)

    def _calc_derivative(self, node: LayerNode) -> Iterable[Op]:
        if not node.trained_weights:
            yield from self._start_backward(node)
        yield from node.layer.calc_derivative(self.runs[node.name])

    def _start_backward(self, node: LayerNode) -> Iterable[Op]:
        """Gives the layer its outputs' derivatives, and tensors for those that it computes."""
        run, received = self.runs[node.name], []
        for n in range(len(run.outputs)):
            derivative = self._derivatives.get(Connection(node.name, n))
            if derivative is None:  # nobody uses this output
                output = self._values[Connection(node.name, n)]
                derivative = output.like(f"{output.tensor.name}_grad", Role.DERIVATIVE)
                yield assign(derivative, 0)
            received.append(derivative)
        output_grads, transpositions = _in_layout(received, node.layout)
        yield from transpositions
        for n, connection in enumerate(node.inputs):
            x, name = self._values[connection], f"{node.name}:input_grad{n or ''}"
            self._derivatives[connection] = new_tensor(
                name, x.shape, Role.DERIVATIVE, node.input_layout, x.tensor.dtype
            )
        run.output_grads = _as_seen(node, output_grads)
        run.input_grads = _as_seen(
            node, [self._derivatives[connection] for connection in node.inputs]
        )
        is_half = node.dtype is FLOAT16 and node.precision is FLOAT32
        for name, weight in node.trained_weights.items():
            # A vector's gradient is small, so float16 would save nothing.
            dtype = FLOAT16 if is_half and len(weight.view.shape) > 1 else FLOAT32
            run.gradients[name] = weight.view.like(
                f"{node.name}:{name}:gradient", Role.GRADIENT, dtype
            )

    def _view_of(self, weight: Weight) -> View:
        return self._graph.in_training(weight) if self._mode is Mode.TRAIN else weight.view

    def _samples_of(self, layer: str, samples: range) -> range:
        """The samples in a layer's outputs, when the step's inputs have those."""
        return range(self._graph.slots) if self._graph.is_pooled(layer) else samples

    def _output(self, outlet: Connection, samples: range) -> View:
        samples = self._samples_of(outlet.layer, samples)
        if outlet in self._predictions and outlet.layer not in self._members:
            return self._predictions[outlet].slice(0, samples)
        node, name = self._graph.nodes[outlet.layer], f"{outlet.layer}:output{outlet.output or ''}"
        shape = (len(samples), *self._graph.shape_of(outlet))
        return new_tensor(name, shape, Role.ACTIVATION, node.layout, node.dtype)

    def _input_placeholders(self, node: LayerNode) -> list[View]:
        return [
            self._placeholder(node.name, f"{node.name}:input{n or ''}", shape, input_dtype(node, n))
            for n, shape in enumerate(node.input_shapes)
        ]

    def _label_placeholder(self, node: LayerNode) -> View:
        name, shape = f"{node.name}:label", node.output_shapes[0]
        if node.name in self._graph.class_number_losses:
            return self._placeholder(node.name, name, shape._replace(width=1), INT32)
        return self._placeholder(node.name, name, shape, FLOAT32)

    def _placeholder(self, layer: str, name: str, shape: Shape, dtype: DType) -> View:
        batch = len(self._samples_of(layer, range(self._batch)))
        return new_tensor(name, (batch, *shape), Role.PLACEHOLDER, PLAIN, dtype)


def _repeated(batch: View, times: int) -> tuple[View, Op]:
    """Returns a batch that has each sample that many times in a row, and the op that fills it."""
    samples, *shape = batch.shape
    name, dtype = f"{batch.tensor.name}:repeated", batch.tensor.dtype
    repeated = new_tensor(name, (samples * times, *shape), Role.ACTIVATION, dtype=dtype)
    return repeated, assign(repeated.reshape(samples, times, -1), batch.reshape(samples, 1, -1))


def _batch_invariant(op: Op) -> Op:
    """So that a text's prediction has the same bits in any batch."""
    return replace(op, is_batch_invariant=True) if isinstance(op, Product) else op


def _packed_placeholders(graph: NetworkGraph) -> Packed:
    rows = graph.inputs[0].input_shapes[0].size
    return Packed(
        starts=new_tensor("sequence_starts", (graph.slots + 1,), Role.PLACEHOLDER, dtype=INT32),
        positions=new_tensor("sequence_positions", (rows,), Role.PLACEHOLDER, dtype=INT32),
    )


def _as_seen(node: LayerNode, views: list[View]) -> list[View]:
    """The views as the layer sees them: a distributed layer takes each row as a sample."""
    if not node.keys.distribute:
        return views
    return [view.reshape(-1, 1, 1, view.shape[3]) for view in views]


def _in_layout(views: list[View], layout: Layout) -> tuple[list[View], list[Op]]:
    """Returns the views in that layout, and the ops that transpose any that had another."""
    arranged: list[View] = []
    ops: list[Op] = []
    for view in views:
        if view.has_layout(layout):
            arranged.append(view)
            continue
        tensor = view.tensor
        role = Role.DERIVATIVE if tensor.role is Role.DERIVATIVE else Role.ACTIVATION
        arranged.append(
            new_tensor(f"{tensor.name}:transposed", view.shape, role, layout, tensor.dtype)
        )
        ops.append(assign(arranged[-1], view))
    return arranged, ops
