"""nntcli plan"""

from itertools import groupby

from nntcli.cli.output import Output, size_text
from nntcli.cli.request import Request
from nntcli.memory.plan import MemoryPlan
from nntcli.memory.planner import live_bytes
from nntcli.training.footprint import Footprint, plans_of, predict_footprint

LARGEST_SHOWN = 10


def run(request: Request, mode: str | None, show_memory: bool) -> None:
    model, output = request.load_model(mode), request.output
    plan, footprint = plans_of(model)[0], predict_footprint(model)
    live = live_bytes(list(plan.blocks))
    if not output.as_json:
        if show_memory:
            _show_memory(output, plan, footprint, live)
        else:
            _show_order(output, plan, live)
        output.line(
            f"To {model.mode} at batch {model.spec.model.batch_size}, the process peaks at about "
            f"{size_text(sum(footprint))}, of which the arena is {size_text(footprint.arena)}."
        )
    output.finish(
        mode=model.mode,
        predicted_peak_bytes=sum(footprint),
        runtime_bytes=footprint.runtime,
        weight_bytes=footprint.weights,
        optimizer_bytes=footprint.optimizer_state,
        arena_bytes=plan.arena_bytes,
        lower_bound_bytes=max(live),
        no_reuse_bytes=_without_reuse(plan),
        steps=[{**op.site._asdict(), "kernel": op.kernel} for op in plan.step.ops],
        tensors=[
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
    )


def _without_reuse(plan: MemoryPlan) -> int:
    return sum(block.bytes * len(block.tensors) for block in plan.blocks)


def _show_order(output: Output, plan: MemoryPlan, live: list[int]) -> None:
    rows = []
    for site, group in groupby(enumerate(plan.step.ops), key=lambda numbered: numbered[1].site):
        steps, ops = zip(*group, strict=True)
        kernels = ", ".join(dict.fromkeys(op.label for op in ops))
        span = f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else steps[0]
        rows.append((span, *site, kernels, size_text(max(live[step] for step in steps))))
    output.table((">Steps", "Layer", "Phase", "Kernels", ">Live"), rows)


def _show_memory(output: Output, plan: MemoryPlan, footprint: Footprint, live: list[int]) -> None:
    parts = [
        (name.replace("_", " "), size_text(size), f"{size / sum(footprint):.0%}")
        for name, size in footprint._asdict().items()
    ]
    output.table(("Memory", ">Size", ">Share"), parts)

    peak = live.index(max(live))
    alive = [block for block in plan.blocks if block.first <= peak <= block.last]
    largest = [
        (b.tensors[0].name, size_text(b.bytes), f"{b.first}-{b.last}", f"{plan.blocks[b]:,}")
        for b in sorted(alive, key=lambda block: -block.bytes)[:LARGEST_SHOWN]
    ]
    output.table(
        (f"Largest of the {len(alive)} tensors at the peak", ">Size", ">Steps", ">Offset"), largest
    )
    site = "".join(f" ({op.site.layer}, {op.site.phase})" for op in plan.step.ops[peak : peak + 1])
    output.line(f"The most alive at once is {size_text(live[peak])}, at step {peak}{site}.")
    output.line(f"Without reuse, the arena would be {size_text(_without_reuse(plan))}.")
