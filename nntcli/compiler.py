"""The compiler's stages, in order.

    config.load.load_spec         model file   -> ModelSpec
    graph.network.compile_graph   ModelSpec    -> NetworkGraph   layers with shapes and weights
    lower                         NetworkGraph -> Step           one batch's ops, after PASSES
    memory.plan.plan_memory       Step         -> MemoryPlan     an offset for each tensor
    build_executable              RunPlan      -> Executable     machine code and its calls

A RunPlan holds the MemoryPlans of all of a run's steps. `Model` calls the second and third stage,
and `Instance` the last two, through `training/planning.py` for the plans.

No stage allocates a tensor or needs the CPU that it builds for.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from nntcli.executable.format import Executable
from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.network import NetworkGraph
from nntcli.graph.passes.folding import fold_normalizations
from nntcli.graph.passes.fusion import fuse_into_products, inline_formulas
from nntcli.graph.passes.logits import slice_logits
from nntcli.graph.passes.postponing import postpone_gradients
from nntcli.graph.passes.recomputing import recompute_formulas
from nntcli.graph.passes.views import drop_unused, make_views, share_results
from nntcli.graph.updates import Update
from nntcli.kernels.cache import KernelCache
from nntcli.kernels.selection import expand_ops, find_transpositions
from nntcli.linker import PlacedStep, link, port_of
from nntcli.memory.manager import PoolLayout
from nntcli.memory.plan import RunPlan
from nntcli.memory.swapping import through_arena
from nntcli.ops.controls import BAD_TRANSFER
from nntcli.ops.op import Op
from nntcli.ops.step import NextPiece, Step
from nntcli.ops.tensor import View

PASSES = (
    make_views,
    drop_unused,
    fold_normalizations,
    slice_logits,
    expand_ops,
    share_results,
    find_transpositions,
    inline_formulas,
    recompute_formulas,
    fuse_into_products,
    postpone_gradients,
)


def lower(graph: NetworkGraph, mode: Mode, batch: int, update: Update, piece: int = 0) -> Step:
    """With a `piece`, that many samples at a time go through the whole graph."""
    return optimize(Lowering(graph, mode, batch, update).step(piece))


def optimize(step: Step) -> Step:
    for rewrite in PASSES:
        step = rewrite(step)
    return step


def build_executable(
    run: RunPlan,
    layout: PoolLayout,
    step_names: Sequence[str],
    initializers: Mapping[str, Mapping[str, Op]],
    lasting: Iterable[View],
    kernels: KernelCache,
    with_profile: bool = False,
) -> Executable:
    """It has an entry point for each of the run's steps, and one for each group of initializers."""
    entry_points = {}
    for name, plan in zip(step_names, run.plans, strict=True):
        live_bytes = plan.live if with_profile else []
        workspace = plan.workspace if plan.workspace.size else None
        entry_points[name] = PlacedStep(
            plan.step, layout.of_step(plan), workspace, _segments_of(plan.step), live_bytes
        )
    for name, ops in initializers.items():
        entry_points[name] = _place_initializers(ops, layout)
    streams = {tensor: stream.stored for tensor, stream in run.absent.items() if stream}
    views = [streams.get(view.tensor, view) for view in lasting]
    locations = layout.of_lasting(view.tensor for view in views)
    tensors = [port_of(view, locations) for view in views]
    threads = run.plans[0].workspace.shape[0]
    return link(entry_points, tensors, kernels, threads, with_profile)


def _place_initializers(initializers: Mapping[str, Op], layout: PoolLayout) -> PlacedStep:
    """Each is a segment of its own. Tensors in the swap file pass through the arena in parts."""
    ops: list[Op] = []
    locations, segments = layout.of_lasting([BAD_TRANSFER.tensor]), {}
    for name, op in initializers.items():
        start = len(ops)
        lasting = layout.of_lasting(view.tensor for view in op.views)
        locations |= lasting
        swapped = [tensor for tensor in lasting if layout.is_in_swap_file(tensor)]
        for transfers, copies in through_arena(op, swapped, layout.arena.size):
            ops += transfers
            locations |= layout.borrow_arena(copies)
        segments[name] = range(start, len(ops))
    return PlacedStep(Step(ops, [], [], []), locations, segments=segments)


def _segments_of(step: Step) -> dict[str, range]:
    """The ops of each piece of the batch, if the caller loads them one piece at a time."""
    pauses = [position for position, op in enumerate(step.ops) if isinstance(op, NextPiece)]
    if not pauses:
        return {}
    ends = pairwise([0, *pauses, len(step.ops)])
    return {f"piece {number}": range(start, end) for number, (start, end) in enumerate(ends)}
