"""A Session is an Instance together with the data sets that it runs on."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from nntcli.data.dataset import Dataset
from nntcli.data.loader import Batching, Loader
from nntcli.engine import Engine
from nntcli.graph.lowering import Mode
from nntcli.training.instance import BoundStep, Instance
from nntcli.training.jobs import Job
from nntcli.training.model import Model
from nntcli.weights.loading import WeightSource


class Pass(NamedTuple):
    """What it takes to go through one data set: its loader, and a step for each batch size."""

    samples: int
    loader: Loader
    by_size: dict[int, BoundStep]

    def batches(
        self, shuffled_by: tuple[int, int] | None = None, skipped: int = 0
    ) -> Iterator[BoundStep]:
        """Loads each batch, and yields the step that runs it."""
        return (self.by_size[size] for size in self.loader.batches(shuffled_by, skipped))


class Session(Instance):
    def __init__(
        self,
        model: Model,
        engine: Engine,
        data: Mapping[str, tuple[Mode, Dataset]],
        weights: WeightSource | None = None,
        others: Mapping[str, tuple[Model, Dataset]] | None = None,
    ) -> None:
        """Put first the data set that takes the most time, since planning favours it.

        Each of `others` is evaluated by a model of its own, such as a frozen front.
        """
        passes = {name: (model, mode, dataset) for name, (mode, dataset) in data.items()}
        passes |= {name: (own, Mode.EVALUATE, each) for name, (own, each) in (others or {}).items()}
        self.datasets = {name: dataset for name, (_, dataset) in data.items()}
        self._data: dict[str, tuple[Dataset, Batching, list[Job]]] = {}
        for name, (own, mode, dataset) in passes.items():
            avoids_lone_sample = mode is Mode.TRAIN and bool(own.batch_norms)
            batching = Batching(dataset.count, model.spec.model.batch_size, avoids_lone_sample)
            fitted = own.for_labels(dataset.label_sizes)
            own_jobs = [Job(fitted, mode, n, loads_pieces=name in data) for n in batching.sizes]
            self._data[name] = dataset, batching, own_jobs
        jobs = dict.fromkeys(job for *_, own in self._data.values() for job in own)
        super().__init__(engine, list(jobs), weights)

    def prepare(self, name: str, progress: Callable[[str, float], None]) -> None:
        """A hook for `FeatureSession`, which computes the set's cached features here.

        Call it for each set once the weights are loaded, and again if its samples change.
        """

    def _bind_all(self) -> None:
        self.passes: dict[str, Pass] = {}
        for name, (dataset, batching, jobs) in self._data.items():
            loader = Loader(self.engine, dataset, batching)
            steps = {job.batch: self.bind(job, loader.place_of, loader) for job in jobs}
            self.passes[name] = Pass(dataset.count, loader, steps)
