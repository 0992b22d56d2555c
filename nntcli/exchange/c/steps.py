"""Decides which steps an exported model has, and what each takes from the caller."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from nntcli.data.preparation import Preparation
from nntcli.data.scaling import inverse
from nntcli.data.sources import expected_label_sizes
from nntcli.data.text.batches import Capacity
from nntcli.errors import InputError
from nntcli.exchange.c.arguments import Argument, TakeArguments
from nntcli.graph.lowering import Mode
from nntcli.ops.arguments import BAD_VALUE
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.tensor import Role, View
from nntcli.training.frozen import frozen_weights
from nntcli.training.generator import USUAL_RUNS, position_limit
from nntcli.training.incremental import incremental_models, sequence_axis, states_of
from nntcli.training.instance import INITIALIZE_MASTERS, initializers_of
from nntcli.training.jobs import Job, predicting_sizes
from nntcli.training.model import Model
from nntcli.training.text_jobs import predicting_capacity
from nntcli.training.text_outputs import text_ports

TRAIN, UNDO, START_SEQUENCE = "train", "undo", "start a sequence"
"""Names of entry points."""


class ExportedSteps:
    def __init__(self, model: Model, preparation: Preparation) -> None:
        self.model, self.preparation = model, preparation
        self.trains = model.mode is Mode.TRAIN
        self._predictor = predictor = model.for_predicting()
        self.frozen = set(frozen_weights(model))
        """The names of the weights that no step changes."""
        self.max_positions = _sequence_length(predictor)
        self._sequence_models = _sequence_models(predictor, self.max_positions)
        self._text_predictor = _text_predictor(predictor, bool(self._sequence_models))
        self.inputs = self._inputs_of(predictor, is_padded=bool(self._text_predictor))
        self.outputs = self._outputs_of(self._text_predictor or predictor)
        self._loss_labels = self._labels_of_losses() if self.trains else []
        self.labels = list({label.pool: label for label in self._loss_labels}.values())

    @cached_property
    def jobs(self) -> dict[str, Job]:
        """By entry point. The first is the one that planning favours."""
        jobs = {TRAIN: self._training_job()} if self.trains else {}
        return jobs | self.predictions | self.sequence_runs

    @property
    def first_job(self) -> Job:
        return next(iter(self.jobs.values()))

    @cached_property
    def predictions(self) -> dict[str, Job]:
        model = self._text_predictor or self._predictor
        sizes = [1] if model.spec.model.tokenizer else predicting_sizes(model)  # a text is a batch
        passes = {n: TakeArguments(n, self.inputs, outputs=self.outputs) for n in sizes}
        return {f"predict {n}": Job(model, Mode.INFER, n, True, passes[n]) for n in sizes}

    @cached_property
    def sequence_runs(self) -> dict[str, Job]:
        """From the longest to that of one position. Only the last has an output."""
        jobs = {}
        for length, model in sorted(self._sequence_models.items(), reverse=True):
            outputs = self._outputs_of(model) if length == 1 else []
            last_pass = TakeArguments(1, self._inputs_of(model), outputs=outputs)
            jobs[f"continue {length}"] = Job(model, Mode.INFER, 1, last_pass=last_pass)
        return jobs

    @property
    def sequence_lengths(self) -> list[int]:
        return sorted(self._sequence_models, reverse=True)

    @property
    def position_arguments(self) -> tuple[Argument, Argument] | None:
        """The input and the output for one position, if the model can continue a sequence."""
        if model := self._sequence_models.get(1):
            return self._inputs_of(model)[0], self._outputs_of(model)[0]
        return None

    @property
    def lasting_views(self) -> list[View]:
        """Without the `caches`."""
        return [*self.model.lasting_views, *(copy for _, copy in self._backups), BAD_VALUE]

    @property
    def caches(self) -> list[View]:
        return _caches_of(self._sequence_models[1]) if self._sequence_models else []

    @property
    def between_steps(self) -> dict[str, dict[str, Op]]:
        """The entry points that only set tensors, each with an op for every tensor."""
        states = states_of(self._sequence_models[1]) if self._sequence_models else []
        return {
            INITIALIZE_MASTERS: initializers_of(self.model, self.frozen)[INITIALIZE_MASTERS],
            UNDO: {view.tensor.name: assign(view, copy) for view, copy in self._backups},
            START_SEQUENCE: {view.tensor.name: assign(view, 0.0) for view in states},
        }

    @cached_property
    def _backups(self) -> list[tuple[View, View]]:
        """Of what the forward pass changes, such as batch norm's statistics."""
        graph = self.model.graph
        changed = (w for w in graph.weights if not w.is_trained and w.name not in self.frozen)
        views = map(graph.in_training, changed)
        return [(view, view.like(f"{view.tensor.name}:backup", Role.CONTROL)) for view in views]

    def _training_job(self) -> Job:
        batch = self.model.spec.model.batch_size
        model = self.model.for_labels([label.size_in_step for label in self._loss_labels])
        last_pass = TakeArguments(batch, self.inputs, self._loss_labels, backups=self._backups)
        # Padding changes nothing before it in a model that can continue a sequence. So its texts
        # need no packing, and a budget may split their batch.
        if not self._text_predictor or self._sequence_models:
            return Job(model, Mode.TRAIN, batch, True, last_pass)
        tokens = batch * self.inputs[0].size
        packed = model.for_texts(Capacity(tokens, batch, tokens))
        return Job(packed, Mode.TRAIN, 1, last_pass=last_pass)

    def _inputs_of(self, model: Model, is_padded: bool = False) -> list[Argument]:
        pairs = zip(model.ports.inputs, self.preparation.affines(model.ports), strict=True)
        return [
            Argument("input", number, port, affine, is_padded=is_padded)
            for number, (port, affine) in enumerate(pairs)
        ]

    def _outputs_of(self, model: Model) -> list[Argument]:
        ports = model.output_ports
        pairs = zip(ports, map(inverse, self.preparation.label_affines(ports)), strict=True)
        outputs = [Argument("output", number, *pair) for number, pair in enumerate(pairs)]
        if not model.text_capacity:
            return outputs
        # For a short text, the step has more rows than the caller.
        ports = text_ports(model, longest=self.inputs[0].size)
        return [
            output._replace(port=port, is_padded=not model.graph.is_pooled(port.layer))
            for output, port in zip(outputs, ports, strict=True)
        ]

    def _labels_of_losses(self) -> list[Argument]:
        """They are one-hot, as in a raw record, unless that would take a row for each token."""
        ports, data = self.model.ports, self.model.spec.data.get("train_set")
        sizes: Sequence[int] = expected_label_sizes(data, ports.labels)
        affines, labels = self.preparation.label_affines(ports.labels), []
        for number, (port, size, affine) in enumerate(
            zip(ports.labels, sizes, affines, strict=True)
        ):
            is_compact = bool(self._text_predictor) or port.are_class_numbers(size)
            has_class_numbers = port.is_per_token and port.takes_integers and is_compact
            own_number = 0 if ports.shares_label else number
            label = Argument("label", own_number, port, affine, has_class_numbers)
            # The loss then rounds as it does in a run on the training set.
            if data and port.takes_integers and port.are_class_numbers(size):
                label = label._replace(becomes_class_numbers=not has_class_numbers)
            labels.append(label)
        return labels


def _text_predictor(model: Model, continues: bool) -> Model | None:
    """For one text that may end early. A language model scores only the token after it.

    A model whose layers cannot take such a text is exported like any other on token numbers.
    """
    if model.spec.model.tokenizer and model.ports.vocabulary:
        with suppress(InputError):
            if continues and model.ports.predicts_tokens:
                model = model.at_last_token()
            return model.for_texts(predicting_capacity(model.ports.inputs[0].shape.size, 1))
    return None


def _sequence_length(model: Model) -> int:
    length = model.ports.inputs[0].shape[sequence_axis(model) - 1]
    return min(length, position_limit(model) or length)


def _sequence_models(model: Model, capacity: int) -> dict[int, Model]:
    """By the length of a run. Empty unless the model has caches, and never looks ahead."""
    (port, *others), outputs = model.ports.inputs, model.output_ports
    is_sequence = capacity > 1 and port.shape.channels == 1 and not others
    if is_sequence and len(outputs) == 1 and outputs[0].shape[:2] == (1, capacity):
        with suppress(InputError):
            runs = [length for length in USUAL_RUNS if length < capacity]
            models = incremental_models(model, capacity, [1], runs, 1)
            if _caches_of(models[1]):
                return models
    return {}


def _caches_of(model: Model) -> list[View]:
    return [view for node in model.graph.nodes.values() for view in node.caches.values()]
