"""A model with memory, kernels and data: everything that its steps need, made before the first."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nntcli.data.dataset import Dataset
from nntcli.data.loader import LOADER_KERNELS, Loader, batch_sizes
from nntcli.formats.checkpoint import Array, Checkpoint
from nntcli.graph.lowering import Mode
from nntcli.memory.manager import Manager
from nntcli.memory.plan import MemoryPlan
from nntcli.runtime.engine import Engine
from nntcli.runtime.program import Program
from nntcli.training.model import Model


class Batch(NamedTuple):
    """A step that is ready to run, and where its results will be."""

    size: int
    program: Program
    outputs: list[Array]
    labels: list[Array]


class Pass(NamedTuple):
    """One way through one data set."""

    samples: int
    loader: Loader
    by_size: dict[int, Batch]

    def batches(self, shuffled_by: tuple[int, int] | None = None) -> Iterator[Batch]:
        """Each is loaded, but not yet run."""
        return map(self.by_size.__getitem__, self.loader.batches(shuffled_by))


class Session:
    def __init__(
        self, model: Model, engine: Engine, data: Mapping[str, tuple[Mode, Dataset]]
    ) -> None:
        self.model, self._engine = model, engine
        batch_size = model.spec.model.batch_size
        plans = {
            name: {size: model.plan(mode, size) for size in batch_sizes(dataset.count, batch_size)}
            for name, (mode, dataset) in data.items()
        }
        all_plans = [plan for by_size in plans.values() for plan in by_size.values()]
        engine.load(kernels_for(model, all_plans))
        self._manager = Manager(model.lasting_tensors, all_plans)
        self.array = self._manager.weight_pool.array
        self.passes = {name: self._prepare(data[name][1], plans[name]) for name in data}

    def initialize_weights(self, seed: int) -> None:
        self.array(self.model.controls.clock)[:] = seed, 0
        Program(self._engine, self.model.initializers, self._manager.weight_pool).run()

    def checkpoint(self, with_moments: bool) -> Checkpoint:
        optimizer = self.model.optimizer
        return Checkpoint(
            {weight.name: self.array(weight.view) for weight in self.model.graph.weights},
            optimizer.name,
            {view.tensor.name: self.array(view) for view in optimizer.moments if with_moments},
        )

    def _prepare(self, dataset: Dataset, plans: dict[int, MemoryPlan]) -> Pass:
        loader, batches = Loader(self._engine, dataset, self.model.spec.model.batch_size), {}
        for size, plan in plans.items():
            step, memory = plan.step, self._manager.memory_of(plan)
            loader.feed(step, memory)
            program = Program(self._engine, step.ops, memory, plan.workspace)
            outputs, labels = (
                list(map(memory.array, views)) for views in (step.outputs, step.labels)
            )
            batches[size] = Batch(size, program, outputs, labels)
        return Pass(dataset.count, loader, batches)


def kernels_for(model: Model, plans: Iterable[MemoryPlan]) -> set[str]:
    ops = [op for plan in plans for op in plan.step.ops]
    ops += model.initializers if model.mode is Mode.TRAIN else []
    return {*LOADER_KERNELS, *(op.kernel for op in ops)}
