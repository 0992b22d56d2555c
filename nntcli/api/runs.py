"""Loading a model, and getting it ready to train, to be scored or to predict."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from nntcli.api.weights import preparation_of, saved_preparation, saved_weights, with_adapter_opened
from nntcli.config.load import load_spec
from nntcli.config.overrides import Override
from nntcli.config.source import Notice
from nntcli.config.values import Shape
from nntcli.data.dataset import Dataset
from nntcli.data.listener import Listener
from nntcli.data.ports import Ports
from nntcli.data.preparation import Preparation
from nntcli.data.sets import Inputs, open_inputs, open_sets
from nntcli.data.stored import StoredArray
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.checks import create_nodes
from nntcli.graph.lowering import Mode
from nntcli.layers.preprocessing import InputLayer
from nntcli.system import forget_children, usable_cpus
from nntcli.training.balancing import balance_classes
from nntcli.training.data_budget import opening_data, reserve_data_memory, reserve_name_memory
from nntcli.training.data_needs import paths_of
from nntcli.training.features import FeatureSession
from nntcli.training.metrics import Metrics, Requirement
from nntcli.training.model import Model
from nntcli.training.palettes import palette_values
from nntcli.training.scoring import Score, check_scored, score_with_progress
from nntcli.training.session import Session
from nntcli.training.start import Start, TrainOptions, check_sets
from nntcli.training.trainer import Trainer
from nntcli.weights.loading import WeightSource
from nntcli.weights.store import WeightStore

MAX_THREADS = 1024


def load_model(
    path: Path, overrides: Iterable[Override], mode: str | None, threads: int | None, notice: Notice
) -> Model:
    if mode not in (None, *Mode):
        raise InputError("mode", f"'{mode}' is not one of: {', '.join(Mode)}")
    if threads is not None and not 0 < threads <= MAX_THREADS:
        raise InputError("threads", f"{threads} is not from 1 to {MAX_THREADS}")
    forget_children()  # so that a Python program's earlier runs do not count towards this peak
    spec = load_spec(path, overrides, notice, check_layers=create_nodes)
    model = Model(spec, Mode(mode) if mode else None, threads or usable_cpus())
    reserve_name_memory(model, paths_of(model, spec.data))
    return model


class Training(NamedTuple):
    session: Session
    trainer: Trainer
    preparation: Preparation
    requirements: list[Requirement]


def start_training(
    model: Model,
    options: TrainOptions,
    listener: Listener,
    stack: ExitStack,
    should_stop: Callable[[], object],
    required: Sequence[str] = (),
    is_timed: bool = False,
) -> Training:
    """Does all that comes before the first step. See training/start.py."""
    check_sets(model.spec, listener.notice)
    weights = with_adapter_opened(options.weights, model, listener.notice, is_new_run=True)
    options = options._replace(weights=weights)
    with opening_data(model, paths_of(model, model.spec.data)):
        start = Start(model, options, listener.notice, stack)
        sets = start.open_data(listener, stack)
        check_scored(model.ports, sets.by_name)
    reserve_data_memory(model, sets.preparation)
    metrics = Metrics(model, sets.preparation, list(sets.by_name))
    requirements = list(map(metrics.requirement, required))
    data = {
        name: (Mode.TRAIN if name == "train_set" else Mode.EVALUATE, dataset)
        for name, dataset in sets.by_name.items()
    }
    engine = stack.enter_context(
        Engine(model.threads, listener.notice, is_timed, listener.progress)
    )
    session_class = FeatureSession if model.front_and_back else Session
    session = session_class(model, engine, data, start.weights)
    balance_classes(session, sets.by_name["train_set"])
    for view, values in palette_values(model, sets.preparation):
        session.array(view)[:] = values
    trainer = Trainer(session, start, listener.notice, should_stop)
    for name in data:
        session.prepare(name, listener.progress)
    return Training(session, trainer, sets.preparation, requirements)


class Evaluation(NamedTuple):
    scores: dict[str, Score]  # first the test set's, or else the validation set's
    weights: Path | None
    preparation: Preparation
    requirements: list[Requirement]
    sets: dict[str, Dataset]  # their files are closed


def evaluate(
    model: Model,
    weights: Path | WeightStore | None,
    seed: int,
    listener: Listener,
    required: Sequence[str] = (),
) -> Evaluation:
    if not (scored := model.spec.scored_sets):
        hint = "Add a test_set section with a 'path', or use --set test_set.path=FILE."
        raise InputError(model.spec.path, "there is no test or validation set", hint)
    paths = paths_of(model, [name if name in model.spec.data else "train_set" for name in scored])
    with ExitStack() as stack:
        with ExitStack() as opening:
            # The budget comes first, since the weights' header holds the data's names too.
            opening.enter_context(opening_data(model, paths))
            source = saved_weights(model, weights, listener.notice)
            if further_paths := _preparation_sources(model, source):
                opening.enter_context(opening_data(model, paths + further_paths))
            saved = saved_preparation(source)
            metrics = Metrics(model, saved or Preparation(), scored)
            requirements = list(map(metrics.requirement, required))
            names = list(dict.fromkeys([scored[-1], *(each.metric.set for each in requirements)]))
            sets = open_sets(model.spec, model.ports, names, saved, seed, listener, stack)
            check_scored(model.ports, sets.by_name)
        reserve_data_memory(model, sets.preparation)
        engine = stack.enter_context(
            Engine(model.threads, listener.notice, progress=listener.progress)
        )
        data = {name: (Mode.EVALUATE, sets.by_name[name]) for name in names}
        session = Session(model, engine, data, source)
        scores = {name: score_with_progress(session, name, listener.progress) for name in names}
    path = source.store.path if source else None
    return Evaluation(scores, path, sets.preparation, requirements, sets.by_name)


def open_samples(
    model: Model,
    paths: Sequence[Path],
    weights: WeightSource | None,
    listener: Listener,
    files: ExitStack,
) -> tuple[Model, Inputs]:
    def resize(arrays: Sequence[StoredArray]) -> Ports:
        nonlocal model
        model = _sized_for(model, arrays, listener.notice)
        return model.ports

    labelled = _preparation_sources(model, weights)
    with opening_data(model, labelled, paths or paths_of(model, ["test_set"])):
        saved = saved_preparation(weights)
        inputs = open_inputs(paths, model.spec, model.ports, saved, listener, files, resize)
    reserve_data_memory(model, inputs.preparation)
    return model, inputs


def expect_texts(model: Model, seed: int, listener: Listener) -> None:
    """If the model's data is text, makes its `usual_jobs` those that a run on that data has."""
    if model.spec.model.tokenizer:
        from nntcli.training.text_jobs import measure_texts  # other runs need none of it

        model.text_lengths = measure_texts(model, seed, listener)
    if model.text_lengths:
        reserve_data_memory(model, Preparation())


def predicting_preparation(model: Model, weights: WeightSource, notice: Notice) -> Preparation:
    """For weights that have none saved, the training set is read, within the budget."""
    if not (preparation := saved_preparation(weights)):
        with opening_data(model, paths_of(model, ["train_set"])):
            preparation = preparation_of(model, None, notice)
    reserve_data_memory(model, preparation)
    return preparation


def _preparation_sources(model: Model, weights: WeightSource | None) -> list[Path]:
    """The files that must be read to work out the preparation, if the weights have none saved."""
    # A saved one is not parsed yet, since its names may not fit in the budget.
    if weights and weights.store.has_preparation:
        return []
    return paths_of(model, ["train_set"])


def _sized_for(model: Model, arrays: Sequence[StoredArray], notice: Notice) -> Model:
    """Pictures and sequences may have other sizes than in training, if the weights allow it."""
    shapes = {
        port.layer: Shape.of(array.shape)
        for array, port in zip(arrays, model.ports.inputs, strict=True)
        if 1 <= len(array.shape) <= 3 and array.size != port.shape.size
    }
    if not shapes:
        return model
    try:
        resized = model.resized(shapes)
    except InputError:
        layers = (node.layer for node in model.graph.inputs)
        if any(isinstance(layer, InputLayer) and layer.fixed_shape for layer in layers):
            raise
        return model  # the samples are then refused for not fitting the model as written
    notice("; ".join(f"[{name}] is planned for {shape}" for name, shape in shapes.items()) + ".")
    return resized
