"""Where the time of a pass went, from the timings that the executor took of each op."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nntcli.kernels.schedule import schedule_of
from nntcli.training.session import Pass


class Row(NamedTuple):
    """Over all steps of the pass."""

    layer: str
    phase: str
    seconds: float
    flops: int


def count_steps(data: Pass) -> int:
    return sum(step.program.runs for step in data.by_size.values())


def profile_rows(data: Pass) -> list[Row]:
    """In execution order. A fused op counts for the layer where it runs."""
    rows = {("(data)", "load"): (data.loader.seconds, 0)}
    for step in data.by_size.values():
        for op, seconds in zip(step.plan.step.ops, step.program.seconds, strict=True):
            earlier_seconds, earlier_flops = rows.get(op.site, (0, 0))
            rows[op.site] = earlier_seconds + seconds, earlier_flops + op.flops * step.program.runs
    return [Row(*site, *totals) for site, totals in rows.items()]


def trace_events(data: Pass) -> Iterator[dict[str, Any]]:
    """The mean step at the largest batch, in Chrome's trace event format."""
    step, thread = data.by_size[max(data.by_size)], {"pid": 1, "tid": 1}
    now = 1e6 * data.loader.seconds / count_steps(data)
    yield {"name": "load", "cat": "data", "ph": "X", "ts": 0, "dur": now, **thread}
    live = step.plan.live
    for op, seconds, size in zip(step.plan.step.ops, step.program.seconds, live, strict=False):
        duration = 1e6 * seconds / step.program.runs
        details = {"kernel": op.label, "tasks": schedule_of(op).tasks}
        span = {"ph": "X", "ts": now, "dur": duration, "args": details, **thread}
        yield {"name": f"{op.site.layer} {op.site.phase}", "cat": op.site.phase, **span}
        yield {"name": "live memory", "ph": "C", "ts": now, "args": {"bytes": size}, **thread}
        now += duration
