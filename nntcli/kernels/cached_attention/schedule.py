"""A task attends with one head of one query. Neighbouring tasks read the same keys and values."""

from typing import NamedTuple

from nntcli.kernels.schedule import Schedule
from nntcli.ops.cached_attention import AttendToCache


class CacheSizes(NamedTuple):
    queries: int  # in each sample
    heads: int
    capacity: int
    cached_heads: int
    key_width: int
    value_width: int


class AttendToCacheSchedule(Schedule[AttendToCache], of=AttendToCache):
    @property
    def sizes(self) -> CacheSizes:
        _, queries, heads, key_width = self.op.query.shape
        _, capacity, cached_heads, value_width = self.op.value.shape
        return CacheSizes(queries, heads, capacity, cached_heads, key_width, value_width)

    @property
    def tasks(self) -> int:
        batch, queries, heads, _ = self.op.query.shape
        return batch * queries * heads

    @property
    def workspace_bytes(self) -> int:
        """For one query's scores."""
        return 4 * self.sizes.capacity
