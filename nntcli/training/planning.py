"""Plans all the steps of a run together, within its budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from nntcli import system
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.memory.allowance import Need
from nntcli.memory.manager import PoolLayout
from nntcli.memory.plan import RunPlan
from nntcli.ops.dividing import ceil_div, round_up
from nntcli.ops.dtypes import DType
from nntcli.training.data_needs import usual_decoding_needs
from nntcli.training.footprint import (
    LATE_BYTES,
    LATE_TENSOR_BYTES,
    NOISE_BYTES,
    PythonHost,
    is_large,
    packing_bytes,
    plain_peak_bytes,
    search_bytes,
    uncertain_bytes,
    unopened_bytes,
)
from nntcli.training.frozen import expected_in_own_file
from nntcli.training.jobs import Choice, Job, PlanOptions, PlanSummary, kernels_of_run
from nntcli.training.model import Model
from nntcli.wording import size_text

if TYPE_CHECKING:
    from nntcli.training.search import Search

T = TypeVar("T")

MIB = 2**20
DOUBTFUL_SHARE = 0.8
"""If the search took more than this share of the smallest budget, it is tried with that budget."""
SMALL_SHORTFALL = 3 * MIB


def usual_jobs(model: Model, batch: int) -> list[Job]:
    """A full batch in the model's own mode, and one for validation if it has any."""
    front, main = model.front_and_back or (None, model)
    jobs = [Job(main, model.mode, batch, loads_pieces=True)]
    if model.mode is Mode.TRAIN:
        # Sets need steps of their own only if their labels have different forms.
        scoring = dict.fromkeys(map(main.for_set, model.spec.scored_sets))
        jobs += [Job(each, Mode.EVALUATE, batch, loads_pieces=True) for each in scoring]
    if model.text_lengths:
        from nntcli.training.text_jobs import usual_text_jobs  # other runs need none of it

        of_texts = usual_text_jobs(model, batch)
        return jobs + of_texts if front else of_texts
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
        summary = self.decide(lambda summary: summary)
        return Choice(self.plan_for(summary), summary)

    def decide(self, use: Callable[[PlanSummary], T]) -> T:
        """Finds the plan that the model's keys ask for, and refuses a budget that cannot be met.

        `use` is called in the process that has the plan, which may be a child.
        """
        keys, batch = self.model.spec.model, self.jobs[0].batch
        budget = keys.memory_budget
        if not budget and keys.fsu:
            return self.in_child(lambda: use(self.plan_with(PlanOptions(batch, 0)).summary))
        if not budget:
            return use(self.plain.summary)

        def use_if_it_fits() -> list[T]:
            summary = self._best_within(budget)
            system.release_free_memory()
            peaks = summary.peak, summary.search_peak, summary.measured_search_peak
            return [use(summary)] if max(peaks) <= budget else []

        # Reading the model and its data may already have taken more than running it will.
        if (taken := system.peak_resident_bytes()) <= budget:
            if not is_large(self.model) and self.plain.summary.peak <= budget:
                return use(self.plain.summary)
            if results := self.in_child(use_if_it_fits):
                return results[0]
        raise unmet(self.model, max(self.smallest_budget, taken + NOISE_BYTES))

    def in_child(self, work: Callable[[], T]) -> T:
        """For work on plans, since Python would keep the memory of their ops."""
        if not is_large(self.model):
            _ = self.plain  # made here, so that the children need not each make it
        return system.run_in_child(work)

    def plan_for(self, summary: PlanSummary) -> RunPlan:
        return self.plan_with(summary.options).run if summary.options else self.plain.run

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
        return Choice(run, PlanSummary(plain_peak_bytes(self.model, run), kernels_of_run(run)))

    def plan_with(self, options: PlanOptions) -> Choice:
        return self._search.plan_with(options)

    def best_within(self, budget: int) -> PlanSummary:
        """The quickest that fits, or else the smallest."""
        return self.in_child(lambda: self._best_within(budget))

    def _best_within(self, budget: int) -> PlanSummary:
        summary = self.plain.summary
        # With very many ops, the search itself would take more than is allowed, or than it saves.
        is_too_large = search_bytes(self.model, self.plain.run.steps) > (budget or summary.peak)
        if summary.peak > budget and not is_too_large:
            summary = self._search.best_within(budget)
        return summary._replace(measured_search_peak=system.peak_resident_bytes())

    @cached_property
    def smallest_budget(self) -> int:
        """In whole MiB. It is enough to decode the model's pictures or text too."""
        decoding = map(budget_for, usual_decoding_needs(self.model))
        return max([self.smallest_running_budget, *decoding])

    @cached_property
    def smallest_running_budget(self) -> int:
        summary, searching, without_search = self.in_child(self._search_for_smallest)
        margin = uncertain_bytes(self.model)
        without_search = round_up(without_search + margin, MIB)
        least = round_up(max(summary.peak, searching) + margin, MIB)
        # The search has to fit too. Where that is in doubt, it is tried with the budget itself.
        in_doubt = summary.search_peak > DOUBTFUL_SHARE * least
        while in_doubt and least < without_search:
            shortfall = round_up(self._needed_to_search(least) - least, MIB)
            in_doubt = shortfall > 0
            if in_doubt:  # a little more room may end the search sooner, so that it needs less
                least += shortfall if shortfall > SMALL_SHORTFALL else MIB
        return min(least, without_search)

    def _needed_to_search(self, budget: int) -> int:
        """The prediction is the same in every command, so a measurement counts only if larger."""
        summary = self.best_within(budget)
        predicted = summary.search_peak + uncertain_bytes(self.model)
        if summary.measured_search_peak <= predicted:
            return predicted
        return summary.measured_search_peak + unopened_bytes(self.model) + NOISE_BYTES

    def _search_for_smallest(self) -> tuple[PlanSummary, int, int]:
        """Also returns the least that any search takes, and the budget that needs none."""
        searching = search_bytes(self.model, self.plain.run.steps)
        return self._best_within(0), searching, self.plain.summary.peak

    @cached_property
    def _search(self) -> "Search":
        from nntcli.training.search import Search  # a run without a budget needs none of it

        dtypes = expected_in_own_file(self.model) if self.in_own_file is None else self.in_own_file
        return Search(self.jobs, self.plain, dtypes, PythonHost(self.model, self.plain.run))


def measured_peak(model: Model, layout: PoolLayout) -> int:
    """For when the steps are bound but no tensor is touched: Python's part is then known."""
    late = LATE_BYTES + LATE_TENSOR_BYTES * len(layout.lasting) + packing_bytes(model)
    return system.resident_bytes() + late + layout.weights.size + layout.arena.size


def budget_for(need: Need) -> int:
    """The next run measures anew what it holds, and may have more data open by then."""
    return round_up(need.peak + 2 * NOISE_BYTES, MIB)


def unmet(model: Model, least: int) -> InputError:
    advice = (
        " Texts need less with a smaller batch or `input_shape`." if model.text_capacity else ""
    )
    return InputError(
        model.spec.model_section.origin_of("memory_budget"),
        f"a memory budget of {size_text(model.spec.model.memory_budget or 0)} cannot be met",
        f"The smallest that can is {ceil_div(least, MIB)}MiB.{advice}",
    )
