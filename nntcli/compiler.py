"""The compiler's stages, in order.

    config.load_spec      model file   -> ModelSpec
    graph.compile_graph   ModelSpec    -> NetworkGraph   layers with shapes and weights, in order
    lower                 NetworkGraph -> Step           the ops of one batch, rewritten by PASSES
    memory.plan_memory    Step         -> MemoryPlan     an offset for each tensor, within a budget
    build_executable      RunPlan      -> Executable     machine code, calls and their arguments

No stage allocates a tensor or needs the CPU that it builds for.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nntcli.executable.format import Executable
from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.network import NetworkGraph
from nntcli.graph.passes.fusion import fuse_into_products, inline_formulas
from nntcli.graph.passes.postponing import postpone_gradients
from nntcli.graph.passes.recomputing import recompute_formulas
from nntcli.graph.passes.views import drop_unused, make_views
from nntcli.graph.updates import Update
from nntcli.kernels.cache import KernelCache
from nntcli.kernels.selection import expand_ops, find_transpositions
from nntcli.linker import PlacedStep, link, port_of
from nntcli.memory.manager import Layout
from nntcli.memory.plan import RunPlan
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import View

PASSES = (
    make_views,
    drop_unused,
    expand_ops,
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
    layout: Layout,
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
        entry_points[name] = PlacedStep(
            plan.step, layout.of_step(plan), plan.workspace, {}, live_bytes
        )
    for name, ops in initializers.items():
        entry_points[name] = _place_initializers(ops, layout)
    streams = {tensor: stream.stored for tensor, stream in run.absent.items() if stream}
    tensors = [port_of(streams.get(view.tensor, view), layout.lasting) for view in lasting]
    threads = run.plans[0].workspace.shape[0]
    return link(entry_points, tensors, kernels, threads, with_profile)


def _place_initializers(initializers: Mapping[str, Op], layout: Layout) -> PlacedStep:
    """Each is a segment, and writes all of its output. Tensors in the swap file use the arena."""
    ops: list[Op] = []
    locations, segments = dict(layout.lasting), {}
    for name, op in initializers.items():
        start = len(ops)
        absent = [view.tensor for view in op.views if view.tensor in layout.in_swap_file]
        copies = {tensor: replace(tensor, original=tensor) for tensor in absent}
        locations |= layout.borrow_arena(copies.values())
        ops += [SwapIn(copies[t].flat, t.flat) for t, *_ in op.reads if t in copies]
        ops.append(op.with_tensors(copies))
        ops += [SwapOut(t.flat, copies[t].flat) for t, *_ in op.writes if t in copies]
        segments[name] = range(start, len(ops))
    return PlacedStep(Step(ops, [], [], []), locations, segments=segments)
