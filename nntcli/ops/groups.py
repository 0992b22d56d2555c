"""Groups of a convolution that are narrower than a vector are joined, with zeros between them."""

from collections.abc import Iterator
from typing import NamedTuple

from nntcli.ops.dividing import WIDEST_VECTOR
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.tensor import FILTER_LAYOUT, Role, View, new_tensor


class Joined(NamedTuple):
    filters: View  # of the wider groups
    diagonal: View  # the part of them that is not zero
    source: View  # the narrow groups' filters, in that part's shape

    def filling(self) -> Iterator[Op]:
        yield assign(self.filters, 0)
        yield assign(self.diagonal, self.source)


def join_groups(filters: View, groups: int, images: View) -> Joined | None:
    """As many groups at a time as have their channels of `images` in one vector, if several do."""
    most = WIDEST_VECTOR * groups // images.shape[1]
    count = max((n for n in range(2, most + 1) if groups % n == 0), default=None)
    if not count:
        return None
    total, channels, *taps = filters.shape
    shape, name = (total, count * channels, *taps), f"{filters.tensor.name}:joined"
    joined = new_tensor(name, shape, Role.WORKSPACE, FILTER_LAYOUT)
    source, blocks = (view.split(0, groups // count).split(1, count) for view in (filters, joined))
    outer, inner, *rest = blocks.strides
    strides = outer, inner + channels * joined.strides[1], *rest
    return Joined(joined, View(joined.tensor, source.shape, strides), source)
