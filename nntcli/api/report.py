"""What a plan needs, as plain values."""

from typing import Any

from nntcli import system
from nntcli.kernels.cache import COMPILER_BYTES
from nntcli.training.footprint import NOISE_BYTES, itemize, measures_of, startup_bytes
from nntcli.training.jobs import Choice, PlanOptions
from nntcli.training.model import Model
from nntcli.training.planning import Planning, usual_jobs

MAX_BATCH = 4096
MAX_INTERPOLATIONS = 8


def plan_report(planning: Planning, choice: Choice, with_limits: bool) -> dict[str, Any]:
    model, plan, usual = planning.model, choice.run.plans[0], planning.plain.run.plans[0]
    peak, options, batch = choice.summary.peak, choice.summary.options, model.spec.model.batch_size
    footprint, budget = itemize(choice.run, peak), model.spec.model.memory_budget
    report = {
        "mode": model.mode,
        "batch_size": batch,
        "predicted_peak_bytes": peak,
        "budget_bytes": budget,
        "available_bytes": (available := system.available_bytes()),
        "compiler_bytes": COMPILER_BYTES,
        "parts": footprint._asdict(),
        "runtime_bytes": footprint.runtime,
        "weight_bytes": footprint.weights,
        "optimizer_bytes": footprint.optimizer_state,
        "arena_bytes": plan.arena_bytes,
        "lower_bound_bytes": max(plan.live),
        "no_reuse_bytes": sum(block.bytes * len(block.tensors) for block in usual.blocks),
        "usual_arena_bytes": usual.arena_bytes,
        "measures": measures_of(choice.run)._asdict()
        | {"samples_at_once": options.piece if options and not model.text_capacity else batch}
        | {"slice_values": options.slice_values if options else 0},
        "expected_slowdown": choice.summary.slowdown,
    }
    if model.text_capacity:  # a batch of texts is one sample, which cannot be split
        report["batch_tokens"] = model.text_capacity.tokens
        model = model.for_one_text or model
    if with_limits:
        report["smallest_budget_bytes"] = planning.smallest_budget
        report["largest_batch"] = largest_batch(model, budget or available)
    if with_limits and budget:
        swapping = options or PlanOptions(batch, 0)
        report["largest_batch_with_swapping"] = largest_batch(model, budget, swapping)
    return report


def largest_batch(model: Model, limit: int, swapping: PlanOptions | None = None) -> int:
    """The largest batch up to `MAX_BATCH` that fits without being split; or 0.

    Memory is nearly linear in the batch, so interpolation finds it in a few plans.
    """
    # The next run measures its start anew, and may find more than this one's plans allow for.
    margin = max(model.startup_bytes + NOISE_BYTES - startup_bytes(model), 0)

    def peak(batch: int) -> int:
        planning = Planning(usual_jobs(model, batch))
        size = planning.plain.summary.peak
        if swapping:
            options = PlanOptions(planning.jobs[0].batch, 0, swapping.slice_values)
            summary = planning.plan_with(options).summary
            size = min(size, max(summary.peak, summary.search_peak))
        return size + margin

    peaks = {batch: peak(batch) for batch in {1, max(model.spec.model.batch_size, 2)}}
    while peaks[1] <= limit:
        low = max(batch for batch, size in peaks.items() if size <= limit)
        high = min((batch for batch in peaks if batch > low), default=MAX_BATCH + 1)
        if high <= low + 1:
            return low
        other = high if high in peaks else 1
        slope = max((peaks[other] - peaks[low]) / (other - low), 1)
        if len(peaks) < MAX_INTERPOLATIONS:
            guess = low + int((limit - peaks[low]) / slope)
        else:
            guess = (low + high) // 2
        guess = min(max(guess, low + 1), high - 1)
        peaks[guess] = peak(guess)
    return 0
