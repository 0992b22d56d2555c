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

MOST_LINES = 64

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
    """Put a formula in the place of the tensor that would have held its values."""
    op = ops[position]
    for tensor in [view.tensor for view in op.inputs] if isinstance(op, Map) else ():
        if len(writers := flow.writers[tensor]) != 1 or not flow.is_private(tensor, position):
            continue
        producer, consumer = ops[writers[0]], ops[position]
        assert isinstance(consumer, Map)
        if not (isinstance(producer, Map) and len(producer.outputs) == 1):
            continue
        (out,), view = producer.outputs, _only_view(consumer, tensor)
        if not view or len(producer.code.lines) + len(consumer.code.lines) > MOST_LINES:
            continue
        # Its inputs must now live until the consumer, which should not cost memory.
        is_lean = _bytes(producer.reads) < 1.5 * tensor.bytes or not any(
            ops[writers[0] + 1 : position]
        )
        if not (is_lean and flow.stay_unchanged(producer.reads, writers[0], position)):
            continue
        if producer.is_flat and view.is_whole:
            producer = _walking_like(producer, view)
        elif consumer.is_flat and view.is_whole:
            consumer = _walking_like(consumer, out)
        elif not (view.walks_like(out) and view.offset == out.offset):
            continue
        fused = _with_inputs(consumer, {tensor: producer.formulas[0]})
        ops[writers[0]], ops[position] = None, assign_all(fused).placed(consumer.site)


def _extend_epilogue(ops: Ops, position: int, flow: Flow) -> None:
    """Move a formula into the products that finish its input."""
    consumer = ops[position]
    if not (isinstance(consumer, Map) and consumer.is_flat):
        return
    for view in consumer.inputs:
        tensor, writers = view.tensor, flow.writers[view.tensor]
        products = {place: op for place in writers if isinstance(op := ops[place], Product)}
        if not (
            view.is_whole and writers and len(products) == len(writers) and writers[-1] < position
        ):
            continue
        if products[writers[-1]].out.is_whole:  # any before it only start the sum
            products = {writers[-1]: products[writers[-1]]}
        elif any(product.epilogue.inputs for product in products.values()):
            continue
        first = min(products)
        others = [other for other in consumer.reads if other.tensor is not tensor]
        if (
            all(
                op.out.tensor is tensor and len(op.epilogue.outputs) == 1
                for op in products.values()
            )
            and not any(op.is_split for op in products.values())
            and flow.stay_unchanged(others, first - 1, position)
            and all(flow.writers[out.tensor] == [position] for out in consumer.outputs)
            and not any(out.tensor.outlives_step for out in consumer.outputs)
        ):
            # An earlier part of the sum still has to be stored, but not the finished one.
            is_kept = not flow.is_private(tensor, position, *writers)
            for place, product in products.items():
                (formula,) = product.epilogue.formulas
                terms = _with_inputs(_walking_like(consumer, product.out), {tensor: formula})
                epilogue = assign_all(terms | ({product.out: formula} if is_kept else {}))
                ops[place] = replace(product, epilogue=epilogue)
            ops[position] = None
            return


def _fuse_update(ops: Ops, position: int, flow: Flow) -> None:
    """The product takes the update's place in the order: after the weight's last read."""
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


def _walking_like(flat: Map, walk: View) -> Map:
    return flat.with_views(
        lambda view: walk._replace(tensor=view.tensor, offset=view.offset + walk.offset)
    )


def _with_inputs(op: Map, formulas: dict[Tensor, Formula]) -> dict[View, Formula]:
    loads = {
        part: formulas[part.leaf.tensor]
        for part in in_order(op.formulas)
        if isinstance(part.leaf, View) and part.leaf.tensor in formulas
    }
    return dict(zip(op.outputs, substitute(op.formulas, loads), strict=True))


def _bytes(views: Iterable[View]) -> int:
    return sum(
        tensor.bytes for tensor in {view.tensor for view in views} if not tensor.outlives_step
    )
