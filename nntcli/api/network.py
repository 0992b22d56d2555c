"""A model and its weights, for Python programs."""

import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike

from nntcli.api.exporting import Lora, export
from nntcli.api.predictor import Predictor
from nntcli.api.private_weights import PrivateWeights
from nntcli.api.records import Batches, RecordFormat, Samples, as_array, with_records, write_records
from nntcli.api.report import plan_report
from nntcli.api.runs import evaluate, load_model, predicting_preparation, start_training
from nntcli.api.weights import check_meaning, read_weights
from nntcli.config.overrides import parse_override
from nntcli.config.source import Notice
from nntcli.data.dataset import open_dataset
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.training.epoch_log import Epoch
from nntcli.training.instance import Instance
from nntcli.training.model import Model
from nntcli.training.options import TrainOptions
from nntcli.training.planning import Job, Planning, usual_jobs
from nntcli.training.scoring import Score
from nntcli.training.start import inherited_preparation, set_first_weights, start_of
from nntcli.weights.checkpoint import Array, Checkpoint
from nntcli.weights.saving import read_preparation
from nntcli.wording import nearest

FileName = str | os.PathLike[str]


class Network:
    """Use it from one thread at a time. `close` frees its threads and files, as dropping it does.

    Between calls its weights wait in a private file, so each call has the whole memory budget.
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
        self._predictor: Predictor | None = None
        self._predictor_process = os.getpid()
        self._running, self._weights = ExitStack(), PrivateWeights()
        weakref.finalize(self, self._running.close)
        self._model = model = self._load(Mode.INFER)
        start = start_of(model, Path(weights) if weights else None)
        with Engine(model.threads, notice) as engine:
            first = Instance(engine, [Job(model, Mode.INFER, 1)])
            set_first_weights(first, start, seed, notice)
            if start.path and not start.fresh:
                check_meaning(model, start.path)
                saved = read_preparation(start.path)
            else:
                saved = inherited_preparation(model, start)
            self._store(first.checkpoint(with_state=False), saved or Preparation())
        self._settings |= {"model.fresh": "", "model.pretrained": ""}

    @property
    def classes(self) -> list[str]:
        """Their names, if training knew any."""
        return list(self._preparation.classes)

    def plan(self, mode: str | None = None) -> dict[str, Any]:
        """The figures of `plan --show-memory --json`, for "train" or "infer"."""
        model = self._load(mode)
        planning = Planning(usual_jobs(model, model.spec.model.batch_size))
        return plan_report(planning, planning.choose(), with_limits=True)

    def fit(
        self,
        x: Samples | Batches | Callable[[], Batches] | None = None,
        y: Samples | None = None,
        *,
        validation: tuple[Samples, Samples] | None = None,
        epochs: int | None = None,
        on_epoch: Callable[[Epoch], object] = lambda epoch: None,
        should_stop: Callable[[], object] = lambda: False,
    ) -> list[Epoch]:
        """Train on x and y, on batches of both, or else on the model file's own data.

        A function is asked for new batches in each epoch. `should_stop` is asked after each step.
        """
        self._stop_predicting()
        given: Any = x if y is None else [(x, y)]
        data = {
            "train_set": given() if callable(given) else given,
            "valid_set": None if validation is None else [validation],
        }
        history = []
        with self._weights.named_copy() as weights, ExitStack() as stack:
            model = self._load_with(Mode.TRAIN, data, weights.parent, epochs)
            options = TrainOptions(self._seed, weights=weights)
            run = start_training(model, options, self._listener, stack, should_stop)
            for epoch in run.trainer.epochs():
                history.append(epoch)
                on_epoch(epoch)
                if callable(given) and not run.trainer.is_finished:
                    _renew(model, given())
                    run.session.prepare("train_set", self._listener.progress)
            run.trainer.load_result()
            self._store(run.session.checkpoint(with_state=False), run.preparation)
        return history

    def evaluate(self, x: Samples | None = None, y: Samples | None = None) -> Score:
        """On x and y, or else as `eval` does."""
        self._stop_predicting()
        data = {"test_set": None if x is None else [(x, y)]}
        with self._weights.named_copy() as weights:
            model = self._load_with(Mode.EVALUATE, data, weights.parent)
            scores = evaluate(model, weights, self._seed, self._listener).scores
        return next(iter(scores.values()))

    def predict(self, *inputs: ArrayLike) -> Any:
        """An array N:C:H:W, or a list of them if the model has several outputs."""
        # An inherited predictor has lost its threads, and would write to the parent's swap file.
        if not self._predictor or self._predictor_process != os.getpid():
            self._stop_predicting()
            self._predictor, self._predictor_process = self._new_predictor(), os.getpid()
        outputs = self._predictor.predict([*map(as_array, inputs)])
        return outputs[0] if len(outputs) == 1 else outputs

    def get_weights(self) -> dict[str, Array]:
        """Copies, named and shaped as in a safetensors file."""
        return {name: array.copy() for name, array in self._read().arrays().items()}

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Some or all of them."""
        self._stop_predicting()
        checkpoint = self._read()
        arrays = checkpoint.arrays()
        for name, values in weights.items():
            if (array := arrays.get(name)) is None:
                raise InputError(
                    "", f"there is no weight '{name}'", nearest(name, checkpoint.weights)
                )
            if (shape := as_array(values).shape) != array.shape:
                raise InputError("", f"'{name}' has the shape {array.shape}, not {shape}")
            array[...] = values
        self._store(checkpoint, self._preparation)

    def export(self, path: FileName, lora: Lora = "keep") -> None:
        """As the command does, so this also saves the weights."""
        with self._weights.named_copy() as weights:
            export(self._model, weights, [Path(path)], lora, self._listener.notice)

    def close(self) -> None:
        self._stop_predicting()
        self._weights.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _load(self, mode: str | None, more: Mapping[str, object] | None = None) -> Model:
        settings = {**self._settings, **(more or {})}
        overrides = [parse_override(f"{key}={value}", key) for key, value in settings.items()]
        return load_model(self._path, overrides, mode, self._threads, self._listener.notice)

    def _load_with(
        self, mode: Mode, data: Mapping[str, Any], folder: Path, epochs: int | None = None
    ) -> Model:
        """With those batches as its sets, where any are given. They are written to `folder`."""
        model = self._load(mode, {"model.epochs": epochs} if epochs is not None else None)
        if not (given := {name: batches for name, batches in data.items() if batches is not None}):
            return model
        paths = {name: folder / f"{name}.dat" for name in given}
        formats = {name: write_records(paths[name], given[name], model.ports) for name in given}
        model.spec = with_records(model.spec, paths, formats)
        return model

    def _read(self) -> Checkpoint:
        with self._weights.named_copy() as weights:
            return read_weights(self._model, weights)

    def _store(self, checkpoint: Checkpoint, preparation: Preparation) -> None:
        self._weights.store(replace(checkpoint, preparation=preparation.to_json()))
        self._preparation = preparation

    def _new_predictor(self) -> Predictor:
        model, notice = self._model, self._listener.notice
        with self._weights.named_copy() as weights:
            preparation = predicting_preparation(model, weights, notice)
            engine = self._running.enter_context(Engine(model.threads, notice))
            return Predictor(model, engine, weights, preparation)

    def _stop_predicting(self) -> None:
        self._predictor = None
        self._running.close()


def _renew(model: Model, batches: Batches) -> None:
    data = model.spec.data["train_set"]
    before = data.keys.path.stat().st_size
    assert data.own_dtype
    form = RecordFormat(data.own_dtype, data.own_sizes)
    write_records(data.keys.path, batches, model.ports, form)
    if data.keys.path.stat().st_size != before:
        raise InputError("", "each epoch must have as many samples as the first")
    with ExitStack() as files:
        open_dataset(data, model.ports, files)  # checks them
