"""nntcli plan"""

from itertools import groupby
from pathlib import Path
from typing import Any

from nntcli.api.report import plan_report
from nntcli.api.runs import expect_texts
from nntcli.cli.display.styles import text_of
from nntcli.cli.output import Output
from nntcli.cli.reports.memory_view import measures_text, show_memory, verdict
from nntcli.cli.request import Request
from nntcli.memory.plan import MemoryPlan
from nntcli.training.planning import Planning, usual_jobs
from nntcli.weights.atomic import check_suffix, check_writable, replacing
from nntcli.wording import size_text


def run(request: Request, mode: str | None, shows_memory: bool, picture: Path | None) -> None:
    model, output = request.load_model(mode), request.output
    if picture:
        check_suffix(picture, [".svg"], "to draw")
        check_writable(picture)
    expect_texts(model, request.seed, request.listener)
    planning = Planning(usual_jobs(model, model.spec.model.batch_size))
    choice = planning.choose()
    report, plan = plan_report(planning, choice, shows_memory), choice.run.plans[0]
    if picture:
        from nntcli.cli.reports.arena_picture import draw_arena

        title = f"{model.spec.path.name}. {text_of(verdict(report))}"
        with replacing(picture) as file:
            file.write(draw_arena(plan, title))
    if output.as_json:
        output.finish(**report, **_details(plan))
    elif shows_memory:
        show_memory(output, report, plan)
    else:
        _show_order(output, plan)
        output.lines([verdict(report)])
        output.line("\n".join(measures_text(output, report)))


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
