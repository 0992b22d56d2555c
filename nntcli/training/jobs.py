"""What planning is asked for, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple

from nntcli.graph.lowering import Mode
from nntcli.graph.passes.piecewise_inputs import load_in_pieces
from nntcli.linker import kernels_of
from nntcli.memory.plan import RunPlan
from nntcli.ops.step import Step
from nntcli.training.model import Model

SMALL_BATCHES = (16, 4, 1)


class Job(NamedTuple):
    """A step that a run needs."""

    model: Model
    mode: Mode
    batch: int
    loads_pieces: bool = False  # whether its caller can load a split batch one piece at a time
    last_pass: Callable[[Step], Step] | None = None

    def step(self, piece: int = 0) -> Step:
        """With a `piece`, that many samples at a time go through the whole graph."""
        step = self.model.step(self.mode, self.batch, piece)
        if piece and self.loads_pieces:
            step = load_in_pieces(step, piece)
        return self.last_pass(step) if self.last_pass else step


class PlanOptions(NamedTuple):
    """What the search for a plan within a budget varies. Equal options give an equal plan."""

    piece: int  # the samples that go through the graph together
    room: int  # bytes for the lasting tensors and the arena
    slice_values: int = 0  # weights of over twice that size run in slices; with 0, none do


class PlanSummary(NamedTuple):
    """What a run needs to know of a plan before it has the plan itself."""

    peak: int
    kernels: set[str]
    swap_file_bytes: int = 0
    slowdown: float = 1.0
    options: PlanOptions | None = None  # none for the plain plan
    search_peak: int = 0  # what is predicted to be resident while it is searched for and linked
    measured_search_peak: int = 0  # it counts only where the prediction is too low


class Choice(NamedTuple):
    """A plan, and its summary."""

    run: RunPlan
    summary: PlanSummary


def predicting_sizes(model: Model) -> list[int]:
    """Any number of samples is run as batches of these sizes, largest first."""
    batch = model.spec.model.batch_size
    return [batch, *(size for size in SMALL_BATCHES if size < batch)]


def kernels_of_run(run: RunPlan) -> set[str]:
    return kernels_of(op for step in run.steps for op in step.ops)
