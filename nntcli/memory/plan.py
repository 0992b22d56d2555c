"""A step together with a verified place for each of its tensors. Planning allocates nothing."""

from dataclasses import dataclass

from nntcli.memory.blocks import Block, find_blocks
from nntcli.memory.lifespan import TensorLifespan, derive_lifespans
from nntcli.memory.planner import arena_size, place_apart, place_tightly
from nntcli.memory.pool import aligned
from nntcli.memory.verifier import verify
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor, View, new_tensor


@dataclass(frozen=True)
class MemoryPlan:
    step: Step
    blocks: dict[Block, int]  # each one's offset in the arena
    workspace: View  # a row for each thread

    @property
    def arena_bytes(self) -> int:
        return arena_size(self.blocks)

    @property
    def offsets(self) -> dict[Tensor, int]:
        return {tensor: offset for block, offset in self.blocks.items() for tensor in block.tensors}


def plan_memory(step: Step, threads: int, reuse: bool) -> MemoryPlan:
    lifespans = derive_lifespans(step)
    # All ops share one workspace, which so stays in each core's cache.
    needs = {index: size for index, op in enumerate(step.ops) if (size := op.workspace_bytes)}
    floats = aligned(max(needs.values(), default=1)) // 4
    workspace = new_tensor("workspace", (threads, floats), Role.WORKSPACE)
    lifespans[workspace.tensor] = TensorLifespan(min(needs, default=0), max(needs, default=0))

    blocks = find_blocks(step, lifespans, in_place=reuse)
    plan = MemoryPlan(step, place_tightly(blocks) if reuse else place_apart(blocks), workspace)
    verify(step, plan.offsets, plan.arena_bytes, workspace.tensor)
    return plan
