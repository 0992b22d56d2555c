"""Where the time of a pass went, from the timings that the executor took of each call."""

from collections import Counter
from collections.abc import Iterator, Mapping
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
    executed_flops: Counter[str]  # see `OpRecord`

    def peak_share(self, peaks: Mapping[str, float]) -> float:
        """The time that its products would take at their types' peak rates, over the real time."""
        executed = self.executed_flops.items()
        return sum(flops / peaks[name] for name, flops in executed) / self.seconds


def count_steps(data: Pass) -> int:
    return sum(step.program.runs for step in data.by_size.values())


def profile_rows(data: Pass) -> list[Row]:
    """In execution order. A fused op counts for the layer where it runs."""
    sites = {("(data)", "load"): [Row("", "", data.loader.seconds, 0, Counter())]}
    for step in data.by_size.values():
        runs = step.program.runs
        for op, seconds in _timed_ops(step.program):
            executed = Counter({name: runs * flops for name, flops in op.executed_flops.items()})
            row = Row(op.layer, op.phase, seconds, runs * op.flops, executed)
            sites.setdefault((op.layer, op.phase), []).append(row)
    return [total_row(*site, rows) for site, rows in sites.items()]


def total_row(layer: str, phase: str, rows: list[Row]) -> Row:
    seconds, flops = sum(row.seconds for row in rows), sum(row.flops for row in rows)
    return Row(layer, phase, seconds, flops, sum((row.executed_flops for row in rows), Counter()))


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
