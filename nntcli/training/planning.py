"""Plans all the steps of a run together, within its budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from nntcli import system
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode, can_split
from nntcli.graph.passes.piecewise_inputs import load_in_pieces
from nntcli.kernels.schedule import estimated_seconds
from nntcli.linker import kernels_of
from nntcli.memory.allowance import Need
from nntcli.memory.budget import Fitter
from nntcli.memory.manager import PoolLayout
from nntcli.memory.plan import RunPlan
from nntcli.memory.slicing import SlicedStep, slice_weights
from nntcli.memory.swapping import Absent, Stream
from nntcli.ops.dividing import ceil_div, round_up
from nntcli.ops.dtypes import DType
from nntcli.ops.step import Step
from nntcli.ops.tensor import SMALLEST_SLICE, Role, Tensor, View, new_tensor
from nntcli.training.data_needs import usual_decoding_needs
from nntcli.training.footprint import (
    LATE_BYTES,
    NOISE_BYTES,
    TENSOR_BYTES,
    peak_bytes,
    runtime_bytes,
    search_bytes,
    uncertain_bytes,
)
from nntcli.training.frozen import expected_in_own_file
from nntcli.training.model import Model
from nntcli.wording import size_text

MIB = 2**20
MAX_PIECES = 64
DOUBTFUL_SHARE = 0.8
SPLIT_HANDICAP = 0.05
"""A split batch rounds differently, so it has to be clearly quicker."""
SLICE_VALUES = [SMALLEST_SLICE * factor for factor in (16, 8, 4, 2, 1)]
"""The sizes of slices of weights that are tried. Smaller ones would take too many ops."""
MAX_SLICES = 1024  # of all weights together, which bounds the time that planning takes


class Job(NamedTuple):
    """A step that a run needs."""

    model: Model
    mode: Mode
    batch: int
    loads_pieces: bool = False  # whether its caller can load a split batch one piece at a time


class Aim(NamedTuple):
    """All that is needed to make a plan again."""

    piece: int  # the samples that go through the graph together
    room: int  # bytes for the lasting tensors and the arena
    slice_values: int = 0  # weights of over twice that size run in slices; with 0, none do


class Outcome(NamedTuple):
    """What a run needs to know of a plan before it has the plan itself."""

    peak: int
    kernels: set[str]
    swap_file_bytes: int = 0
    slowdown: float = 1.0
    aim: Aim | None = None  # none for the plain plan
    search_peak: int = 0  # what was resident while it was searched for


class Choice(NamedTuple):
    run: RunPlan
    outcome: Outcome


def usual_jobs(model: Model, batch: int) -> list[Job]:
    """A full batch in the model's own mode, and one for validation if it has any."""
    front, main = model.front_and_back or (None, model)
    jobs = [Job(main, model.mode, batch, loads_pieces=True)]
    if model.mode is Mode.TRAIN:
        # Sets need steps of their own only if their labels have different forms.
        scoring = dict.fromkeys(map(main.for_set, model.spec.scored_sets))
        jobs += [Job(each, Mode.EVALUATE, batch, loads_pieces=True) for each in scoring]
    if front:
        jobs.append(Job(front, Mode.EVALUATE, batch))
    return jobs


@dataclass(frozen=True)
class Planning:
    jobs: Sequence[Job]  # the first is the one that takes most of the time
    in_own_file: Mapping[str, DType] | None = None
    """The weights that the run never changes and that a file holds, with their types there.

    By default, those of a run that is given no --weights.
    """

    @property
    def model(self) -> Model:
        return self.jobs[0].model

    def choose(self) -> Choice:
        outcome = self.decide()
        return Choice(self.plan_for(outcome), outcome)

    def decide(self) -> Outcome:
        """As the model's keys ask. A budget that cannot be met is refused."""
        keys, batch = self.model.spec.model, self.jobs[0].batch
        budget = keys.memory_budget
        if not budget and keys.fsu:
            return system.run_in_child(lambda: self.aiming_at(Aim(batch, 0)).outcome)
        if not budget:
            return self.plain.outcome
        # Reading the model and its data may already have taken more than running it will.
        if (taken := system.peak_resident_bytes()) <= budget:
            outcome = self.best_within(budget)
            if max(outcome.peak, outcome.search_peak) <= budget:
                return outcome
        raise unmet(self.model, max(self.smallest_budget, taken + NOISE_BYTES))

    def plan_for(self, outcome: Outcome) -> RunPlan:
        return self.aiming_at(outcome.aim).run if outcome.aim else self.plain.run

    def check_available(self, peak: int) -> None:
        if peak <= (available := system.available_bytes()):
            return
        cause = f"it needs {size_text(peak)}, but only {size_text(available)} is available"
        if (least := self.smallest_budget) <= available:
            # Some is left to the page cache, and to other programs.
            hint = f"Try --memory-budget {max(least, available * 4 // 5) // MIB}MiB."
        else:
            hint = f"Even the smallest --memory-budget is {least // MIB}MiB; try a smaller batch."
        raise InputError(self.model.spec.path, cause, hint)

    @cached_property
    def plain(self) -> Choice:
        plans = [job.model.plan(job.mode, job.batch) for job in self.jobs]
        run = RunPlan(plans, self.model.lasting_tensors)
        return Choice(run, Outcome(peak_bytes(self.model, run), _kernels_of(run)))

    def aiming_at(self, aim: Aim) -> Choice:
        return self._judged(self._fitter.fit(self._steps(aim), aim.room), aim)

    def best_within(self, budget: int) -> Outcome:
        """The quickest that fits, or else the smallest."""
        if self.plain.outcome.peak <= budget:
            return self.plain.outcome
        # With very many ops, the search itself would take more than is allowed, or than it saves.
        if search_bytes(self.model, self.plain.run.steps) > (budget or self.plain.outcome.peak):
            return self.plain.outcome
        # Python would keep the memory of the plans that lose.
        return system.run_in_child(lambda: self._search(budget))

    @cached_property
    def smallest_budget(self) -> int:
        """In whole MiB. It is enough to decode the model's pictures too."""
        decoding = map(budget_for, usual_decoding_needs(self.model))
        return max([self.smallest_running_budget, *decoding])

    @cached_property
    def smallest_running_budget(self) -> int:
        margin = uncertain_bytes(self.model)
        without_search = round_up(self.plain.outcome.peak + margin, MIB)
        outcome = self.best_within(0)
        least = round_up(
            max(outcome.peak, search_bytes(self.model, self.plain.run.steps)) + margin, MIB
        )
        # The search has to fit too. Where that is in doubt, it is tried with the budget itself.
        in_doubt = outcome.search_peak > DOUBTFUL_SHARE * least
        while in_doubt and least < without_search:
            needed = round_up(self.best_within(least).search_peak + NOISE_BYTES, MIB)
            in_doubt, least = needed > least, max(needed, least)
        return min(least, without_search)

    def _search(self, budget: int) -> Outcome:
        """Weights are sliced only if nothing fits otherwise, and ever finer while that helps."""
        tried: list[Outcome] = []
        for slice_values in self._slice_sizes(budget):
            outcome = self._best_split(slice_values, budget, tried)
            if not outcome or outcome.peak <= budget:
                break
            if outcome.peak > min(other.peak for other in tried):
                break
        best = min([self.plain.outcome, *tried], key=partial(self._rank, budget=budget))
        return best._replace(search_peak=system.peak_resident_bytes())

    def _slice_sizes(self, budget: int) -> list[int]:
        """Those worth trying, largest first. If none can fit, that is the smallest."""
        if not self._matrices:
            return [0]
        largest = max(self._matrices, key=lambda matrix: matrix.size)
        sizes = [0]
        for size in SLICE_VALUES:
            if 0 < sum(matrix.size // size for matrix in self._large_matrices(size)) <= MAX_SLICES:
                sizes.append(size)
        room = budget - runtime_bytes(self.model, self.plain.run)
        bytes_of = largest.tensor.dtype.bytes_of
        fitting = [size for size in sizes if not budget or bytes_of(size or largest.size) < room]
        return fitting or sizes[-1:]

    def _best_split(self, slice_values: int, budget: int, tried: list[Outcome]) -> Outcome | None:
        """Halves the pieces of the batch while that helps. All outcomes are added to `tried`."""
        job, rank = self.jobs[0], partial(self._rank, budget=budget)
        own: list[Outcome] = []
        piece = job.batch
        while True:
            # Each piece and slice has ops of its own, and even trying them must fit the budget.
            limit = budget or min(outcome.peak for outcome in [self.plain.outcome, *tried])
            outcome = self._try(Aim(piece, 0, slice_values), budget, limit)
            if outcome is None:
                break
            own.append(outcome)
            tried.append(outcome)
            # The first split also has to store the gradients, so the second may still gain.
            is_gaining = len(own) <= 2 or rank(own[-1]) < rank(own[-2])
            # Each piece would read every slice again, which cannot be quicker.
            is_quick = slice_values or own[0].slowdown <= 1 + SPLIT_HANDICAP
            is_settled = outcome.peak <= budget and is_quick
            may_split = piece > 1 and job.batch < piece * MAX_PIECES
            if is_settled or not (
                is_gaining and may_split and can_split(job.model.graph, job.mode)
            ):
                break
            piece = ceil_div(piece, 2)
        return min(own, key=rank, default=None)

    def _rank(self, outcome: Outcome, budget: int) -> tuple[int, float]:
        """Less is better: first the bytes over the budget, then the time."""
        slowdown = outcome.slowdown
        if outcome.aim and outcome.aim.piece < self.jobs[0].batch:
            slowdown *= 1 + SPLIT_HANDICAP
        return max(outcome.peak - budget, 0), slowdown

    def _try(self, aim: Aim, budget: int, limit: int) -> Outcome | None:
        """With the most room that the budget leaves. None, if trying would exceed `limit`."""
        model, plain = self.model, self.plain.run
        pieces = ceil_div(self.jobs[0].batch, aim.piece)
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
        time, usual = (estimated_seconds(each.plans[0].step.ops) for each in (run, self.plain.run))
        peak, slowdown = peak_bytes(self.model, self.plain.run, run), time / usual if usual else 1
        return Choice(run, Outcome(peak, _kernels_of(run), run.swap_file_bytes, slowdown, aim))

    def _steps(self, aim: Aim) -> list[SlicedStep]:
        if aim.piece == self.jobs[0].batch:
            steps = self.plain.run.steps
        else:
            steps = [_split_step(job, aim.piece) for job in self.jobs]
        large = self._large_matrices(aim.slice_values)
        return [slice_weights(step, large, aim.slice_values) for step in steps]

    def _large_matrices(self, slice_values: int) -> list[View]:
        return [matrix for matrix in self._matrices if 0 < 2 * slice_values < matrix.size]

    @cached_property
    def _matrices(self) -> list[View]:
        views = (weight.view for weight in self.model.graph.weights)
        return [view for view in views if len(view.shape) == 2 and view.is_row_major]

    @cached_property
    def _fitter(self) -> Fitter:
        model, lookahead = self.model, self.model.spec.model.fsu_lookahead
        return Fitter(model.lasting_tensors, self._movable, model.threads, lookahead)

    @property
    def _movable(self) -> Absent:
        """Weights that the run does not change stay in their own file, and others may swap."""
        roles = Role.WEIGHT, Role.OPTIMIZER_STATE
        movable: dict[Tensor, Stream | None] = {
            tensor: None for tensor in self.model.lasting_tensors if tensor.role in roles
        }
        dtypes = expected_in_own_file(self.model) if self.in_own_file is None else self.in_own_file
        for weight in self.model.graph.weights:
            if dtype := dtypes.get(weight.name):
                stored = new_tensor(weight.name, weight.view.shape, Role.SWAPPED, None, dtype)
                movable[weight.view.tensor] = Stream(weight.view, stored)
        return movable


def _split_step(job: Job, piece: int) -> Step:
    step = job.model.step(job.mode, job.batch, piece)
    return load_in_pieces(step, piece) if job.loads_pieces else step


def _kernels_of(run: RunPlan) -> set[str]:
    return kernels_of(op for step in run.steps for op in step.ops)


def measured_peak(layout: PoolLayout) -> int:
    """For when the steps are bound but no tensor is touched: Python's part is then known."""
    late = LATE_BYTES + TENSOR_BYTES * len(layout.lasting)
    return system.resident_bytes() + late + layout.weights.size + layout.arena.size


def budget_for(need: Need) -> int:
    """The next run measures anew what it holds, and may have more data open by then."""
    return round_up(need.peak + 2 * NOISE_BYTES, MIB)


def unmet(model: Model, least: int) -> InputError:
    return InputError(
        model.spec.model_section.origin_of("memory_budget"),
        f"a memory budget of {size_text(model.spec.model.memory_budget or 0)} cannot be met",
        f"The smallest that can is {ceil_div(least, MIB)}MiB.",
    )
