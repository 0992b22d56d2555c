"""Lets the pieces of a split batch take turns in one piece's worth of placeholders."""

from dataclasses import replace

from nntcli.ops.op import Op
from nntcli.ops.step import NextPiece, Step
from nntcli.ops.tensor import View, new_tensor


def load_in_pieces(step: Step, piece: int) -> Step:
    """The step then pauses before each later piece, for its caller to load those samples.

    Labels stay whole if they are compared with the outputs afterwards, or if an op reads those of
    several pieces, as counting the scored positions does.
    """
    batch = step.inputs[0].shape[0]
    if piece >= batch:
        return step
    placeholders = list(step.inputs)
    if not step.outputs:
        placeholders += [view for view in step.labels if _is_read_by_piece(step, view, piece)]
    shorter = {view.tensor: _first_samples(view, piece) for view in placeholders}

    def piece_of(view: View, offset: int) -> int:
        return offset // shorter[view.tensor].size

    def in_piece(view: View) -> View:
        if view.tensor not in shorter:
            return view
        own = shorter[view.tensor]
        return view._replace(tensor=own.tensor, offset=view.offset % own.size)

    ops: list[Op] = []
    loaded = 0
    for op in step.ops:
        views = [view for view in op.views if view.tensor in shorter]
        needed = {piece_of(view, offset) for view in views for offset in view.reach}
        if needed == {loaded + 1}:
            loaded += 1
            ops.append(NextPiece(tuple(shorter.values()), site=op.site))
        elif needed - {loaded}:
            return step  # a pass has moved an op away from the others of its piece
        ops.append(op.with_views(in_piece) if views else op)
    if (loaded + 1) * piece < batch:
        return step  # no op reads the placeholders
    inputs = [shorter.get(view.tensor, view) for view in step.inputs]
    labels = [shorter.get(view.tensor, view) for view in step.labels]
    return replace(step, ops=ops, inputs=inputs, labels=labels)


def _is_read_by_piece(step: Step, placeholder: View, piece: int) -> bool:
    tensor, size = placeholder.tensor, placeholder.strides[0] * piece
    views = (view for position in step.flow.readers[tensor] for view in step.ops[position].reads)
    reaches = (view.reach for view in views if view.tensor is tensor)
    return all(lowest // size == highest // size for lowest, highest in reaches)


def _first_samples(view: View, count: int) -> View:
    tensor = view.tensor
    return new_tensor(tensor.name, (count, *view.shape[1:]), tensor.role, dtype=tensor.dtype)
