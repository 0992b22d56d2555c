"""A Session is an Instance together with the data sets that it runs on."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from nntcli.data.dataset import Dataset
from nntcli.data.loader import Batching, FixedLoader, Loader, ShuffledBy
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
    step_for: Callable[[int], BoundStep]  # a batch of that many samples

    def batches(self, shuffled_by: ShuffledBy = None, skipped: int = 0) -> Iterator[BoundStep]:
        """Loads each batch, and yields the step that runs it."""
        return map(self.step_for, self.loader.batches(shuffled_by, skipped))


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
        self.datasets = {name: dataset for name, (_, dataset) in data.items()}
        passes = {
            name: (model.for_labels(dataset.label_sizes), mode, dataset)
            for name, (mode, dataset) in data.items()
        }
        for name, (own, dataset) in (others or {}).items():
            passes[name] = own.for_labels(dataset.label_sizes), Mode.EVALUATE, dataset
        batch_size = model.spec.model.batch_size
        of_texts = _text_jobs(passes, batch_size)
        self._data: dict[str, tuple[Dataset, Batching | None, list[Job]]] = {}
        for name, (own, mode, dataset) in passes.items():
            if name in of_texts:
                self._data[name] = dataset, None, [of_texts[name]]
                continue
            avoids_lone_sample = mode is Mode.TRAIN and bool(own.batch_norms)
            batching = Batching(dataset.count, batch_size, avoids_lone_sample)
            own_jobs = [Job(own, mode, n, loads_pieces=name in data) for n in batching.sizes]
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
            if batching:
                loader = FixedLoader(self.engine, dataset, batching)
                steps = {job.batch: self.bind(job, loader.place_of, loader) for job in jobs}
                self.passes[name] = Pass(dataset.count, loader, steps, steps.__getitem__)
            else:
                self.passes[name] = self._text_pass(dataset, *jobs)

    def _text_pass(self, dataset: Dataset, job: Job) -> Pass:
        from nntcli.data.text.loader import TextLoader

        assert job.model.text_capacity
        loader = TextLoader(self.engine, dataset, job.model.text_capacity)
        step = self.bind(job, loader.place_of, loader)
        return Pass(dataset.count, loader, {step.size: step}, step.with_texts)


def _text_jobs(passes: Mapping[str, tuple[Model, Mode, Dataset]], batch: int) -> dict[str, Job]:
    """The job of each pass over texts."""
    if not any(dataset.texts for *_, dataset in passes.values()):
        return {}
    from nntcli.data.text.batches import Lengths  # other runs need none of it
    from nntcli.training.text_jobs import text_jobs

    sets = {
        name: (model, mode, Lengths.of(dataset))
        for name, (model, mode, dataset) in passes.items()
        if dataset.texts
    }
    return text_jobs(sets, batch)
