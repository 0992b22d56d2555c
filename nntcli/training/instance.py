"""A model with memory and kernels: all that its steps need, made before the first one runs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from operator import or_
from pathlib import Path

from nntcli import system
from nntcli.data.loader import LOADER_KERNELS
from nntcli.engine import Engine
from nntcli.errors import InputError, RunError
from nntcli.graph.lowering import Mode
from nntcli.kernels.schedule import schedule_of
from nntcli.memory.manager import Manager
from nntcli.memory.plan import MemoryPlan, RunPlan
from nntcli.memory.pool import FilePool, Memory
from nntcli.memory.swap_file import open_swap_file
from nntcli.ops.controls import BAD_INDEX, BAD_TRANSFER
from nntcli.ops.dtypes import BY_NAME
from nntcli.ops.gather import EXACT_HALF_INDICES, EXACT_INDICES
from nntcli.ops.op import Op
from nntcli.ops.tensor import View
from nntcli.runtime.program import Program
from nntcli.training.footprint import NOISE_BYTES, add_to_runtime
from nntcli.training.lasting import ManagedValues
from nntcli.training.model import Model
from nntcli.training.planning import Choice, Job, Planning, measured_peak
from nntcli.weights.checkpoint import Array, Checkpoint, Contents
from nntcli.weights.transfer import Found, find_weights
from nntcli.weights.values import Values
from nntcli.wording import size_text

INEXACT_INDEX_HINTS = {
    EXACT_INDICES: "Indices are float32, which rounds larger ones. Use several smaller tables.",
    EXACT_HALF_INDICES: "If the table is larger, a float16 layer has rounded the index.",
}


class BoundStep:
    """A planned step that is ready to run, and windows on its inputs and results."""

    def __init__(
        self, engine: Engine, plan: MemoryPlan, memory: Memory, place_of: Callable[[int], str]
    ) -> None:
        """`place_of` says where a sample of the batch came from."""
        self.plan, self.memory, self._place_of, step = plan, memory, place_of, plan.step
        self.program = Program(engine, step.ops, memory, plan.workspace)
        self._bad_index, self._bad_transfer = map(memory.array, (BAD_INDEX, BAD_TRANSFER))
        self.size = step.inputs[0].shape[0]
        self.inputs: list[Array] = list(map(memory.array, step.inputs))
        self.labels: list[Array] = list(map(memory.array, step.labels))
        self.outputs: list[Array] = list(map(memory.array, step.outputs))

    def run(self) -> None:
        self.program.run()
        if descriptor := self._bad_transfer[0]:
            files = (pool for pool, _ in self.memory.places.values() if isinstance(pool, FilePool))
            raise next(file.failure for file in files if file.descriptor == descriptor)
        if limit := self._bad_index[0]:
            cause = f"an index that the model receives or works out is not from 0 to {limit - 1}"
            hint = INEXACT_INDEX_HINTS.get(int(limit), "")
            self._bad_index[0] = 0
            raise InputError(self._place_of(self._bad_index[1]), cause, hint)


class Instance:
    def __init__(self, engine: Engine, jobs: Sequence[Job], weights: Path | None = None) -> None:
        """`weights` are loaded, or streamed, for a model that will not be trained."""
        self.model, self._engine = jobs[0].model, engine
        found = Found([], [], [])
        if weights:
            outline = self.model.checkpoint(_outline, with_state=False)
            found = find_weights(
                weights, self.model.spec.model.pretrained, outline, engine.resources
            )
        engine.resources.callback(system.note_peak)
        while not self._set_up(jobs, found.parts):
            continue
        if weights:
            found.read_into(self.checkpoint(with_state=False))

    def _set_up(self, jobs: Sequence[Job], parts: list[Contents]) -> bool:
        """Plans and binds the steps. False if that took more than predicted and the budget is over.

        The prediction is then corrected, so that the next plan fits or the budget is refused.
        """
        run, outcome = self._plan(jobs, parts)
        self._plans, self._absent = dict(zip(jobs, run.plans, strict=True)), run.absent
        self.manager = Manager(run, self._open_swap_file(run))
        self.array = self.manager.weight_pool.array
        self._streamed = reduce(or_, (_streamed(run, part) for part in parts), Memory({}))
        self._engine.require_kernels(kernels_for(self.model, run.plans))
        self._bind_all()
        budget = self.model.spec.model.memory_budget
        if budget and (peak := measured_peak(run)) > budget:
            add_to_runtime(self.model, peak - outcome.peak + NOISE_BYTES)
            return False
        if outcome.aim:
            self._engine.waiting(
                f"To stay within {size_text(outcome.peak)}, a step takes about "
                f"{outcome.slowdown:.1f} times as long; `nntcli plan` shows why."
            )
        return True

    def _bind_all(self) -> None:
        """A subclass binds its steps here, so that their memory counts towards the budget."""

    def bind(self, job: Job, place_of: Callable[[int], str] = "sample {}".format) -> BoundStep:
        plan = self._plans[job]
        return BoundStep(
            self._engine, plan, self.manager.memory_of(plan) | self._streamed, place_of
        )

    def checkpoint(self, with_state: bool) -> Checkpoint:
        return self.model.checkpoint(lambda view: ManagedValues(self.manager, view), with_state)

    def initialize_weights(self, names: Collection[str] | None = None) -> None:
        """Gives the named weights, or all of them, their initial values."""
        weights = self.model.graph.weights
        self._run_once([w.initialize() for w in weights if names is None or w.name in names])

    def initialize_masters(self) -> None:
        """Copies float16 weights to the float32 masters that the optimizer updates."""
        self._run_once(self.model.optimizer.master_initializers)

    def _run_once(self, ops: Sequence[Op]) -> None:
        """Independent ops on lasting tensors, each of which writes all of its output."""
        alone = [op for op in ops if any(view.tensor in self._absent for view in op.views)]
        for group in ([op for op in ops if op not in alone], *([op] for op in alone)):
            reads = [view.tensor for op in group for view in op.reads]
            writes = [view.tensor for op in group for view in op.writes]
            with self.manager.present(reads, writes) as memory:
                Program.alone(self._engine, group, memory).run()

    def _plan(self, jobs: Sequence[Job], parts: list[Contents]) -> Choice:
        places = {name: place for part in parts for name, place in part.places.items()}
        streamable = {n: place.dtype.name for n, place in places.items() if place.dtype.kind == "f"}
        planning = Planning(jobs, {name: BY_NAME[dtype] for name, dtype in streamable.items()})
        choice = planning.choose()
        planning.check_available(choice.outcome.peak)
        return choice

    def _open_swap_file(self, run: RunPlan) -> FilePool | None:
        spec, folder = self.model.spec, self.model.spec.model.fsu_path
        if not (size := run.swap_file_bytes):
            return None
        file = open_swap_file(size, folder, spec.path.parent, self._engine.resources)
        if folder and system.is_in_memory(folder):
            self._engine.waiting(f"{folder} is itself in memory, so swapping there frees none.")
        return file


def kernels_for(model: Model, plans: Iterable[MemoryPlan]) -> set[str]:
    ops = [op for plan in plans for op in plan.step.ops]
    ops += model.initializers if model.mode is Mode.TRAIN else []
    return {*LOADER_KERNELS, *(variant for op in ops for variant in schedule_of(op).variants)}


def _outline(view: View) -> Values:
    return Values(view.shape, view.tensor.dtype)


def _streamed(run: RunPlan, contents: Contents) -> Memory:
    failure = RunError(contents.file.name, "the weights cannot be read", "Did the file change?")
    stored = (stream.stored.tensor for stream in run.absent.values() if stream)
    return FilePool(contents.file, failure).holding(
        {
            tensor: contents.places[tensor.name].start
            for tensor in stored
            if tensor.name in contents.places
        }
    )
