"""nntcli plan"""

from itertools import groupby
from pathlib import Path
from typing import Any

from nntcli import system
from nntcli.cli.memory_view import measures_text, show_memory, verdict
from nntcli.cli.output import Output
from nntcli.cli.request import Request
from nntcli.errors import InputError, size_text
from nntcli.formats.atomic import check_writable, replacing
from nntcli.memory.plan import MemoryPlan
from nntcli.runtime.cache import COMPILER_BYTES
from nntcli.training.footprint import itemize, measures_of
from nntcli.training.planning import Choice, Planning, largest_batch, usual_jobs


def run(request: Request, mode: str | None, shows_memory: bool, picture: Path | None) -> None:
    model, output = request.load_model(mode), request.output
    if picture and picture.suffix.lower() != ".svg":
        raise InputError(picture, "the arena is drawn as SVG", "End the name in .svg.")
    if picture:
        check_writable(picture)
    planning = Planning(usual_jobs(model, model.spec.model.batch_size))
    choice = planning.choose()
    report, plan = _report(planning, choice, shows_memory), choice.run.plans[0]
    if picture:
        from nntcli.cli.arena_picture import draw_arena

        with replacing(picture) as file:
            file.write(draw_arena(plan, f"{model.spec.path.name}. {verdict(report)}"))
    if output.as_json:
        output.finish(**report, **_details(plan))
    elif shows_memory:
        show_memory(output, report, plan)
    else:
        _show_order(output, plan)
        output.line("\n".join([verdict(report), *measures_text(report)]))


def _report(planning: Planning, choice: Choice, with_limits: bool) -> dict[str, Any]:
    model, plan, usual = planning.model, choice.run.plans[0], planning.plain.run.plans[0]
    (peak, slowdown, aim), batch = choice.outcome, model.spec.model.batch_size
    footprint, budget = itemize(model, choice.run), model.spec.model.memory_budget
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
        | {"samples_at_once": aim.piece if aim else batch},
        "expected_slowdown": slowdown,
    }
    if with_limits:
        report["smallest_budget_bytes"] = planning.smallest_budget
        report["largest_batch"] = largest_batch(model, budget or available, may_swap=False)
    if with_limits and budget:
        report["largest_batch_with_swapping"] = largest_batch(model, budget, may_swap=True)
    return report


def _details(plan: MemoryPlan) -> dict[str, Any]:
    return {
        "steps": [{**op.site._asdict(), "kernel": op.kernel} for op in plan.step.ops],
        "tensors": [
            {
                "name": block.tensors[0].name,
                "bytes": block.bytes,
                "offset": offset,
                "first": block.first,
                "last": block.last,
                "overwritten_by": [tensor.name for tensor in block.tensors[1:]],
            }
            for block, offset in sorted(plan.blocks.items(), key=lambda placed: placed[0].first)
        ],
    }


def _show_order(output: Output, plan: MemoryPlan) -> None:
    rows = []
    for site, group in groupby(enumerate(plan.step.ops), key=lambda numbered: numbered[1].site):
        steps, ops = zip(*group, strict=True)
        kernels = ", ".join(dict.fromkeys(op.label for op in ops))
        span = f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else steps[0]
        rows.append((span, *site, kernels, size_text(max(plan.live[step] for step in steps))))
    output.table((">Steps", "Layer", "Phase", "Kernels", ">Live"), rows)
