"""A model's graph and optimizer, which give the ops of its steps. An `Instance` runs them."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from nntcli import system
from nntcli.compiler import lower
from nntcli.config.spec import ModelSpec
from nntcli.config.values import Shape
from nntcli.data.ports import Port, Ports
from nntcli.data.sources import expected_label_sizes
from nntcli.errors import InputError
from nntcli.graph.features import cut_at_features
from nntcli.graph.finalize import Sizing
from nntcli.graph.lowering import Mode
from nntcli.graph.network import NetworkGraph, compile_graph
from nntcli.graph.node import LayerNode
from nntcli.graph.updates import scales_loss
from nntcli.layers.centroid import CentroidKnn
from nntcli.layers.normalization import BatchNormalization
from nntcli.layers.weight import FROZEN_DTYPES
from nntcli.memory.plan import MemoryPlan, plan_memory
from nntcli.ops.controls import CONTROLS
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor, View
from nntcli.training.optimizer import Optimizer
from nntcli.training.ports import input_ports, label_ports, output_ports
from nntcli.weights.checkpoint import Checkpoint
from nntcli.weights.values import Values

if TYPE_CHECKING:
    from nntcli.data.text.batches import Capacity, Lengths


class Model:
    def __init__(
        self, spec: ModelSpec, mode: Mode | None, threads: int, sizing: Sizing | None = None
    ) -> None:
        """Without a `mode`, a model that has a loss is for training, and others for inference."""
        self.spec, self.threads, self._sizing = spec, threads, sizing or Sizing()
        may_train = mode in (None, Mode.TRAIN)
        self.graph = compile_graph(spec, mode is not Mode.INFER, self._sizing, may_train)
        self.mode = mode or (Mode.TRAIN if self.graph.losses else Mode.INFER)
        if self.mode is not Mode.INFER and not self.graph.losses:
            hint = "Add `loss = cross` for classes or `loss = mse` for numbers."
            raise spec.model_section.error("loss", f"has no loss, so it cannot {self.mode}", hint)
        learners = (
            n
            for n in self.graph.nodes.values()
            if n.trained_weights or isinstance(n.layer, CentroidKnn)
        )
        if self.mode is Mode.TRAIN and not any(learners):
            raise InputError(spec.path, "no layer has weights to train", "Are they all frozen?")
        if self.mode is Mode.TRAIN and spec.model.augment:
            from nntcli.graph.augmentation import augmentations  # other runs need none of it

            self.graph = replace(self.graph, augmentations=augmentations(self.graph, spec))
        self.optimizer = self._make_optimizer()
        if self.optimizer.raw_weights:
            self.graph = replace(self.graph, raw_weights=self.optimizer.raw_weights)
        self.text_capacity: Capacity | None = None
        """What a step holds, if the model is one `for_texts`."""
        self.for_one_text: Model | None = None  # the model that it was then made from
        self.text_lengths: dict[str, Lengths] = {}
        """By data set, for planning without a session. It is empty unless all sets are text."""
        self.startup_bytes = system.resident_bytes()
        self._for_other_labels: dict[frozenset[str], Model] = {}
        if self.mode is not Mode.INFER:
            name = "train_set"
            if self.mode is Mode.EVALUATE and spec.scored_sets:
                name = spec.scored_sets[-1]
            self.graph = self._graph_for(self._expected_label_sizes(name))

    def _make_optimizer(self) -> Optimizer:
        keys, schedule = self.spec.optimizer, self.spec.schedule
        uses = [weight for node in self.graph.nodes.values() for weight in node.weights.values()]
        if self.mode is not Mode.TRAIN:
            return Optimizer(keys, schedule, (), uses)
        of_norms = (weight for node in self.batch_norms for weight in node.weights.values())
        statistics = [weight for weight in of_norms if not weight.has_gradient]
        return Optimizer(keys, schedule, self.graph.weights, uses, statistics)

    def for_set(self, name: str) -> "Model":
        """Like `for_labels`, for a data set of the model file that has not been opened."""
        return self.for_labels(self._expected_label_sizes(name))

    def _expected_label_sizes(self, name: str) -> list[int]:
        data = None
        if any(port.takes_integers for port in self._label_ports):  # otherwise it does not matter
            # A validation set may be split off the training set.
            data = self.spec.data.get(name) or self.spec.data.get("train_set")
        return expected_label_sizes(data, self._label_ports)

    def for_labels(self, sizes: Sequence[int]) -> "Model":
        """The model for data whose labels have those numbers of values in each sample.

        Its steps take class numbers or one-hot rows, whichever the data holds.
        """
        if self.mode is Mode.INFER:
            return self
        graph = self._graph_for(sizes)
        if graph is self.graph:
            return self
        key = graph.class_number_losses
        if key not in self._for_other_labels:
            self._for_other_labels[key] = self._with_graph(graph)
        return self._for_other_labels[key]

    def _graph_for(self, label_sizes: Sequence[int]) -> NetworkGraph:
        labels = zip(self.graph.losses, self._label_ports, label_sizes, strict=False)
        names = frozenset(
            node.name
            for node, port, size in labels
            if port.takes_integers and port.are_class_numbers(size)
        )
        if names == self.graph.class_number_losses:
            return self.graph
        return replace(self.graph, class_number_losses=names)

    def resized(
        self,
        input_shapes: Mapping[str, Shape],
        position_axes: Mapping[str, int] | None = None,
        capacity: int = 0,
        cached_samples: int = 0,
    ) -> "Model":
        """The model with the same weights, for inputs of other sizes; see `Sizing`."""
        sizing = replace(
            self._sizing,
            input_shapes=input_shapes,
            position_axes=position_axes or {},
            capacity=capacity,
            cached_samples=cached_samples,
        )
        return Model(self.spec, self.mode, self.threads, sizing)

    def for_predicting(self) -> "Model":
        """The model without its losses, which predicts with this one's very tensors."""
        if self.mode is Mode.INFER:
            return self
        unrounded = frozenset(weight.name for weight in self.graph.weights if not weight.is_rounded)
        return Model(
            self.spec, Mode.INFER, self.threads, replace(self._sizing, unrounded=unrounded)
        )

    def for_texts(self, capacity: "Capacity") -> "Model":
        """The model whose steps take one sample of `Packed` texts. Its `ports` stay the same."""
        from nntcli.graph.text_graph import for_texts  # other runs need none of it

        model = self._with_graph(for_texts(self.graph, self.spec, *capacity))
        model.text_capacity, model.for_one_text = capacity, self
        return model

    def at_last_token(self) -> "Model":
        """The language model that predicts only the token after a text."""
        from nntcli.graph.text_graph import at_last_token

        return self._with_graph(at_last_token(self.graph, self.spec))

    def ending_at(self, layer: str) -> "Model":
        return self._with_graph(self.graph.ending_at(layer))

    def without_outputs(self) -> "Model":
        """Its steps only fill the caches of incremental inference."""
        return self._with_graph(replace(self.graph, outputs=[]))

    @cached_property
    def front_and_back(self) -> "tuple[Model, Model] | None":
        """With `cache_features`: the model's frozen front, and the rest."""
        if not (self.mode is Mode.TRAIN and self.spec.model.cache_features):
            return None
        if not (graphs := cut_at_features(self.graph)):
            cause = "'cache_features' needs frozen layers at the start of the model"
            hint = "Set `freeze_before`, and have no dropout or augmentation among those layers."
            raise self.spec.model_section.error("cache_features", cause, hint)
        return self._with_graph(graphs[0]), self._with_graph(graphs[1])

    def _with_graph(self, graph: NetworkGraph) -> "Model":
        model = copy(self)
        model.graph, model.ports, model._for_other_labels = graph, self.ports, {}
        return model

    @property
    def has_adapters(self) -> bool:
        return any(node.has_adapters for node in self.graph.nodes.values())

    @property
    def batch_norms(self) -> list[LayerNode]:
        """The batch norm layers that use a batch's statistics in training."""
        nodes = self.graph.nodes.values()
        return [n for n in nodes if isinstance(n.layer, BatchNormalization) and n.keys.trainable]

    def step(self, mode: Mode, batch: int, piece: int = 0) -> Step:
        step = lower(self.graph, mode, batch, self.optimizer.apply_gradient, piece)
        if mode is Mode.TRAIN:
            return self.optimizer.with_bookkeeping(step, scales_loss(self.graph))
        return step

    def plan(self, mode: Mode, batch: int) -> MemoryPlan:
        """The plan of one step, without a memory budget."""
        return plan_memory(
            self.step(mode, batch), self.threads, self.spec.model.memory_optimization
        )

    @property
    def lasting_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(view.tensor for view in self.lasting_views))

    @property
    def lasting_views(self) -> list[View]:
        optimizer, weights = self.optimizer, self.graph.weights
        views = [view for weight in weights for view in weight.views]
        views += [weight.squares for weight in weights if weight.squares]
        views += [cache for node in self.graph.nodes.values() for cache in node.caches.values()]
        views += [view for pair in self.graph.class_weights.values() for view in pair if view]
        views += [v for each in self.graph.augmentations.values() for v in each.palette or ()]
        views += [view for pair in self.graph.token_means.values() for view in pair]
        views += [
            *optimizer.moments,
            *optimizer.copies,
            *optimizer.controls,
            *CONTROLS,
        ]
        return views

    def checkpoint(self, values_of: Callable[[View], Values], with_state: bool) -> Checkpoint:
        weights = self.graph.weights
        checkpoint = Checkpoint(
            {weight.name: values_of(weight.view) for weight in weights},
            bin_dtypes={
                weight.name: weight.bin_dtype
                for weight in weights
                if weight.bin_dtype is not FLOAT32
            },
        )
        if not with_state:
            return checkpoint
        moments, masters = (
            {view.tensor.name: values_of(view) for view in views}
            for views in (self.optimizer.moments, self.optimizer.copies)
        )
        return replace(checkpoint, optimizer=self.optimizer.name, moments=moments, masters=masters)

    def outline(self, with_state: bool = False) -> Checkpoint:
        """A checkpoint that has the tensors' names, shapes and saved types, but no values."""

        def values_of(view: View) -> Values:
            dtype = view.tensor.dtype
            return Values(view.shape, FLOAT32 if dtype in FROZEN_DTYPES else dtype)

        return self.checkpoint(values_of, with_state)

    @property
    def output_ports(self) -> list[Port]:
        return output_ports(self.graph, self.spec)

    @cached_property
    def ports(self) -> Ports:
        """Without a loss, a data file's labels are taken to be shaped like the outputs."""
        labels = self._label_ports
        if not labels or (self.mode is Mode.INFER and self.spec.model.loss != "none"):
            labels = self.output_ports
        shares_label = len(labels) > 1 and len(self.spec.model.label_layers) == 1
        inputs, tokenizer = input_ports(self.graph), self.spec.model.tokenizer
        return Ports(inputs, labels, shares_label, tokenizer, self.threads)

    @cached_property
    def _label_ports(self) -> list[Port]:
        return label_ports(self.graph, self.spec)
