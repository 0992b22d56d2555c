"""A model and its weights, for Python programs."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from numpy.typing import ArrayLike

from nntcli.api.exporting import Format, Lora, ObjectOptions, export
from nntcli.api.predictor import Predictor
from nntcli.api.records import (
    Batches,
    Samples,
    as_array,
    replace_train_set,
    with_own_sets,
    write_set,
)
from nntcli.api.report import plan_report
from nntcli.api.runs import (
    evaluate,
    expect_texts,
    load_model,
    predicting_preparation,
    start_training,
)
from nntcli.api.text_records import are_texts
from nntcli.api.weights import check_meaning, with_adapter_opened
from nntcli.config.overrides import parse_override
from nntcli.config.source import Notice
from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.engine import Engine
from nntcli.errors import InputError, RunError
from nntcli.graph.lowering import Mode
from nntcli.training.epoch_log import Epoch
from nntcli.training.frozen import dtypes_of, in_own_file
from nntcli.training.instance import Instance
from nntcli.training.jobs import Job
from nntcli.training.model import Model
from nntcli.training.planning import Planning, usual_jobs
from nntcli.training.scoring import Score
from nntcli.training.start import (
    TrainOptions,
    first_weights,
    fresh_layers_of,
    inherited_preparation,
    initialize_fresh,
)
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.loading import find_weights
from nntcli.weights.saving import save_temporary
from nntcli.weights.store import WeightStore
from nntcli.weights.values import Array, ArrayValues
from nntcli.wording import nearest

if TYPE_CHECKING:
    from nntcli.api.generating import Generation, Generations
    from nntcli.api.prompts import Chat
    from nntcli.api.text_predictor import TextPredictor

AnyPredictor = TypeVar("AnyPredictor", Predictor, "TextPredictor")
FileName = str | os.PathLike[str]


class Network:
    """Use it from one thread at a time. `close` frees its threads and files, as dropping it does.

    Between calls its weights are in a temporary file, so each call has the whole memory budget.
    A forked child gets a network of its own, with the weights as they were at the fork.
    """

    def __init__(
        self,
        path: FileName,
        weights: FileName | None = None,
        *,
        settings: Mapping[str, object] | None = None,
        seed: int = 0,
        threads: int | None = None,
        notice: Notice = lambda message: None,
    ) -> None:
        """Without `weights`, it starts as `train` would. `settings` are those of `--set`."""
        self._path, self._settings = Path(path).absolute(), dict(settings or {})
        self._seed, self._threads, self._listener = seed, threads, Listener(notice)
        self._predictor: Instance | None = None
        self._generations: Generations | None = None
        self._predictor_process = os.getpid()
        self._running = ExitStack()
        weakref.finalize(self, self._running.close)
        self._store: WeightStore | None = None
        self._model = model = self._load_model(Mode.INFER)

        fresh_layers = fresh_layers_of(model, has_weights=bool(weights))
        weights_path = Path(weights) if weights else None
        given = with_adapter_opened(weights_path, model, notice, is_new_run=True)
        source = first_weights(model, given, fresh_layers)
        if source and not fresh_layers:
            check_meaning(model, source.store)
            preparation = source.store.preparation
        else:
            preparation = inherited_preparation(model, source, fresh_layers)
        with Engine(model.threads, notice) as engine:
            instance = Instance(engine, [Job(model, Mode.INFER, 1)], source)
            initialize_fresh(instance, source, seed, notice)
            self._keep(instance.checkpoint(with_state=False), preparation or Preparation())
        # Later calls start from the weights that the network has then.
        self._settings |= {"model.pretrained": ""}

    @classmethod
    def from_pretrained(
        cls,
        source: FileName,
        path: FileName = "model.yaml",
        input_shape: Sequence[int] | None = None,
        **options: Any,
    ) -> Self:
        """Writes the model file as `import` does, and opens it. `options` are the constructor's."""
        from nntcli.api.importing import import_model

        shape = Shape.of(input_shape) if input_shape else None
        notice = options.get("notice", lambda message: None)
        model = import_model(os.fspath(source), Path(path), {}, shape, notice)
        return cls(path, model.spec.save_path, **options)

    @property
    def classes(self) -> list[str]:
        """The names of the classes, if the training data had any."""
        return list(self._preparation.classes)

    def plan(self, mode: str | None = None) -> dict[str, Any]:
        """The figures of `plan --show-memory --json`, for "train" or "infer"."""
        model = self._load_model(mode)
        expect_texts(model, self._seed, self._listener)
        frozen = in_own_file(model, find_weights(self._weights, model.outline()))
        planning = Planning(usual_jobs(model, model.spec.model.batch_size), dtypes_of(frozen))
        return plan_report(planning, planning.choose(), with_limits=True)

    def fit(
        self,
        x: Samples | Batches | Callable[[], Batches] | None = None,
        y: Samples | None = None,
        *,
        validation: tuple[Samples, Samples | None] | Samples | None = None,
        epochs: int | None = None,
        on_epoch: Callable[[Epoch], object] = lambda epoch: None,
        should_stop: Callable[[], object] = lambda: False,
    ) -> list[Epoch]:
        """Train on x and y, on batches of both, or else on the model file's own data.

        A function is asked for new batches in each epoch. `should_stop` is asked after each step.
        """
        self._stop_predicting()
        given: Any = x if y is None and not are_texts(x) else [(x, y)]
        if are_texts(validation):  # the texts of a language model need no labels
            validation = validation, None
        data = {
            "train_set": given() if callable(given) else given,
            "valid_set": None if validation is None else [validation],
        }
        history = []
        with _scratch_folder() as folder, ExitStack() as stack:
            options = TrainOptions(self._seed, weights=self._weights)
            model = self._load_with_data(Mode.TRAIN, data, folder, epochs)
            run = start_training(model, options, self._listener, stack, should_stop)
            for epoch in run.trainer.epochs():
                history.append(epoch)
                on_epoch(epoch)
                if callable(given) and not run.trainer.is_finished:
                    replace_train_set(model, given())
                    run.session.prepare("train_set", self._listener.progress)
            run.trainer.load_result()
            self._keep(run.session.checkpoint(with_state=False), run.preparation)
        return history

    def evaluate(self, x: Samples | None = None, y: Samples | None = None) -> Score:
        """On x and y, or else on the set that `eval` uses."""
        self._stop_predicting()
        data = {"test_set": None if x is None else [(x, y)]}
        with _scratch_folder() as folder:
            model = self._load_with_data(Mode.EVALUATE, data, folder)
            scores = evaluate(model, self._weights, self._seed, self._listener).scores
        return next(iter(scores.values()))

    def predict(self, *inputs: Samples | FileName | Sequence[FileName]) -> Any:
        """An array N:C:H:W, or a list of them if the model has several outputs.

        A model with a tokenizer takes strings as texts, and any other as the names of files.
        """
        if not self._model.spec.model.tokenizer and (paths := _paths_in(inputs)):
            from nntcli.api.file_predictor import predict_files

            self._stop_predicting()
            weights = find_weights(self._weights, self._model.outline())
            outputs = predict_files(self._load_model(Mode.INFER), paths, weights, self._listener)
        elif len(inputs) == 1 and (isinstance(inputs[0], str) or are_texts(inputs[0])):
            from nntcli.api.text_predictor import TextPredictor

            texts = [inputs[0]] if isinstance(inputs[0], str) else inputs[0]
            outputs = self._predictor_of(TextPredictor).predict(texts)
        else:
            outputs = self._predictor_of(Predictor).predict([*map(as_array, inputs)])
        return outputs[0] if len(outputs) == 1 else outputs

    def generate(
        self,
        prompt: "str | Chat | Iterable[int]",
        count: int,
        *,
        system: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> "Generation":
        """Continues a text, a chat or token numbers by up to `count` tokens."""
        from nntcli.api.generating import Generations
        from nntcli.training.sampling import Sampling

        sampling, weights = Sampling(temperature, top_p, seed), self._weights
        if not self._generations or self._predictor_process != os.getpid():
            self._stop_predicting()
            generations = Generations(self._model, weights, self._listener.notice)
            self._running.callback(generations.close)
            self._generations, self._predictor_process = generations, os.getpid()
        return self._generations.start(prompt, system, count, sampling, owner=self)

    def get_weights(self) -> dict[str, Array]:
        """Copies, named and shaped as in a safetensors file."""
        return self._reader().arrays()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces some or all of them."""
        self._stop_predicting()
        checkpoint = self._reader()
        for name, values in weights.items():
            if (old := checkpoint.weights.get(name)) is None:
                hint = nearest(name, checkpoint.weights)
                raise InputError("", f"there is no weight '{name}'", hint)
            if (array := as_array(values)).shape != old.shape:
                raise InputError("", f"'{name}' has the shape {old.shape}, not {array.shape}")
            rounded = old.dtype.decode(old.dtype.encode(array))
            checkpoint.weights[name] = ArrayValues(rounded)
        self._keep(checkpoint, self._preparation)

    def export(
        self,
        path: FileName,
        lora: Lora = "keep",
        unrounded: bool = False,
        format: Format | None = None,
        target: str | None = None,
        mode: str | None = None,
    ) -> None:
        """As the command does. With `unrounded`, this also saves the weights without any loss."""
        paths, for_object = [Path(path)], ObjectOptions(target, mode, self._seed)
        export(
            self._model, self._weights, paths, lora, self._listener, unrounded, format, for_object
        )

    def close(self) -> None:
        self._stop_predicting()
        self._store = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _load_model(self, mode: str | None, more: Mapping[str, object] | None = None) -> Model:
        settings = {**self._settings, **(more or {})}
        overrides = [parse_override(f"{key}={value}", key) for key, value in settings.items()]
        return load_model(self._path, overrides, mode, self._threads, self._listener.notice)

    def _load_with_data(
        self, mode: Mode, data: Mapping[str, Any], folder: Path, epochs: int | None = None
    ) -> Model:
        """The given batches are written to `folder`, and replace the sets of those names."""
        model = self._load_model(mode, {"model.epochs": epochs} if epochs is not None else None)
        if not (given := {name: batches for name, batches in data.items() if batches is not None}):
            return model
        sets = {
            name: write_set(model, name, given[name], folder, self._preparation) for name in given
        }
        model.spec = with_own_sets(model.spec, sets)
        return model

    @property
    def _weights(self) -> WeightStore:
        if not self._store:
            raise InputError("", "this network has been closed")
        return self._store

    def _reader(self) -> Checkpoint:
        outline = self._model.outline()
        return find_weights(self._weights, outline).reader(outline)

    def _keep(self, checkpoint: Checkpoint, preparation: Preparation) -> None:
        """Makes those the network's weights. If that fails, it keeps the old ones.

        They go to a new file, since a forked process may still be using the old one.
        """
        checkpoint = replace(checkpoint, preparation=preparation.to_json())
        self._store = save_temporary(checkpoint, Progress())
        self._preparation = preparation

    def _predictor_of(self, kind: type[AnyPredictor]) -> AnyPredictor:
        # An inherited predictor has lost its threads, and would write to the parent's swap file.
        if isinstance(self._predictor, kind) and self._predictor_process == os.getpid():
            return self._predictor
        self._stop_predicting()
        model, notice = self._model, self._listener.notice
        weights = find_weights(self._weights, model.outline())
        preparation = predicting_preparation(model, weights, notice)
        engine = self._running.enter_context(Engine(model.threads, notice))
        self._predictor = predictor = kind(model, engine, weights, preparation)
        self._predictor_process = os.getpid()
        return predictor

    def _stop_predicting(self) -> None:
        self._predictor = self._generations = None
        self._running.close()


def _paths_in(inputs: Iterable[object]) -> list[Path]:
    """The files that the inputs name, alone or in lists; or none if anything else is among them."""
    paths = []
    for given in inputs:
        for name in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(name, str | os.PathLike):
                return []
            paths.append(Path(name))
    return paths


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a forked child exits."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="nntcli-"))
    except OSError as error:
        cause = f"cannot make a temporary folder: {error.strerror}"
        raise RunError("", cause, "Set TMPDIR to a folder with room.") from None
    owner = os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)
