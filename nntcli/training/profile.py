"""Where the time of a pass went, from the timings that the executor took of each call."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from nntcli.executable.format import OpRecord
from nntcli.runtime.loading import Program
from nntcli.training.session import Pass


class Row(NamedTuple):
    """The totals over all steps of the pass."""

    layer: str
    phase: str
    seconds: float
    flops: int


def count_steps(data: Pass) -> int:
    return sum(step.program.runs for step in data.by_size.values())


def profile_rows(data: Pass) -> list[Row]:
    """In execution order. A fused op counts for the layer where it runs."""
    totals = {("(data)", "load"): (data.loader.seconds, 0)}
    for step in data.by_size.values():
        for op, seconds in _timed_ops(step.program):
            site, flops = (op.layer, op.phase), op.flops * step.program.runs
            earlier_seconds, earlier_flops = totals.get(site, (0, 0))
            totals[site] = earlier_seconds + seconds, earlier_flops + flops
    return [Row(*site, *sums) for site, sums in totals.items()]


def trace_events(data: Pass) -> Iterator[dict[str, Any]]:
    """The mean step at the largest batch, in Chrome's trace event format."""
    program, thread = data.by_size[max(data.by_size)].program, {"pid": 1, "tid": 1}
    now = 1e6 * data.loader.seconds / count_steps(data)
    yield {"name": "load", "cat": "data", "ph": "X", "ts": 0, "dur": now, **thread}
    for op, seconds in _timed_ops(program):
        duration = 1e6 * seconds / program.runs
        details = {"kernel": op.label, "tasks": op.tasks}
        span = {"ph": "X", "ts": now, "dur": duration, "args": details, **thread}
        yield {"name": f"{op.layer} {op.phase}", "cat": op.phase, **span}
        memory = {"bytes": op.live_bytes}
        yield {"name": "live memory", "ph": "C", "ts": now, "args": memory, **thread}
        now += duration


def _timed_ops(program: Program) -> Iterator[tuple[OpRecord, float]]:
    """Each op, and its seconds in all runs."""
    seconds = iter(program.seconds)
    for op in program.entry.profile:
        yield op, sum(islice(seconds, op.call_count))
