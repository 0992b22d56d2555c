"""Plans an exported model's steps for a C program, and links them."""

from collections.abc import Collection
from typing import NamedTuple

from nntcli.compiler import build_executable
from nntcli.exchange.c.steps import ExportedSteps
from nntcli.executable.format import Executable, Location, Pool, PoolKind
from nntcli.executable.image import BUFFER_BYTES
from nntcli.kernels.cache import KernelCache
from nntcli.memory.manager import PoolLayout
from nntcli.memory.plan import RunPlan, plan_memory
from nntcli.memory.pool import side_by_side, total_bytes
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.step import Step
from nntcli.ops.swap import Transfer
from nntcli.training.jobs import Choice, PlanOptions, PlanSummary
from nntcli.training.search import Search

PROGRAM_BYTES = 2 << 20  # the C library, and a small program around the model
STACK_BYTES = 96 << 10  # what a thread uses of its stack

# For estimates. The linked object is measured, and planned again if it is larger.
USUAL_CODE_BYTES = 400 << 10
OP_BYTES, TRANSFER_BYTES, TENSOR_BYTES = 750, 200, 400


class Linked(NamedTuple):
    executable: Executable
    layout: PoolLayout
    caches: Pool
    caches_offset: int  # in the arena, which they share with all steps but the sequence's


def program_bytes(steps: ExportedSteps) -> int:
    """What a budget leaves to the program itself: with a batch, one prediction and the stacks."""
    batch = steps.model.spec.model.batch_size if steps.trains else 1
    values = batch * sum(argument.size for argument in steps.inputs + steps.labels)
    values += sum(argument.size for argument in (*steps.outputs, *(steps.position_arguments or ())))
    return PROGRAM_BYTES + FLOAT32.bytes_of(values) + STACK_BYTES * steps.model.threads


class ObjectPlanning:
    """It is also the `Host` of its own search. Exporting does not count towards the budget."""

    workspaces = 0  # `net_open` takes them, since only it knows the number of threads

    def __init__(self, steps: ExportedSteps) -> None:
        self._steps, self._keys = steps, steps.model.spec.model
        self.lasting = list(dict.fromkeys(view.tensor for view in steps.lasting_views))
        self.other_bytes = program_bytes(steps) + USUAL_CODE_BYTES + BUFFER_BYTES
        """All that does not depend on the plan."""
        self.other_bytes += TENSOR_BYTES * len(self.lasting)
        reuses = self._keys.memory_optimization
        plans = [plan_memory(job.step(), self.workspaces, reuses) for job in steps.jobs.values()]
        self._plain = RunPlan(plans, self.lasting)

    def choose(self) -> Choice | None:
        """The quickest plan that is expected to fit the budget, if there is one."""
        budget, (plain, search) = self._keys.memory_budget, self._start_search()
        if not budget and self._keys.fsu:
            return search.plan_with(PlanOptions(self._steps.first_job.batch, 0))
        if not budget or plain.summary.peak <= budget:
            return plain
        if self.other_bytes > budget:
            return None
        best = search.best_within(budget)
        return search.plan_with(best.options) if best.options and best.peak <= budget else None

    def smallest(self) -> Choice:
        """It is the same whatever the budget, so a refusal can promise its size."""
        plain, search = self._start_search()
        options = search.best_within(0).options
        return search.plan_with(options) if options else plain

    def _start_search(self) -> tuple[Choice, Search]:
        plain = Choice(self._plain, PlanSummary(self.peak_bytes(self._plain), set()))
        frozen = (w for w in self._steps.model.graph.weights if w.name in self._steps.frozen)
        in_own_file = {view.tensor.name: view.tensor.dtype for w in frozen for view in w.views}
        return plain, Search(list(self._steps.jobs.values()), plain, in_own_file, self)

    def link(self, run: RunPlan, kernels: KernelCache) -> Linked:
        steps = self._steps
        layout = PoolLayout(run, _in_weight_file([tensor.name for tensor in run.absent]))
        offsets = side_by_side(view.tensor for view in steps.caches)
        caches = Pool("caches", PoolKind.MEMORY, total_bytes(offsets))
        layout.lasting |= {tensor.name: Location(caches, at) for tensor, at in offsets.items()}
        for argument in (*steps.inputs, *steps.labels, *steps.outputs):
            layout.lasting[argument.pool.name] = Location(argument.pool, 0)
        names, views = list(steps.jobs), steps.lasting_views
        executable = build_executable(run, layout, names, steps.between_steps, views, kernels)
        return Linked(executable, layout, caches, self._caches_offset(run))

    def peak_bytes(self, run: RunPlan) -> int:
        caches = total_bytes(view.tensor for view in self._steps.caches)
        arena = max(run.arena_bytes, self._caches_offset(run) + caches)
        return self._runtime_bytes(run) + total_bytes(run.resident) + arena

    def likely_runtime_bytes(self, pieces: int = 0) -> int:
        first_ops = len(self._plain.steps[0].ops)
        more_calls = 2 * first_ops * (max(pieces - 1, 0) * OP_BYTES + pieces * TRANSFER_BYTES)
        return self._runtime_bytes(self._plain) + more_calls

    def may_split(self, pieces: int, limit: int) -> bool:
        return self.likely_runtime_bytes(pieces) <= limit

    def may_fit(self, steps: list[Step], limit: int) -> bool:
        return True

    def search_peak_bytes(self, run: RunPlan) -> int:
        return 0

    def _runtime_bytes(self, run: RunPlan) -> int:
        """The object holds the calls of every step, and an instance a copy of the longest."""
        calls = [
            sum(TRANSFER_BYTES if isinstance(op, Transfer) else OP_BYTES for op in step.ops)
            for step in run.steps
        ]
        workspace = max(4 * plan.workspace.shape[1] for plan in run.plans)
        return self.other_bytes + sum(calls) + max(calls) + self._steps.model.threads * workspace

    def _caches_offset(self, run: RunPlan) -> int:
        """After the arena of the sequence's steps, and what saving needs of it."""
        if count := len(self._steps.sequence_runs):
            return RunPlan(run.plans[-count:], run.lasting, run.absent, run.sliced).arena_bytes
        return 0


def _in_weight_file(names: Collection[str]) -> dict[str, Location]:
    """Each tensor is a pool of its own, since only `net_open` learns where in the file it is."""
    return {name: Location(Pool(name, PoolKind.FILE), 0) for name in names}
