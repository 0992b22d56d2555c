"""Ops bound to addresses, ready to be run again and again."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nntcli.kernels.scan.schedule import ScanSchedule
from nntcli.kernels.schedule import schedule_of
from nntcli.memory.pool import Memory, aligned, allocate_each
from nntcli.ops.axes import Table
from nntcli.ops.op import Op
from nntcli.ops.scan import ADVANCE, Scan
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.runtime.words import Words, changes

Call = tuple[int, int, int]
"""A kernel's address, that of its arguments, and its number of tasks."""


class Program:
    def __init__(
        self, engine: Any, ops: Sequence[Op], memory: Memory, workspace: View | None = None
    ) -> None:
        """`workspace` has a row for each thread, as long as any op needs."""
        engine.require_kernels(variant for op in ops for variant in schedule_of(op).variants)
        self._engine, self._memory = engine, memory
        self._kept: list[Words] = []
        scratch = (memory.address(workspace), 4 * workspace.strides[0]) if workspace else (0, 0)
        calls = [(number, call) for number, op in enumerate(ops) for call in self._calls(op)]
        self._op_numbers = [number for number, _ in calls]
        self._elapsed = np.zeros(len(calls), np.int64)
        self._lead = engine.arguments(
            "lead",
            calls=self._keep(Words((*call, *scratch) for _, call in calls)).address,
            count=len(calls),
            elapsed=self._elapsed.ctypes.data if engine.is_timed else 0,
        )
        self.runs = 0

    @property
    def seconds(self) -> list[float]:
        """Of each op over all runs, if the engine is timed."""
        return list(np.bincount(self._op_numbers, self._elapsed / 1e9))

    @classmethod
    def alone(cls, engine: Any, ops: Sequence[Op], memory: Memory) -> "Program":
        """For ops that are not part of a planned step: with a workspace of their own."""
        floats = aligned(max((schedule_of(op).workspace_bytes for op in ops), default=0)) // 4
        workspace = new_tensor("workspace", (engine.threads, floats), Role.WORKSPACE)
        return cls(engine, ops, memory | allocate_each([workspace.tensor]), workspace)

    def run(self) -> None:
        self._engine.lead(self._lead)
        self.runs += 1

    def _calls(self, op: Op) -> Iterator[Call]:
        if not isinstance(op, Scan):
            yield self._call(op, Words(self._arguments(op), self._memory.address))
            return
        groups = [list(self._stepping_calls(op, samples)) for samples in ScanSchedule(op).groups]
        if len(groups) == 1:  # too few samples to divide, so threads share each op instead
            *body, rewind = groups[0]
            yield from [*body * op.steps, rewind]
        else:
            given = {
                "calls": Table(map(tuple, groups)),
                "steps": op.steps,
                "length": len(groups[0]),
            }
            yield self._call(
                op, Words(given[name] for name in self._engine.kernels[op.kernel].parameters)
            )

    def _stepping_calls(self, scan: Scan, samples: range) -> Iterator[Call]:
        """The first time step's calls, one that moves their arguments on, and one that rewinds."""
        moves, locate = [], self._memory.address
        at = ScanSchedule(scan).at
        for first, second in zip(at(0, samples), at(1, samples), strict=True):
            yield self._call(first, words := Words(self._arguments(first), locate))
            moved = changes(self._arguments(first), self._arguments(second), locate)
            moves += [(words.address + offset, change) for offset, change in moved.items()]
        for times in (1, -scan.steps):
            arguments = self._keep(Words((Table(moves), len(moves), times)))
            yield self._engine.kernels[ADVANCE].address, arguments.address, 1

    def _call(self, op: Op, arguments: Words) -> Call:
        schedule = schedule_of(op)
        kernel = self._engine.kernels[schedule.variant]
        return kernel.address, self._keep(arguments).address, schedule.tasks

    def _arguments(self, op: Op) -> Iterator[object]:
        schedule = schedule_of(op)
        for name, is_float in self._engine.kernels[schedule.variant].parameters.items():
            value = self._engine.shared_arguments.get(name) or schedule.argument(name)
            yield float(value) if is_float else value

    def _keep(self, words: Words) -> Words:
        self._kept.append(words)
        return words
