"""What a run will keep resident, worked out from its plans."""

import json
import sys
from collections import Counter
from dataclasses import is_dataclass
from typing import NamedTuple

from nntcli import system
from nntcli.kernels.schedule import schedule_of
from nntcli.memory.plan import RunPlan
from nntcli.memory.pool import aligned, total_bytes
from nntcli.ops.op import Op, Phase
from nntcli.ops.scan import Scan
from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapOut, Transfer
from nntcli.ops.tensor import Role
from nntcli.training.model import Model

# Upper bounds, measured with CPython 3.11 and NumPy 2 on x86-64.
STARTUP_BYTES = 73 << 19  # Python and the libraries
YAML_BYTES = 3 << 18
RICH_BYTES = 9 << 18  # on a terminal
LAYER_BYTES = 8 << 10
WEIGHT_BYTES = 3 << 10  # with its entry in the header of a weight file
RUNNING_BYTES = 11 << 18  # kernels, their schedules, and buffers for checking data and saving
LATE_BYTES = 1 << 20  # the part of that which is taken only once the steps are ready
READER_BYTES = 1 << 20  # the libraries for data other than raw records
OPENED_BYTES = READER_BYTES + (1 << 20)  # the part of both that is taken once the data is open
OP_BYTES = 5100
LINKED_OP_BYTES = 2000  # the part of that which is its call in the executable
TRANSFER_BYTES = 400  # the same for a SwapIn or SwapOut
RECEIVING_BYTES = 1 << 20  # to receive an executable, with its kernels, from a child process
SEARCH_OP_BYTES = 6 << 10  # while a plan within a budget is searched for
CHILD_BYTES = 8 << 20  # the pages that a searching child copies, and the code that it imports
CHILD_PLAIN_OP_BYTES = 1300  # that child holds the plan without a budget too
CHILD_FITTED_OP_BYTES, CHILD_TRANSFER_BYTES = 8 << 10, 2500  # for each op of the plan that it makes
COARSE_PAGES = 3  # that are only partly used, where there are such
CALL_BYTES = 400
TENSOR_BYTES = 2400  # to initialize, save and load a lasting one
LATE_TENSOR_BYTES = 500  # the part of that which is taken only once the steps are ready
PACKING_BYTES = 3 << 19  # the code that rounds and packs weights
SLICE_VALUE_BYTES = 20  # for all the copies of the slice that is being packed
SCALE_BYTES = 16  # for each output of the weight that is being quantized
THREAD_BYTES = 48 << 10
CLASS_BYTES = 80  # its tallies in two sets, or its name
JSON_VALUE_BYTES, JSON_LETTER_BYTES = 60, 5  # for all the copies while it is saved or read

LARGE_MODEL_LAYERS = 128
LARGE_MODEL_BYTES = 32 << 20
"""Of weights. A child takes less than that, so it fits wherever the plan without a budget does."""

NOISE_BYTES = 1 << 20
"""How much a measurement may differ from one run to the next."""

PARTS = {
    Role.WEIGHT: "weights",
    Role.OPTIMIZER_STATE: "optimizer_state",
    Role.ACTIVATION: "activations",
    Role.CACHE: "activations",
    Role.DERIVATIVE: "gradients",
    Role.GRADIENT: "gradients",
    Role.WORKSPACE: "workspace",
    Role.PLACEHOLDER: "data_buffers",
    Role.CONTROL: "runtime",
}


class Footprint(NamedTuple):
    """At the op where most is alive. What nothing holds of the arena then counts as workspace."""

    runtime: int
    weights: int = 0
    optimizer_state: int = 0
    activations: int = 0
    gradients: int = 0
    workspace: int = 0
    data_buffers: int = 0


def is_large(model: Model) -> bool:
    """If so, its ops take much of a budget, and a run within one leaves them all to a child."""
    size = total_bytes(weight.view.tensor for weight in model.graph.weights)
    return len(model.graph.nodes) >= LARGE_MODEL_LAYERS and size >= LARGE_MODEL_BYTES


def plain_peak_bytes(model: Model, plain: RunPlan) -> int:
    """Of a run that makes and links its plan itself."""
    return runtime_bytes(model, plain) + total_bytes(plain.resident) + plain.arena_bytes


class PythonHost:
    """The `Host` of a run whose plan a child fits to a budget and links."""

    def __init__(self, model: Model, plain: RunPlan) -> None:
        self._model, self._plain = model, plain
        self.lasting, self.workspaces = model.lasting_tensors, model.threads
        # What such a run holds besides the tensors and the calls, whichever plan it gets.
        if is_large(model):
            self._fixed_bytes = runtime_bytes(model, plain, copies=0) + RECEIVING_BYTES
        else:
            without_calls = runtime_bytes(model, plain) - calls_bytes(model, plain)
            self._fixed_bytes = without_calls + RECEIVING_BYTES

    def peak_bytes(self, run: RunPlan) -> int:
        tensors = total_bytes(run.resident) + run.arena_bytes
        return self._fixed_bytes + calls_bytes(self._model, run) + tensors

    def likely_runtime_bytes(self, pieces: int = 0) -> int:
        """The guess is a transfer for each op of each piece."""
        calls = calls_bytes(self._model, self._plain)
        ops = sum(len(step.ops) for step in _expected_steps(self._model, self._plain))
        return self._fixed_bytes + (pieces * (calls + TRANSFER_BYTES * ops) if pieces else calls)

    def may_split(self, pieces: int, limit: int) -> bool:
        return runtime_bytes(self._model, self._plain, pieces / 2) <= limit

    def may_fit(self, steps: list[Step], limit: int) -> bool:
        return search_bytes(self._model, steps) <= limit

    def search_peak_bytes(self, run: RunPlan) -> int:
        """The most that the run and its child hold together."""
        transfers = sum(isinstance(op, Transfer) for step in run.steps for op in step.ops)
        plain_ops, ops = (sum(len(step.ops) for step in each.steps) for each in (self._plain, run))
        size = CHILD_BYTES + CHILD_PLAIN_OP_BYTES * plain_ops + CHILD_TRANSFER_BYTES * transfers
        return startup_bytes(self._model) + size + CHILD_FITTED_OP_BYTES * (ops - transfers)


def runtime_bytes(model: Model, run: RunPlan, copies: float = 1) -> int:
    """All but the tensors. `copies` multiplies the number of ops."""
    steps = _expected_steps(model, run)
    programs = sum(_program_bytes(op, OP_BYTES) for step in steps for op in step.ops)
    widths = [view.shape[3] for step in steps for view in step.outputs]
    if widths:  # a loss may output only the predicted class
        tallied = (n for n in model.graph.losses if n.name not in model.graph.per_token_losses)
        widths += [node.output_shapes[0].width for node in tallied]
    running = RUNNING_BYTES + THREAD_BYTES * model.threads + CLASS_BYTES * max(widths, default=0)
    running += TENSOR_BYTES * len(run.lasting) + packing_bytes(model)
    running += COARSE_PAGES * system.coarse_page_bytes()
    if any(path.suffix != ".dat" for path in model.spec.data_paths):
        running += READER_BYTES
    return startup_bytes(model) + running + int(copies * programs)


def packing_bytes(model: Model) -> int:
    """What loading or initializing takes, if the run rounds some of its weights."""
    views = [weight.view for weight in model.graph.weights if weight.is_rounded]
    if not views:
        return 0
    from nntcli.weights.packing import largest_slice  # a float32 run needs none of it

    return PACKING_BYTES + max(
        SLICE_VALUE_BYTES * largest_slice(view) + SCALE_BYTES * max(view.shape) for view in views
    )


def _expected_steps(model: Model, run: RunPlan) -> list[Step]:
    """Each data set may end in a smaller batch, with a step of its own. `plan` has no data to
    tell, so the steps of full batches are counted again in their place."""
    if model.graph.slots or model.spec.model.batch_size == 1:  # all batches have one size
        return run.steps
    training = [step for step in run.steps if not step.outputs][:1]
    scoring = [step for step in run.steps if step.outputs]
    longest = sorted(scoring, key=lambda step: -len(step.ops))[:1]
    sets = len(model.spec.scored_sets) if training else 1
    if training and model.spec.model.cache_features:
        sets += 1
    training_sizes = 3 if model.batch_norms else 2  # see `Batching`
    return training * training_sizes + longest * max(1 + sets, len(scoring))


def calls_bytes(model: Model, run: RunPlan) -> int:
    ops = (op for step in _expected_steps(model, run) for op in step.ops)
    return sum(
        TRANSFER_BYTES if isinstance(op, Transfer) else _program_bytes(op, LINKED_OP_BYTES)
        for op in ops
    )


def _program_bytes(op: Op, each_op: int) -> int:
    """A Scan has calls of its own for each task. With one task, it has them for each time step."""
    if not isinstance(op, Scan):
        return each_op
    calls, tasks = len(op.body) + 2, schedule_of(op).tasks
    unrolled = CALL_BYTES * op.steps if tasks == 1 else 0
    return calls * (each_op * (1 + tasks) + unrolled)


def startup_bytes(model: Model) -> int:
    """The usual size, so that all commands predict alike, unless the measured is clearly more."""
    usual = usual_startup_bytes(model)
    return model.startup_bytes if model.startup_bytes > usual + NOISE_BYTES else usual


def usual_startup_bytes(model: Model) -> int:
    """Unlike the measured size, this is the same in every run. Another Python may need more."""
    libraries = STARTUP_BYTES
    if model.spec.path.suffix.lower() != ".ini":
        libraries += YAML_BYTES
    if "rich" in sys.modules:
        libraries += RICH_BYTES
    graph = model.graph
    return libraries + LAYER_BYTES * len(graph.nodes) + WEIGHT_BYTES * len(graph.weights)


def search_bytes(model: Model, steps: list[Step]) -> int:
    """The least that is resident during the search for a plan within a budget."""
    ops = sum(len(step.ops) for step in steps)
    return startup_bytes(model) + (OP_BYTES + SEARCH_OP_BYTES) * ops


def add_to_runtime(model: Model, size: int) -> None:
    """Makes the model's later plans allow for memory that was not predicted."""
    model.startup_bytes = startup_bytes(model) + size


def uncertain_bytes(model: Model) -> int:
    """If a measurement went into the prediction, how much the next run's may differ."""
    return NOISE_BYTES if startup_bytes(model) > usual_startup_bytes(model) else 0


def unopened_bytes(model: Model) -> int:
    """How much more than this process a run holds when it plans, since its data is open by then."""
    return max(usual_startup_bytes(model) + OPENED_BYTES - system.resident_bytes(), 0)


def json_bytes(value: object) -> int:
    """What it takes to write the value as JSON, or to read it back. This takes none of that."""
    if is_dataclass(value):
        value = list(vars(value).values())
    elif isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return JSON_VALUE_BYTES + sum(map(json_bytes, value))
    return JSON_VALUE_BYTES + JSON_LETTER_BYTES * len(json.dumps(value))


def itemize(run: RunPlan, peak: int) -> Footprint:
    plan = run.plans[0]
    parts = Counter(runtime=peak - total_bytes(run.resident) - run.arena_bytes)
    for tensor in (*run.resident, *(placement.tensor for placement in plan.at_peak)):
        parts[PARTS[tensor.role]] += aligned(tensor.bytes)
    parts["workspace"] += run.arena_bytes - max(plan.live)
    return Footprint(**parts)


class Measures(NamedTuple):
    """What the first step does to save memory."""

    recomputed_bytes: int
    read_bytes: dict[str, int]  # from files, by the part of the footprint
    written_bytes: int
    swap_file_bytes: int


def measures_of(run: RunPlan) -> Measures:
    ops, read = run.plans[0].step.ops, Counter[str]()
    for op in (op for op in ops if isinstance(op, SwapIn)):
        place = op.place.tensor.original or op.place.tensor
        read[PARTS.get(place.role, "weights")] += op.size
    again = {v.tensor for op in ops if op.site.phase is Phase.RECOMPUTE for v in op.writes}
    written = sum(op.size for op in ops if isinstance(op, SwapOut))
    return Measures(total_bytes(again), dict(read), written, run.swap_file_bytes)
