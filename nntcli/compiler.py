"""The compiler's stages, in order."""

from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.network import NetworkGraph
from nntcli.graph.passes.fusion import fuse_into_products, inline_formulas
from nntcli.graph.passes.postponing import postpone_gradients
from nntcli.graph.passes.recomputing import recompute_formulas
from nntcli.graph.passes.views import drop_unused, make_views
from nntcli.graph.updates import Update
from nntcli.kernels.selection import expand_ops, find_transpositions
from nntcli.ops.step import Step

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
