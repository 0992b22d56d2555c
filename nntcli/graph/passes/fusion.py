"""Joins ops so that the values between them stay in the cache, and often need no tensor at all."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from nntcli.ops.flow import Flow
from nntcli.ops.formula import Formula, in_order, substitute
from nntcli.ops.map import Map, assign_all
from nntcli.ops.op import Op
from nntcli.ops.product import Product
from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor, View
from nntcli.ops.update import ApplyGradient

MAX_LINES = 64  # of a fused formula

Ops = list[Op | None]
"""A step's ops by position; None where one has been fused away."""


def inline_formulas(step: Step) -> Step:
    return _apply(step, _inline_maps)


def fuse_into_products(step: Step) -> Step:
    return _apply(step, _extend_epilogue, _fuse_update)


def _apply(step: Step, *rules: Callable[[Ops, int, Flow], None]) -> Step:
    """Positions stay as they are until the end, so one `Flow` serves all the rules."""
    ops = Ops(step.ops)
    for rule in rules:
        for position in range(len(ops)):
            rule(ops, position, step.flow)
    return step.with_ops([op for op in ops if op])


def _inline_maps(ops: Ops, position: int, flow: Flow) -> None:
    """Where a Map reads what another Map wrote, it computes those values itself instead."""
    op = ops[position]
    if isinstance(op, Map):
        for view in op.inputs:
            _inline_input(ops, position, flow, view.tensor)


def _inline_input(ops: Ops, position: int, flow: Flow, tensor: Tensor) -> None:
    writers = flow.writers[tensor]
    if len(writers) != 1 or not flow.is_private(tensor, position):
        return
    source = writers[0]
    producer, consumer = ops[source], ops[position]
    assert isinstance(consumer, Map)
    if not (isinstance(producer, Map) and len(producer.outputs) == 1):
        return
    (out,), view = producer.outputs, _only_view(consumer, tensor)
    if not view or len(producer.code.lines) + len(consumer.code.lines) > MAX_LINES:
        return
    # The producer's inputs must now live until the consumer, which should not cost much memory.
    has_large_inputs = _bytes(producer.reads) >= 1.5 * tensor.bytes
    if has_large_inputs and any(ops[source + 1 : position]):
        return
    if not flow.stay_unchanged(producer.reads, source, position):
        return
    if producer.is_flat and view.is_whole:
        producer = _with_shape_of(producer, view)
    elif consumer.is_flat and view.is_whole:
        consumer = _with_shape_of(consumer, out)
    elif not (view.walks_like(out) and view.offset == out.offset):
        return
    fused = _with_inputs(consumer, {tensor: producer.formulas[0]})
    ops[source], ops[position] = None, assign_all(fused).placed(consumer.site)


def _extend_epilogue(ops: Ops, position: int, flow: Flow) -> None:
    """Moves a Map into the epilogues of the products that compute one of its inputs."""
    consumer = ops[position]
    if not (isinstance(consumer, Map) and consumer.is_flat):
        return
    for view in consumer.inputs:
        tensor, products = view.tensor, _finishing_products(ops, position, flow, view)
        if not (products and _may_run_earlier(consumer, position, min(products), flow, tensor)):
            continue
        # A product that accumulates reads the tensor too, but does not need its final values.
        is_needed = not flow.is_private(tensor, position, *flow.writers[tensor])
        for place, product in products.items():
            (formula,) = product.epilogue.formulas
            terms = _with_inputs(_with_shape_of(consumer, product.out), {tensor: formula})
            if is_needed:
                terms[product.out] = formula
            ops[place] = replace(product, epilogue=assign_all(terms))
        ops[position] = None
        return


def _finishing_products(ops: Ops, position: int, flow: Flow, view: View) -> dict[int, Product]:
    """By position, the products that write an input's final values, if their epilogues can grow."""
    writers = flow.writers[view.tensor]
    if not (view.is_whole and writers and writers[-1] < position):
        return {}
    products = {place: op for place in writers if isinstance(op := ops[place], Product)}
    if len(products) != len(writers):
        return {}
    last = products[writers[-1]]
    if last.out.is_whole:  # any before it only start the sum
        products = {writers[-1]: last}
    elif any(product.epilogue.inputs for product in products.values()):
        return {}
    for product in products.values():
        writes_only_it = product.out.tensor is view.tensor and len(product.epilogue.outputs) == 1
        if product.is_split or not writes_only_it:
            return {}
    return products


def _may_run_earlier(op: Map, position: int, earlier: int, flow: Flow, fused: Tensor) -> bool:
    """Whether its other inputs are ready by then, and nothing else writes or keeps its outputs."""
    others = [view for view in op.reads if view.tensor is not fused]
    return flow.stay_unchanged(others, earlier - 1, position) and all(
        flow.writers[out.tensor] == [position] and not out.tensor.outlives_step
        for out in op.outputs
    )


def _fuse_update(ops: Ops, position: int, flow: Flow) -> None:
    """The product that computes a gradient applies it too, so that the gradient is never stored.

    It moves to the update's position, which is after the last read of the weight.
    """
    update = ops[position]
    if not isinstance(update, ApplyGradient) or update.factor:
        return
    gradient, writers = update.gradient, flow.writers[update.gradient.tensor]
    if len(writers) != 1 or not (gradient.is_whole and flow.is_private(gradient.tensor, position)):
        return
    product = ops[writers[0]]
    if (
        isinstance(product, Product)
        and product.only_stores
        and product.out.is_whole
        and flow.stay_unchanged(product.reads, writers[0], position + 1)
    ):
        ops[writers[0]], ops[position] = None, product.with_update(update)


def _only_view(op: Map, tensor: Tensor) -> View | None:
    """The one way in which the op reads the tensor, if that takes each element once."""
    view, *others = {view for view in op.inputs if view.tensor is tensor}
    return view if not others and view.size == view.unrepeated.size == tensor.size else None


def _with_shape_of(flat: Map, other: View) -> Map:
    """A flat Map with another view's shape and strides, and moved by that view's offset."""
    return flat.with_views(
        lambda view: other._replace(tensor=view.tensor, offset=view.offset + other.offset)
    )


def _with_inputs(op: Map, formulas: dict[Tensor, Formula]) -> dict[View, Formula]:
    """The formula of each output, with those formulas in the place of those inputs."""
    loads = {
        part: formulas[part.leaf.tensor]
        for part in in_order(op.formulas)
        if isinstance(part.leaf, View) and part.leaf.tensor in formulas
    }
    return dict(zip(op.outputs, substitute(op.formulas, loads), strict=True))


def _bytes(views: Iterable[View]) -> int:
    """Of their tensors in the arena."""
    return sum(
        tensor.bytes for tensor in {view.tensor for view in views} if not tensor.outlives_step
    )
