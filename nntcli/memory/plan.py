"""A step together with a verified place for each of its tensors. Planning allocates nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from nntcli.kernels.schedule import schedule_of
from nntcli.memory.blocks import Block, find_blocks
from nntcli.memory.lifespan import TensorLifespan, derive_lifespans, swap_file_lifespans
from nntcli.memory.planner import arena_size, live_bytes, place_apart, place_tightly
from nntcli.memory.pool import aligned, total_bytes
from nntcli.memory.swapping import Absent
from nntcli.memory.verifier import verify, verify_swap_file
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor, View, new_tensor


class Placement(NamedTuple):
    """Where in the arena a tensor is, and during which ops."""

    tensor: Tensor
    offset: int
    steps: range


@dataclass(frozen=True)
class MemoryPlan:
    step: Step
    blocks: dict[Block, int]  # each one's offset in the arena
    workspace: View  # a row for each thread

    @cached_property
    def arena_bytes(self) -> int:
        return arena_size(self.blocks)

    @property
    def offsets(self) -> dict[Tensor, int]:
        return {tensor: offset for block, offset in self.blocks.items() for tensor in block.tensors}

    @cached_property
    def file_offsets(self) -> dict[Tensor, int]:
        """Of the step's own tensors in the swap file. As in the arena, dead ones make room."""
        lifespans = swap_file_lifespans(self.step)
        if not lifespans:
            return {}
        blocks = [Block([tensor], *lifespan) for tensor, lifespan in lifespans.items()]
        offsets = {block.tensors[0]: offset for block, offset in place_tightly(blocks).items()}
        verify_swap_file(self.step, offsets)
        return offsets

    @property
    def file_bytes(self) -> int:
        ends = (offset + aligned(tensor.bytes) for tensor, offset in self.file_offsets.items())
        return max(ends, default=0)

    @cached_property
    def live(self) -> list[int]:
        """The bytes that are in use at each op."""
        return live_bytes(list(self.blocks), len(self.step.ops))

    @property
    def peak(self) -> int:
        """The position of the first op at which the most bytes are in use."""
        return self.live.index(max(self.live))

    @property
    def placements(self) -> Iterator[Placement]:
        writers = self.step.flow.writers
        for block, offset in self.blocks.items():
            takeovers = [writers[tensor][0] for tensor in block.tensors[1:]]
            starts = [block.first, *takeovers, block.last + 1]
            for tensor, (first, end) in zip(block.tensors, pairwise(starts), strict=True):
                yield Placement(tensor, offset, range(first, end))

    @property
    def at_peak(self) -> list[Placement]:
        peak = self.peak
        return [placement for placement in self.placements if peak in placement.steps]


@dataclass(frozen=True)
class RunPlan:
    """The plans of a run's steps, which share one arena, and the tensors that outlive them."""

    plans: list[MemoryPlan]
    lasting: list[Tensor]
    absent: Absent = field(default_factory=dict)
    sliced: frozenset[Tensor] = frozenset()  # the absent ones that are never in memory whole

    @property
    def steps(self) -> list[Step]:
        return [plan.step for plan in self.plans]

    @property
    def resident(self) -> list[Tensor]:
        return [tensor for tensor in self.lasting if tensor not in self.absent]

    @property
    def arena_bytes(self) -> int:
        """Tensors in the swap file may also pass through it when they are loaded and saved."""
        passing = (aligned(t.bytes) for t in self.in_swap_file if t not in self.sliced)
        return max(0, *(plan.arena_bytes for plan in self.plans), *passing)

    @property
    def in_swap_file(self) -> list[Tensor]:
        """The lasting tensors at the start of the swap file. The steps share the rest of it."""
        return [tensor for tensor, stream in self.absent.items() if not stream]

    @property
    def swap_file_bytes(self) -> int:
        return total_bytes(self.in_swap_file) + max(plan.file_bytes for plan in self.plans)


def plan_memory(step: Step, threads: int, reuse: bool) -> MemoryPlan:
    blocks, workspace = blocks_of(step, threads, in_place=reuse)
    plan = MemoryPlan(step, place_tightly(blocks) if reuse else place_apart(blocks), workspace)
    verify(step, plan.offsets, plan.arena_bytes, workspace.tensor)
    return plan


def blocks_of(step: Step, threads: int, in_place: bool) -> tuple[list[Block], View]:
    """The blocks, and the one workspace that all ops share so that it stays in the cache."""
    lifespans = derive_lifespans(step)
    needs = {
        index: size
        for index, op in enumerate(step.ops)
        if (size := schedule_of(op).workspace_bytes)
    }
    floats = aligned(max(needs.values(), default=1)) // 4
    workspace = new_tensor("workspace", (threads, floats), Role.WORKSPACE)
    lifespans[workspace.tensor] = TensorLifespan(min(needs, default=0), max(needs, default=0))
    return find_blocks(step, lifespans, in_place), workspace
