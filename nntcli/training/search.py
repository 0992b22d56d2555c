"""Searches for the quickest plan within a budget, among splits of the batch and sizes of slices.

For each of those, `memory.budget.Fitter` decides what to recompute and what to swap.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Protocol

from nntcli.graph.lowering import can_split
from nntcli.kernels.schedule import estimated_seconds
from nntcli.memory.budget import Fitter
from nntcli.memory.plan import RunPlan
from nntcli.memory.slicing import SlicedStep, slice_weights
from nntcli.memory.swapping import Absent, Stream
from nntcli.ops.dividing import ceil_div
from nntcli.ops.dtypes import DType
from nntcli.ops.gather import Gather
from nntcli.ops.step import Step
from nntcli.ops.tensor import SMALLEST_SLICE, Role, Tensor, View, new_tensor
from nntcli.training.jobs import Choice, Job, PlanOptions, PlanSummary, kernels_of_run

MAX_PIECES = 64
SPLIT_HANDICAP = 0.05
"""A split batch rounds differently, so it has to be clearly quicker."""
SLICE_VALUES = [SMALLEST_SLICE * factor for factor in (16, 8, 4, 2, 1)]
"""The sizes of slices of weights that are tried. Smaller ones would take too many ops."""
MAX_SLICES = 1024  # of all weights together, which bounds the time that planning takes


class Host(Protocol):
    """The process that is to run a plan: Python, or a C program. Sizes are resident bytes."""

    lasting: list[Tensor]
    workspaces: int  # that a plan puts in the arena

    def peak_bytes(self, run: RunPlan) -> int: ...

    def likely_runtime_bytes(self, pieces: int = 0) -> int:
        """All but the tensors, for a plan with that many pieces or else for the plain one."""

    def may_split(self, pieces: int, limit: int) -> bool:
        """Whether the search itself stays within the limit if it tries that."""

    def may_fit(self, steps: list[Step], limit: int) -> bool:
        """The same, once it has the steps."""

    def search_peak_bytes(self, run: RunPlan) -> int:
        """What finding the plan takes, if that counts towards the budget."""


class Search:
    def __init__(
        self, jobs: Sequence[Job], plain: Choice, in_own_file: Mapping[str, DType], host: Host
    ) -> None:
        """`in_own_file` has the types of the tensors that the steps can read from a weight file."""
        self._jobs, self._plain, self._in_own_file = jobs, plain, in_own_file
        self._model, self._batch, self._host = jobs[0].model, jobs[0].batch, host
        self._usual_runtime_bytes = host.likely_runtime_bytes()
        self._latest: Choice | None = None  # it is often the one that is wanted in the end

    def plan_with(self, options: PlanOptions) -> Choice:
        if self._latest and self._latest.summary.options == options:
            return self._latest
        self._latest = None
        return self._judged(self._fitter.fit(self._steps(options), options.room), options)

    def best_within(self, budget: int) -> PlanSummary:
        """The quickest plan that fits, or else the smallest.

        Weights are sliced only if nothing fits otherwise, and ever finer while that helps.
        """
        rank = partial(self._rank, budget=budget)
        tried: list[PlanSummary] = []
        sizes = self._slice_sizes(budget)
        for slice_values in sizes:
            splits = self._try_splits(slice_values, budget, tried, slice_values != sizes[-1])
            tried += splits
            peak = min((summary.peak for summary in splits), default=0)
            if peak <= budget or peak > min(summary.peak for summary in tried):
                break
        best = min([self._plain.summary, *tried], key=rank)
        return best._replace(search_peak=max((each.search_peak for each in tried), default=0))

    def _slice_sizes(self, budget: int) -> list[int]:
        """Those worth trying, largest first. If none can fit, that is the smallest."""
        if not self._matrices:
            return [0]
        sizes = [0]
        for size in SLICE_VALUES:
            if 0 < sum(matrix.size // size for matrix in self._large_matrices(size)) <= MAX_SLICES:
                sizes.append(size)
        room = budget - self._usual_runtime_bytes
        fitting = [size for size in sizes if not budget or self._largest_slice_bytes(size) < room]
        return fitting or sizes[-1:]

    def _try_splits(
        self, slice_values: int, budget: int, earlier: list[PlanSummary], has_finer_slices: bool
    ) -> list[PlanSummary]:
        """Halves the pieces of the batch while that helps. `earlier` had larger slices."""
        summaries: list[PlanSummary] = []
        for piece in self._piece_sizes(budget, earlier):
            # Each piece and slice has ops of its own, and even trying them must fit the budget.
            limit = budget or min(each.peak for each in [self._plain.summary, *earlier, *summaries])
            if not (summary := self._try(PlanOptions(piece, 0, slice_values), budget, limit)):
                break
            summaries.append(summary)
            if summary.peak <= budget:
                # With slices, each further piece would read all of them again.
                is_done = bool(slice_values) or summaries[0].slowdown <= 1 + SPLIT_HANDICAP
            else:
                is_done = has_finer_slices and self._is_mostly_weights(summary, slice_values)
            if is_done or self._has_stopped_improving(summaries, budget):
                break
        return summaries

    def _piece_sizes(self, budget: int, earlier: list[PlanSummary]) -> list[int]:
        job, sizes = self._jobs[0], [self._batch]
        if can_split(job.model.graph, job.mode):
            while sizes[-1] > 1 and sizes[-1] * MAX_PIECES > job.batch:
                sizes.append(ceil_div(sizes[-1], 2))
        if budget or not earlier:
            return sizes
        # Only the size counts, so pieces that were too large before need no second try.
        smallest = min(earlier, key=partial(self._rank, budget=0))
        return [size for size in sizes if size <= self._piece_of(smallest)]

    def _has_stopped_improving(self, summaries: list[PlanSummary], budget: int) -> bool:
        """The first split also has to store the gradients, so the second may still gain."""
        if len(summaries) < 2 or self._piece_of(summaries[-1]) == ceil_div(self._batch, 2):
            return False
        return self._rank(summaries[-1], budget) >= self._rank(summaries[-2], budget)

    def _is_mostly_weights(self, summary: PlanSummary, slice_values: int) -> bool:
        """If so, finer slices will help more than smaller pieces."""
        tensor_bytes = summary.peak - self._usual_runtime_bytes
        return 3 * self._largest_slice_bytes(slice_values) > tensor_bytes

    def _largest_slice_bytes(self, slice_values: int) -> int:
        largest = max(self._matrices, key=lambda matrix: matrix.size)
        return largest.tensor.dtype.bytes_of(slice_values or largest.size)

    def _piece_of(self, summary: PlanSummary) -> int:
        return summary.options.piece if summary.options else self._batch

    def _rank(self, summary: PlanSummary, budget: int) -> tuple[int, float]:
        """Less is better: first the bytes over the budget, then the time."""
        slowdown = summary.slowdown
        if self._piece_of(summary) < self._batch:
            slowdown *= 1 + SPLIT_HANDICAP
        return max(summary.peak - budget, 0), slowdown

    def _try(self, options: PlanOptions, budget: int, limit: int) -> PlanSummary | None:
        """With the most room that the budget leaves. None, if trying would exceed `limit`."""
        host, pieces = self._host, ceil_div(self._batch, options.piece)
        if pieces > 1 and not host.may_split(pieces, limit):
            return None
        self._latest = None
        steps = self._steps(options)
        if options.slice_values and not host.may_fit([each.step for each in steps], limit):
            return None

        def excess_of(run: RunPlan) -> int:
            return host.peak_bytes(run) - budget

        room = budget - host.likely_runtime_bytes(pieces)
        room, run = self._fitter.find_room(steps, excess_of, room)
        self._latest = self._judged(run, options._replace(room=room))
        return self._latest.summary

    def _judged(self, run: RunPlan, options: PlanOptions) -> Choice:
        seconds = estimated_seconds(run.plans[0].step.ops)
        summary = PlanSummary(
            peak=self._host.peak_bytes(run),
            kernels=kernels_of_run(run),
            swap_file_bytes=run.swap_file_bytes,
            slowdown=seconds / self._usual_seconds if self._usual_seconds else 1,
            options=options,
            search_peak=self._host.search_peak_bytes(run),
        )
        return Choice(run, summary)

    @cached_property
    def _usual_seconds(self) -> float:
        return estimated_seconds(self._plain.run.plans[0].step.ops)

    def _steps(self, options: PlanOptions) -> list[SlicedStep]:
        steps = [
            job.step(options.piece) if options.piece < min(job.batch, self._batch) else whole
            for job, whole in zip(self._jobs, self._plain.run.steps, strict=True)
        ]
        large = self._large_matrices(options.slice_values)
        return [slice_weights(step, large, options.slice_values) for step in steps]

    def _large_matrices(self, slice_values: int) -> list[View]:
        return [matrix for matrix in self._matrices if 0 < 2 * slice_values < matrix.size]

    @cached_property
    def _matrices(self) -> list[View]:
        views = (weight.view for weight in self._model.graph.weights if not weight.is_packed)
        return [view for view in views if len(view.shape) == 2 and view.is_row_major]

    @cached_property
    def _fitter(self) -> Fitter:
        lookahead = self._model.spec.model.fsu_lookahead
        return Fitter(self._host.lasting, self._movable, self._host.workspaces, lookahead)

    @property
    def _movable(self) -> Absent:
        """Weights that the run does not change stay in their own file, and others may swap.

        Kernels can neither pack nor dequantize what they read, so weights that need that swap too.
        So does a table that has to be converted, since a lookup then reads only its own rows.
        """
        roles = Role.WEIGHT, Role.OPTIMIZER_STATE
        movable: dict[Tensor, Stream | None] = {
            tensor: None for tensor in self._host.lasting if tensor.role in roles
        }
        for view in (view for weight in self._model.graph.weights for view in weight.views):
            tensor, dtype = view.tensor, self._in_own_file.get(view.tensor.name)
            if not dtype or dtype.is_quantized:
                continue
            if dtype is tensor.dtype or not self._is_only_looked_up(tensor):
                stored = new_tensor(tensor.name, view.shape, Role.SWAPPED, None, dtype)
                movable[tensor] = Stream(view, stored)
        return movable

    def _is_only_looked_up(self, tensor: Tensor) -> bool:
        step = self._plain.run.steps[0]
        readers = [step.ops[position] for position in step.flow.readers[tensor]]
        return bool(readers) and all(isinstance(op, Gather) for op in readers)
