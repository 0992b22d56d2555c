"""Searches for the quickest plan within a budget, among splits of the batch and sizes of slices.

For each of those, `memory.budget.Fitter` decides what to recompute and what to swap.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from nntcli import system
from nntcli.graph.lowering import can_split
from nntcli.graph.passes.piecewise_inputs import load_in_pieces
from nntcli.kernels.schedule import estimated_seconds
from nntcli.memory.budget import Fitter
from nntcli.memory.plan import RunPlan
from nntcli.memory.slicing import SlicedStep, slice_weights
from nntcli.memory.swapping import Absent, Stream
from nntcli.ops.dividing import ceil_div
from nntcli.ops.dtypes import DType
from nntcli.ops.step import Step
from nntcli.ops.tensor import SMALLEST_SLICE, Role, Tensor, View, new_tensor
from nntcli.training.footprint import (
    peak_bytes,
    runtime_bytes,
    search_bytes,
)
from nntcli.training.jobs import Aim, Choice, Job, Outcome, kernels_of_run

MAX_PIECES = 64
SPLIT_HANDICAP = 0.05
"""A split batch rounds differently, so it has to be clearly quicker."""
SLICE_VALUES = [SMALLEST_SLICE * factor for factor in (16, 8, 4, 2, 1)]
"""The sizes of slices of weights that are tried. Smaller ones would take too many ops."""
MAX_SLICES = 1024  # of all weights together, which bounds the time that planning takes


class Search:
    def __init__(
        self, jobs: Sequence[Job], plain: Choice, in_own_file: Mapping[str, DType]
    ) -> None:
        self._jobs, self._plain, self._in_own_file = jobs, plain, in_own_file
        self._model = jobs[0].model

    def aiming_at(self, aim: Aim) -> Choice:
        return self._judged(self._fitter.fit(self._steps(aim), aim.room), aim)

    def best_within(self, budget: int) -> Outcome:
        """The quickest plan that fits, or else the smallest.

        Weights are sliced only if nothing fits otherwise, and ever finer while that helps.
        """
        tried: list[Outcome] = []
        sizes = self._slice_sizes(budget)
        for slice_values in sizes:
            outcome = self._best_split(slice_values, budget, tried, slice_values != sizes[-1])
            if not outcome or outcome.peak <= budget:
                break
            if outcome.peak > min(other.peak for other in tried):
                break
        best = min([self._plain.outcome, *tried], key=partial(self._rank, budget=budget))
        return best._replace(search_peak=system.peak_resident_bytes())

    def _slice_sizes(self, budget: int) -> list[int]:
        """Those worth trying, largest first. If none can fit, that is the smallest."""
        if not self._matrices:
            return [0]
        sizes = [0]
        for size in SLICE_VALUES:
            if 0 < sum(matrix.size // size for matrix in self._large_matrices(size)) <= MAX_SLICES:
                sizes.append(size)
        room = budget - runtime_bytes(self._model, self._plain.run)
        fitting = [size for size in sizes if not budget or self._largest_slice_bytes(size) < room]
        return fitting or sizes[-1:]

    def _best_split(
        self, slice_values: int, budget: int, tried: list[Outcome], has_finer_slices: bool
    ) -> Outcome | None:
        """Halves the pieces of the batch while that helps. All outcomes are added to `tried`."""
        own: list[Outcome] = []
        rank = partial(self._rank, budget=budget)
        pieces = self._piece_sizes()
        if not budget and tried:  # only the size counts, so larger pieces need no second try
            smallest = min(tried, key=rank).aim
            pieces = [piece for piece in pieces if smallest and piece <= smallest.piece]
        for piece in pieces:
            # Each piece and slice has ops of its own, and even trying them must fit the budget.
            limit = budget or min(outcome.peak for outcome in [self._plain.outcome, *tried])
            outcome = self._try(Aim(piece, 0, slice_values), budget, limit)
            if outcome is None:
                break
            own.append(outcome)
            tried.append(outcome)
            if outcome.peak <= budget:
                # With slices, each further piece would read all of them again.
                if slice_values or own[0].slowdown <= 1 + SPLIT_HANDICAP:
                    break
            elif has_finer_slices and self._is_mostly_weights(outcome, slice_values):
                break
            # The first split also has to store the gradients, so the second may still gain.
            is_first_split = piece == ceil_div(self._jobs[0].batch, 2)
            if len(own) > 1 and rank(outcome) >= rank(own[-2]) and not is_first_split:
                break
        return min(own, key=rank, default=None)

    def _piece_sizes(self) -> list[int]:
        job = self._jobs[0]
        sizes = [job.batch]
        if can_split(job.model.graph, job.mode):
            while sizes[-1] > 1 and sizes[-1] * MAX_PIECES > job.batch:
                sizes.append(ceil_div(sizes[-1], 2))
        return sizes

    def _is_mostly_weights(self, outcome: Outcome, slice_values: int) -> bool:
        """If so, finer slices will help more than smaller pieces."""
        tensor_bytes = outcome.peak - runtime_bytes(self._model, self._plain.run)
        return 3 * self._largest_slice_bytes(slice_values) > tensor_bytes

    def _largest_slice_bytes(self, slice_values: int) -> int:
        largest = max(self._matrices, key=lambda matrix: matrix.size)
        return largest.tensor.dtype.bytes_of(slice_values or largest.size)

    def _rank(self, outcome: Outcome, budget: int) -> tuple[int, float]:
        """Less is better: first the bytes over the budget, then the time."""
        slowdown = outcome.slowdown
        if outcome.aim and outcome.aim.piece < self._jobs[0].batch:
            slowdown *= 1 + SPLIT_HANDICAP
        return max(outcome.peak - budget, 0), slowdown

    def _try(self, aim: Aim, budget: int, limit: int) -> Outcome | None:
        """With the most room that the budget leaves. None, if trying would exceed `limit`."""
        model, plain = self._model, self._plain.run
        pieces = ceil_div(self._jobs[0].batch, aim.piece)
        if pieces > 1 and runtime_bytes(model, plain, pieces / 2) > limit:
            return None
        steps = self._steps(aim)
        if aim.slice_values and search_bytes(model, [each.step for each in steps]) > limit:
            return None

        def excess_of(run: RunPlan) -> int:
            return peak_bytes(model, plain, run) - budget

        room, run = self._fitter.find_room(steps, excess_of, budget - runtime_bytes(model, plain))
        return self._judged(run, aim._replace(room=room)).outcome

    def _judged(self, run: RunPlan, aim: Aim) -> Choice:
        time, usual = (estimated_seconds(each.plans[0].step.ops) for each in (run, self._plain.run))
        peak, slowdown = peak_bytes(self._model, self._plain.run, run), time / usual if usual else 1
        return Choice(run, Outcome(peak, kernels_of_run(run), run.swap_file_bytes, slowdown, aim))

    def _steps(self, aim: Aim) -> list[SlicedStep]:
        if aim.piece == self._jobs[0].batch:
            steps = self._plain.run.steps
        else:
            steps = [_split_step(job, aim.piece) for job in self._jobs]
        large = self._large_matrices(aim.slice_values)
        return [slice_weights(step, large, aim.slice_values) for step in steps]

    def _large_matrices(self, slice_values: int) -> list[View]:
        return [matrix for matrix in self._matrices if 0 < 2 * slice_values < matrix.size]

    @cached_property
    def _matrices(self) -> list[View]:
        views = (weight.view for weight in self._model.graph.weights if not weight.is_packed)
        return [view for view in views if len(view.shape) == 2 and view.is_row_major]

    @cached_property
    def _fitter(self) -> Fitter:
        model, lookahead = self._model, self._model.spec.model.fsu_lookahead
        return Fitter(model.lasting_tensors, self._movable, model.threads, lookahead)

    @property
    def _movable(self) -> Absent:
        """Weights that the run does not change stay in their own file, and others may swap.

        Kernels can neither pack nor dequantize what they read, so such weights swap too.
        """
        roles = Role.WEIGHT, Role.OPTIMIZER_STATE
        movable: dict[Tensor, Stream | None] = {
            tensor: None for tensor in self._model.lasting_tensors if tensor.role in roles
        }
        for weight in self._model.graph.weights:
            dtype = self._in_own_file.get(weight.name)
            if dtype and not dtype.is_quantized and not weight.is_packed:
                stored = new_tensor(weight.name, weight.view.shape, Role.SWAPPED, None, dtype)
                movable[weight.view.tensor] = Stream(weight.view, stored)
        return movable


def _split_step(job: Job, piece: int) -> Step:
    step = job.model.step(job.mode, job.batch, piece)
    return load_in_pieces(step, piece) if job.loads_pieces else step
