"""A task pools one sequence, or writes its derivative."""

from typing import NamedTuple, TypeVar

from nntcli.kernels.schedule import Schedule
from nntcli.ops.sequence_pooling import PoolSequences, PoolSequencesDerivative
from nntcli.ops.tensor import View

AnyPooling = TypeVar("AnyPooling", PoolSequences, PoolSequencesDerivative)


class Pooled(NamedTuple):
    sequences: int
    rows: int  # of all sequences together
    width: int
    takes_first: bool
    takes_last: bool


class SequencePoolingSchedule(Schedule[AnyPooling]):
    @property
    def matrices(self) -> tuple[View, View]:
        """The pooled rows, and the sequences."""
        raise NotImplementedError

    @property
    def pooled(self) -> Pooled:
        (y, x), pooling = self.matrices, self.op.pooling
        return Pooled(y.shape[0], x.shape[0], x.shape[1], pooling == "first", pooling == "last")

    @property
    def tasks(self) -> int:
        return self.pooled.sequences


class ForwardSchedule(SequencePoolingSchedule[PoolSequences], of=PoolSequences):
    @property
    def matrices(self) -> tuple[View, View]:
        return self.op.y, self.op.x


class DerivativeSchedule(
    SequencePoolingSchedule[PoolSequencesDerivative], of=PoolSequencesDerivative
):
    @property
    def matrices(self) -> tuple[View, View]:
        return self.op.dy, self.op.dx
