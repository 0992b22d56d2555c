"""One pass over a batch, as a list of ops."""

from dataclasses import dataclass

from nntcli.ops.op import Op
from nntcli.ops.tensor import Tensor, View


@dataclass(frozen=True)
class Step:
    ops: list[Op]
    inputs: list[View]
    labels: list[View]
    outputs: list[View]

    @property
    def placeholders(self) -> list[View]:
        """Filled before the first op."""
        return self.inputs + self.labels

    @property
    def results(self) -> set[Tensor]:
        """Read after the last op. Whoever wants the outputs compares them with the labels."""
        return {view.tensor for view in self.outputs + self.labels} if self.outputs else set()
