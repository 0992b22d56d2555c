"""A model with memory, kernels and data: everything that its steps need, made before the first."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from nntcli.data.dataset import Dataset
from nntcli.data.loader import LOADER_KERNELS, Loader, batch_sizes
from nntcli.errors import InputError
from nntcli.formats.checkpoint import Array
from nntcli.graph.lowering import Mode
from nntcli.memory.manager import Manager
from nntcli.memory.plan import MemoryPlan
from nntcli.ops.controls import BAD_INDEX, CLOCK
from nntcli.runtime.engine import Engine
from nntcli.runtime.program import Program
from nntcli.training.model import Model


class BoundStep:
    """A planned step that is ready to run, and windows on its inputs and results."""

    def __init__(
        self, engine: Engine, manager: Manager, plan: MemoryPlan, place_of: Callable[[int], str]
    ) -> None:
        """`place_of` says where a sample of the batch came from."""
        self.plan = plan
        step, self.memory, self._place_of = plan.step, manager.memory_of(plan), place_of
        self.program = Program(engine, step.ops, self.memory, plan.workspace)
        self._bad_index = self.memory.array(BAD_INDEX)
        self.size = step.inputs[0].shape[0]
        self.inputs: list[Array] = list(map(self.memory.array, step.inputs))
        self.labels: list[Array] = list(map(self.memory.array, step.labels))
        self.outputs: list[Array] = list(map(self.memory.array, step.outputs))

    def run(self) -> None:
        self.program.run()
        if limit := self._bad_index[0]:
            cause = f"an index that the model works out is not from 0 to {limit - 1}"
            self._bad_index[0] = 0
            raise InputError(self._place_of(self._bad_index[1]), cause)


class Pass(NamedTuple):
    """One way through one data set."""

    samples: int
    loader: Loader
    by_size: dict[int, BoundStep]

    def batches(self, shuffled_by: tuple[int, int] | None = None) -> Iterator[BoundStep]:
        """Each is loaded, but not yet run."""
        return map(self.by_size.__getitem__, self.loader.batches(shuffled_by))


class Session:
    def __init__(
        self, model: Model, engine: Engine, data: Mapping[str, tuple[Mode, Dataset]]
    ) -> None:
        self.model, self._engine = model, engine
        batch_size = model.spec.model.batch_size
        plans = {
            name: [model.plan(mode, size) for size in batch_sizes(dataset.count, batch_size)]
            for name, (mode, dataset) in data.items()
        }
        all_plans = [plan for each in plans.values() for plan in each]
        engine.load(kernels_for(model, all_plans))
        self._manager = Manager(model.lasting_tensors, all_plans)
        self.array = self._manager.weight_pool.array
        self.checkpoint = partial(model.checkpoint, self._manager.weight_pool)
        self.passes = {name: self._prepare(data[name][1], plans[name]) for name in data}

    def initialize_weights(self, seed: int) -> None:
        self.array(CLOCK)[:] = seed, 0
        Program.alone(self._engine, self.model.initializers, self._manager.weight_pool).run()

    def _prepare(self, dataset: Dataset, plans: list[MemoryPlan]) -> Pass:
        loader, steps = Loader(self._engine, dataset, self.model.spec.model.batch_size), {}
        for plan in plans:
            step = BoundStep(self._engine, self._manager, plan, loader.place_of)
            loader.feed(plan.step, step.memory)
            steps[step.size] = step
        return Pass(dataset.count, loader, steps)


def kernels_for(model: Model, plans: Iterable[MemoryPlan]) -> set[str]:
    ops = [op for plan in plans for op in plan.step.ops]
    ops += model.initializers if model.mode is Mode.TRAIN else []
    return {*LOADER_KERNELS, *(variant for op in ops for variant in op.variants)}
