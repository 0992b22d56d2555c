"""`plan --show-memory`: will it fit, and what is using it? On one screen."""

import sys
from collections.abc import Iterator, Mapping
from itertools import pairwise
from math import ceil
from textwrap import fill
from typing import Any

from nntcli.api.report import MAX_BATCH
from nntcli.cli.display.styles import ACCENT, ERROR, GOOD, NOTICE, STRONG, Line, Styled
from nntcli.cli.output import Output
from nntcli.memory.plan import MemoryPlan
from nntcli.wording import size_text

Report = Mapping[str, Any]

LARGEST_SHOWN = 5
BAR_WIDTH, CHART_WIDTH, CHART_HEIGHT, AXIS_WIDTH = 40, 66, 6, 11
PART_WIDTH = 34  # of a part's name, size and share


def show_memory(output: Output, report: Report, plan: MemoryPlan) -> None:
    levels = " ▁▂▃▄▅▆▇█" if sys.stdout.encoding.lower() == "utf-8" else " ...:::##"
    output.lines([verdict(report), []])
    bar_width = min(BAR_WIDTH, output.width - PART_WIDTH)
    for name, size in report["parts"].items():
        share = size / report["predicted_peak_bytes"]
        text = f"{name.replace('_', ' '):16}{size_text(size):>11}{share:5.0%}"
        bar = levels[-2] * round(bar_width * share)
        output.lines([[text, Styled(f"  {bar}".rstrip(), ACCENT)]])
    chart_width = min(CHART_WIDTH, output.width - AXIS_WIDTH - 1)
    output.lines([[], *_chart(plan, levels, chart_width), []])
    alive = sorted(plan.at_peak, key=lambda placement: -placement.tensor.bytes)
    rows = [(t.name, size_text(t.bytes), f"{steps[0]}-{steps[-1]}") for t, _, steps in alive]
    headers = f"Largest of the {len(alive)} tensors at the peak", ">Size", ">Steps"
    output.table(headers, rows[:LARGEST_SHOWN])
    output.line("\n".join([*measures_text(output, report), *_limits_text(report)]))


def verdict(report: Report) -> Line:
    peak, budget, available = (
        report[f"{k}_bytes"] for k in ("predicted_peak", "budget", "available")
    )
    if peak > available:
        fit = Styled(f"does NOT fit the {size_text(available)} available", ERROR)
    elif budget:
        fit = Styled(f"fits the budget of {size_text(budget)}", GOOD)
    else:
        fit = Styled(f"fits the {size_text(available)} available", GOOD)
    job = f"To {report['mode']} at batch {report['batch_size']}"
    return [f"{job} takes ", Styled(size_text(peak), STRONG), ", which ", fit, "."]


def measures_text(output: Output, report: Report) -> Iterator[str]:
    measures = report["measures"]
    arena, apart = report["usual_arena_bytes"], report["no_reuse_bytes"]
    saving = f"{size_text(apart)} to {size_text(arena)}, {1 - arena / apart:.0%} less"
    yield f"Reuse takes the arena from {saving}."
    if tokens := report.get("batch_tokens"):
        yield f"A batch has as many whole texts as fit in {tokens:,} tokens."
    if (piece := measures["samples_at_once"]) < report["batch_size"]:
        yield f"The batch is split into pieces of {piece}."
    if values := measures["slice_values"]:
        yield f"Larger weights run in slices of about {values:,} values."
    if size := measures["recomputed_bytes"]:
        yield f"A step recomputes {size_text(size)}."
    if read := measures["read_bytes"]:
        parts = (
            f"{name.replace('_', ' ')} {size_text(size)}"
            for name, size in sorted(read.items(), key=lambda part: -part[1])
        )
        swaps = f"A step swaps in: {', '.join(parts)}."
        yield fill(swaps, AXIS_WIDTH + CHART_WIDTH) if output.is_plain else swaps
    if size := measures["written_bytes"]:
        yield f"It writes {size_text(size)} to a file of {size_text(measures['swap_file_bytes'])}."
    if (slowdown := report["expected_slowdown"]) != 1:
        condition = ", if files stay in the page cache" if read else ""
        yield f"Expect {slowdown:.2f} times the usual step time{condition}."


def _limits_text(report: Report) -> Iterator[str]:
    def text(batch: int) -> str:
        if batch >= MAX_BATCH:
            return f"{batch:,} or more"
        return f"{batch:,}" if batch else "none"

    largest = text(report["largest_batch"])
    if (swapping := report.get("largest_batch_with_swapping")) is not None:
        largest += f" as it is, {text(swapping)} with swapping"
    yield f"Largest whole batch that fits: {largest}."
    yield f"Smallest --memory-budget at this batch: {report['smallest_budget_bytes'] >> 20}MiB."
    compiler = report["compiler_bytes"] >> 20
    yield f"Compiling kernels, once, takes up to {compiler} MiB in another process."


def _chart(plan: MemoryPlan, levels: str, width: int) -> Iterator[Line]:
    """Each column shows the most that is alive in its steps."""
    live, peak, steps = plan.live, plan.peak, len(levels) - 1
    starts = [column * len(live) // width for column in range(width + 1)]
    spans = [range(start, max(end, start + 1)) for start, end in pairwise(starts)]
    heights = [
        ceil(CHART_HEIGHT * steps * max(live[n] for n in span) / live[peak]) for span in spans
    ]
    column = next(number for number, span in enumerate(spans) if peak in span)
    site = "".join(f": {op.site.layer} {op.site.phase}" for op in plan.step.ops[peak : peak + 1])
    yield [Styled("Live in the arena, over the execution order", STRONG)]
    for line in _pointer(f"peak at step {peak}{site}", column, width):
        yield [Styled(line, NOTICE)]
    for row in reversed(range(CHART_HEIGHT)):
        axis = {0: "0", CHART_HEIGHT - 1: size_text(live[peak])}.get(row, "")
        cells = (levels[min(max(height - row * steps, 0), steps)] for height in heights)
        yield [f"{axis:>{AXIS_WIDTH - 1}} |", Styled("".join(cells).rstrip(), ACCENT)]
    yield [f"{'':{AXIS_WIDTH + 1}}step 0{len(live) - 1:{max(width - 6, 0)}}"]


def _pointer(label: str, column: int, width: int) -> list[str]:
    """An arrow over the column, with its label beside it, or above it if neither side has room."""
    arrow = f"{'v':>{AXIS_WIDTH + column + 2}}"
    fits_left, fits_right = len(label) < AXIS_WIDTH + column, len(label) <= width - column - 2
    if fits_left and (column > width // 2 or not fits_right):
        return [f"{label} v".rjust(len(arrow))]
    return [f"{arrow} {label}"] if fits_right else [label, arrow]
