"""One pass over a batch, as a list of ops."""

from dataclasses import dataclass, replace
from functools import cached_property

from nntcli.ops.flow import Flow
from nntcli.ops.op import Op, Outputs
from nntcli.ops.tensor import Tensor, View


class NextPiece(Op):
    """A pause, in which the caller fills the placeholders with the next piece of a split batch."""

    placeholders: Outputs


@dataclass(frozen=True)
class Step:
    ops: list[Op]
    inputs: list[View]
    labels: list[View]
    outputs: list[View]

    @property
    def placeholders(self) -> list[View]:
        """The views that the caller fills before the first op."""
        return self.inputs + self.labels

    @property
    def results(self) -> set[Tensor]:
        """The tensors that the caller reads after the last op: outputs, and their labels."""
        if not self.outputs:
            return set()
        return {view.tensor for view in self.outputs + self.labels}

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.ops, self.placeholders, self.results)

    def with_ops(self, ops: list[Op]) -> "Step":
        return self if ops == self.ops else replace(self, ops=ops)
