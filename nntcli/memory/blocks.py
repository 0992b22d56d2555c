"""In-place reuse: an op's output takes over the memory of an input that nothing reads later."""

from dataclasses import dataclass, field

from nntcli.memory.lifespan import TensorLifespan
from nntcli.memory.pool import aligned
from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor


@dataclass(eq=False, slots=True)
class Block:
    """Memory that the planner places as one piece, and the tensors that hold it in turn."""

    tensors: list[Tensor]
    first: int
    last: int
    bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.bytes = aligned(self.tensors[0].bytes)


def find_blocks(step: Step, lifespans: dict[Tensor, TensorLifespan], in_place: bool) -> list[Block]:
    """A block for each tensor. With `in_place`, an output joins the block of a dying input."""
    blocks = {tensor: Block([tensor], *lifespan) for tensor, lifespan in lifespans.items()}
    if not in_place:
        return list(blocks.values())
    results = step.results
    for index, op in enumerate(step.ops):
        output = op.writes[0].tensor
        if output.outlives_step or lifespans[output].first != index:
            continue
        for tensor in op.overwritable:
            if (
                not tensor.outlives_step
                and tensor not in results
                and lifespans[tensor].last == index
            ):
                block = blocks[output] = blocks[tensor]
                block.tensors.append(output)
                block.last = lifespans[output].last
                break
    return list(dict.fromkeys(blocks.values()))
