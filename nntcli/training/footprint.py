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
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import Role
from nntcli.training.model import Model

# Upper bounds, measured with CPython 3.11 and NumPy 2 on x86-64.
STARTUP_BYTES = 35 << 20  # Python and the libraries
YAML_BYTES = 3 << 18
RICH_BYTES = 9 << 18  # on a terminal
LAYER_BYTES = 8 << 10
RUNNING_BYTES = 10 << 18  # kernels, and buffers for checking data and for saving
LATE_BYTES = 1 << 20  # the part of that which is taken only once the steps are ready
READER_BYTES = 1 << 20  # the libraries for data other than raw records
OPENED_BYTES = READER_BYTES + (1 << 20)  # the part of both that is taken once the data is open
OP_BYTES = 4400
SEARCH_OP_BYTES = 6 << 10  # while a plan within a budget is searched for
COARSE_PAGES = 3  # that are only partly used, where there are such
CALL_BYTES = 400
TENSOR_BYTES = 1400  # to initialize, save and load a lasting one, once the steps are ready
THREAD_BYTES = 48 << 10
CLASS_BYTES = 80  # its tallies in two sets, or its name
JSON_VALUE_BYTES, JSON_LETTER_BYTES = 60, 5  # for all the copies while it is saved or read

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


def peak_bytes(model: Model, run: RunPlan) -> int:
    return runtime_bytes(model, run) + total_bytes(run.resident) + run.arena_bytes


def runtime_bytes(model: Model, run: RunPlan, copies: float = 1) -> int:
    """Last, smaller batches have ops of their own. They are assumed, since `plan` has no data."""
    trained, scored = ([p.step for p in run.plans if bool(p.step.outputs) == n] for n in (0, 1))
    sets = len(model.spec.scored_sets) if trained else 1
    longest = sorted(scored, key=lambda step: -len(step.ops))[:1]
    sets += bool(trained and model.spec.model.cache_features)
    steps = trained[:1] * (3 if model.batch_norms else 2) + longest * max(1 + sets, len(scored))
    programs = sum(_program_bytes(op) for step in steps for op in step.ops)
    widths = [view.shape[3] for step in longest for view in step.outputs]
    if longest:  # a loss may output only the predicted class
        widths += [node.output_shapes[0].width for node in model.graph.losses]
    classes = max(widths, default=0)
    running = RUNNING_BYTES + THREAD_BYTES * model.threads + CLASS_BYTES * classes
    running += TENSOR_BYTES * len(run.lasting)
    running += COARSE_PAGES * system.coarse_page_bytes()
    running += READER_BYTES * any(path.suffix != ".dat" for path in model.spec.data_paths)
    return max(usual_startup_bytes(model), model.startup_bytes) + running + int(copies * programs)


def _program_bytes(op: Op) -> int:
    if not isinstance(op, Scan):
        return OP_BYTES
    calls, tasks = len(op.body) + 2, schedule_of(op).tasks
    return calls * (OP_BYTES * (1 + tasks) + CALL_BYTES * op.steps * (tasks == 1))


def usual_startup_bytes(model: Model) -> int:
    """Unlike the measured size, this is the same in every run. Another Python may need more."""
    libraries = STARTUP_BYTES + YAML_BYTES * (model.spec.path.suffix.lower() != ".ini")
    if "rich" in sys.modules:
        libraries += RICH_BYTES
    return libraries + LAYER_BYTES * len(model.graph.nodes)


def search_bytes(model: Model, plain: RunPlan) -> int:
    """The least that is resident during the search for a plan within a budget."""
    ops = sum(len(plan.step.ops) for plan in plain.plans)
    return max(usual_startup_bytes(model), model.startup_bytes) + (OP_BYTES + SEARCH_OP_BYTES) * ops


def add_to_runtime(model: Model, size: int) -> None:
    """Makes the model's later plans allow for memory that was not predicted."""
    model.startup_bytes = max(usual_startup_bytes(model), model.startup_bytes) + size


def uncertain_bytes(model: Model) -> int:
    """If a measurement went into the prediction, how much the next run's may differ."""
    return NOISE_BYTES if model.startup_bytes > usual_startup_bytes(model) else 0


def json_bytes(value: object) -> int:
    """What it takes to write the value as JSON, or to read it back. This takes none of that."""
    if is_dataclass(value):
        value = list(vars(value).values())
    elif isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return JSON_VALUE_BYTES + sum(map(json_bytes, value))
    return JSON_VALUE_BYTES + JSON_LETTER_BYTES * len(json.dumps(value))


def itemize(model: Model, run: RunPlan) -> Footprint:
    plan, parts = run.plans[0], Counter(runtime=runtime_bytes(model, run))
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
