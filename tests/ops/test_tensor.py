"""A view reaches the same values as the NumPy view that is made in the same way."""

import numpy as np
import pytest

from nntcli.ops.tensor import Role, new_tensor

SHAPE = 4, 1, 6
CHANGES = {
    "slice": (lambda v: v.slice(2, range(1, 6, 2)), lambda a: a[:, :, 1::2]),
    "reversed": (lambda v: v.slice(0, range(3, -1, -1)), lambda a: a[::-1]),
    "part": (lambda v: v.parts(2, 3)[1], lambda a: np.split(a, 3, axis=2)[1]),
    "transpose": (lambda v: v.transpose(2, 0), lambda a: a[:, 0].T),
    "split": (lambda v: v.split(2, 2), lambda a: a.reshape(4, 1, 2, 3)),
    "broadcast": (lambda v: v.broadcast((2, 4, 5, 6)), lambda a: np.broadcast_to(a, (2, 4, 5, 6))),
}


def positions_of(view):
    """The place in its tensor of each of the view's values."""
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


@pytest.mark.parametrize("layout", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize(("change", "in_numpy"), CHANGES.values(), ids=CHANGES)
def test_a_view_agrees_with_numpy(layout, change, in_numpy):
    view = change(new_tensor("tensor", SHAPE, Role.ACTIVATION, layout))
    order = "C" if layout == (0, 1, 2) else "F"
    expected = in_numpy(np.arange(24).reshape(SHAPE, order=order))
    assert positions_of(view).tolist() == expected.tolist()
