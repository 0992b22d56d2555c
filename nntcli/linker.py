"""The compiler's last stage: ops whose tensors have locations become an Executable."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nntcli.executable.format import (
    EXECUTOR_KERNELS,
    FLOAT_PARAMETER,
    SERVICES,
    WORD_BYTES,
    WORD_PARAMETER,
    EntryPoint,
    Executable,
    Location,
    MachineCode,
    OpRecord,
    Pool,
    PoolKind,
    Port,
)
from nntcli.kernels.cache import KernelCache
from nntcli.kernels.scan.schedule import ADVANCE, ScanSchedule
from nntcli.kernels.schedule import forget_schedule, schedule_of
from nntcli.memory.pool import ALIGNMENT, aligned
from nntcli.ops.axes import Table
from nntcli.ops.op import Op
from nntcli.ops.step import NextPiece, Step
from nntcli.ops.tensor import Tensor, View

Locations = Mapping[Tensor, Location]

OWN_WORDS = Pool("words", PoolKind.WORDS)
RELOCATION = struct.Struct("<ii")


class PlacedStep(NamedTuple):
    """What becomes one entry point."""

    step: Step
    locations: Locations  # of all tensors that its ops use
    workspace: View | None = None  # a row for each thread; without one, it gets a pool of its own
    segments: Mapping[str, range] = {}  # runs of ops that can also be run by themselves
    live_bytes: Sequence[int] = ()  # at each op, for the profile


class KernelCall(NamedTuple):
    function: Location
    arguments: Location
    tasks: int


def kernels_of(ops: Iterable[Op]) -> set[str]:
    """The names of all kernels that it takes to run the ops."""
    calls = (op for op in ops if not isinstance(op, NextPiece))
    return {*EXECUTOR_KERNELS, *(name for op in calls for name in schedule_of(op).variants)}


def link(
    steps: Mapping[str, PlacedStep],
    tensors: Iterable[Port],
    cache: KernelCache,
    threads: int,
    with_profile: bool = False,
) -> Executable:
    kernels = cache.get(kernels_of(op for placed in steps.values() for op in placed.step.ops))
    pools: dict[Pool, int] = {}  # numbered in the order of their first use
    entry_points = {
        name: _EntryLinker(placed, kernels, pools).link(with_profile)
        for name, placed in steps.items()
    }
    named = {port.name: port for port in tensors}
    ports = list(named.values())
    for entry in entry_points.values():
        ports += entry.inputs + entry.labels + entry.outputs
    for port in ports:  # no call has to use a port
        pools.setdefault(port.location.pool, len(pools))
    return Executable(cache.target, threads, kernels, list(pools), entry_points, named)


def port_of(view: View, locations: Locations) -> Port:
    name, dtype = view.tensor.name, view.tensor.dtype
    assert dtype.numpy, f"{name} is never stored"
    return Port(name, _locate(view, locations), dtype.name, dtype.numpy, view.shape, view.strides)


def _locate(view: View, locations: Locations) -> Location:
    pool, offset = locations[view.tensor]
    return Location(pool, offset + view.tensor.dtype.bytes_of(view.offset))


def _check_type(op: Op, parameter: str, expected: str, tensor: Tensor) -> None:
    """The kernel would take the tensor's bytes for values of its own type."""
    if tensor.dtype.name != expected:
        raise TypeError(
            f"the kernel {op.kernel} takes {expected} for '{parameter}', "
            f"but {tensor.name} is {tensor.dtype}"
        )


class _EntryLinker:
    """Writes the words of one entry point: each op's arguments, and then the list of calls."""

    def __init__(
        self,
        placed: PlacedStep,
        kernels: Mapping[str, MachineCode],
        pools: dict[Pool, int],
    ) -> None:
        self._placed, self._kernels, self._pools = placed, kernels, pools
        self._words, self._relocations = bytearray(), bytearray()

    def link(self, with_profile: bool) -> EntryPoint:
        step, locations = self._placed.step, self._placed.locations
        calls: list[KernelCall] = []
        starts = [0]  # each op's first call, and then the end
        for op in step.ops:
            calls += self._calls_of(op)
            starts.append(len(calls))
            forget_schedule(op)  # its tables are in the words now
        workspace = self._workspace()
        for call in calls:
            self._write((call, workspace))
        return EntryPoint(
            bytes(self._words),
            bytes(self._relocations),
            len(calls),
            segments={
                name: range(starts[ops.start], starts[ops.stop])
                for name, ops in self._placed.segments.items()
            },
            inputs=[port_of(view, locations) for view in step.inputs],
            labels=[port_of(view, locations) for view in step.labels],
            outputs=[port_of(view, locations) for view in step.outputs],
            profile=list(self._profile(starts)) if with_profile else [],
        )

    def _workspace(self) -> tuple[Location | None, int]:
        """Where the first thread's is, and the bytes from one thread's to the next."""
        if view := self._placed.workspace:
            stride = view.tensor.dtype.bytes_of(view.strides[0])
            return _locate(view, self._placed.locations), stride
        needs = (schedule_of(op).workspace_bytes for op in self._placed.step.ops)
        stride = aligned(max(needs, default=0))
        if not stride:
            return None, 0
        return Location(Pool("workspace", PoolKind.WORKSPACE, stride), 0), stride

    def _profile(self, starts: list[int]) -> Iterator[OpRecord]:
        live = self._placed.live_bytes
        for index, op in enumerate(self._placed.step.ops):
            schedule = schedule_of(op)
            yield OpRecord(
                op.site.layer,
                op.site.phase.value,
                op.label,
                op.flops,
                {dtype.name: flops for dtype, flops in schedule.executed_flops.items() if flops},
                schedule.tasks,
                live_bytes=live[index] if live else 0,
                call_count=starts[index + 1] - starts[index],
            )

    def _calls_of(self, op: Op) -> list[KernelCall]:
        if isinstance(op, NextPiece):
            return []
        schedule = schedule_of(op)
        if isinstance(schedule, ScanSchedule):
            return self._scan_calls(schedule)
        return [self._call(schedule.variant, self._arguments(op), schedule.tasks)]

    def _scan_calls(self, scan: ScanSchedule) -> list[KernelCall]:
        groups = [self._time_step_calls(scan, samples) for samples in scan.groups]
        if len(groups) == 1:  # too few samples to divide, so the threads share each op instead
            *body, rewind = groups[0]
            return [*body * scan.steps, rewind]
        given = {"calls": Table(map(tuple, groups)), "steps": scan.steps, "length": len(groups[0])}
        arguments = [given[name] for name in self._kernels[scan.variant].parameters]
        return [self._call(scan.variant, arguments, scan.tasks)]

    def _time_step_calls(self, scan: ScanSchedule, samples: range) -> list[KernelCall]:
        """The first time step's calls, one that moves their arguments on, and one that rewinds.

        A view moves by the same number of bytes at each time step, so only one step is linked.
        """
        # Threads write to their own group's words, so groups must not share a cache line.
        self._words += bytes(ALIGNMENT)
        calls, moves = [], []
        for first, second in zip(scan.at(0, samples), scan.at(1, samples), strict=True):
            schedule, arguments = schedule_of(first), self._arguments(first)
            call = self._call(schedule.variant, arguments, schedule.tasks)
            calls.append(call)
            before, _ = self._flatten(arguments, 0)
            after, _ = self._flatten(self._arguments(second), 0)
            for index, (old, new) in enumerate(zip(before, after, strict=True)):
                if new != old:
                    word = Location(OWN_WORDS, call.arguments.offset + WORD_BYTES * index)
                    moves.append((word, new - old))
        table = self._write(moves)
        return calls + [self._call(ADVANCE, (table, len(moves), n), 1) for n in (1, -scan.steps)]

    def _call(self, name: str, arguments: Iterable[object], tasks: int) -> KernelCall:
        kernel = self._kernels[name]
        code = Pool(name, PoolKind.CODE, len(kernel.code))
        return KernelCall(Location(code, kernel.entry), self._write(arguments), tasks)

    def _arguments(self, op: Op) -> list[object]:
        schedule = schedule_of(op)
        arguments: list[object] = []
        for name, kind in self._kernels[schedule.variant].parameters.items():
            if name in SERVICES:
                arguments.append(Location(Pool(name, PoolKind.SERVICE), 0))
            elif kind == FLOAT_PARAMETER:
                arguments.append(float(schedule.argument(name)))
            else:
                argument = schedule.argument(name)
                if isinstance(argument, View) and kind != WORD_PARAMETER:
                    _check_type(op, name, kind, argument.tensor)
                arguments.append(argument)
        return arguments

    def _write(self, values: Iterable[object]) -> Location:
        """Appends the values to the entry point's words, and returns where they start."""
        start = len(self._words)
        words, pointers = self._flatten(values, start)
        self._words += struct.pack(f"<{len(words)}q", *words)
        for index, pool in pointers:
            number = self._pools.setdefault(pool, len(self._pools))
            self._relocations += RELOCATION.pack(start // WORD_BYTES + index, number)
        return Location(OWN_WORDS, start)

    def _flatten(
        self, values: Iterable[object], start: int
    ) -> tuple[list[int], list[tuple[int, Pool]]]:
        """The words for values that are written at byte `start`, and each pointer's index and pool.

        A float is its float64 bits, and None is 0. A view is a pointer to its first value. So is a
        `Table`, whose values follow the others. Any other tuple is its members, one after another.
        """
        words: list[int] = []
        pointers: list[tuple[int, Pool]] = []
        tables: deque[tuple[int, Table]] = deque()
        self._append(values, words, pointers, tables)
        while tables:
            index, table = tables.popleft()
            words[index] = start + WORD_BYTES * len(words)
            pointers.append((index, OWN_WORDS))
            self._append(table, words, pointers, tables)
        return words, pointers

    def _append(
        self,
        values: Iterable[object],
        words: list[int],
        pointers: list[tuple[int, Pool]],
        tables: deque[tuple[int, Table]],
    ) -> None:
        for value in values:
            if isinstance(value, int):
                words.append(value)
            elif value is None:
                words.append(0)
            elif isinstance(value, float):
                words += struct.unpack("q", struct.pack("d", value))
            elif isinstance(value, View):
                pool, offset = _locate(value, self._placed.locations)
                pointers.append((len(words), pool))
                words.append(offset)
            elif isinstance(value, Location):
                pointers.append((len(words), value.pool))
                words.append(value.offset)
            elif isinstance(value, Table):
                tables.append((len(words), value))
                words.append(0)
            else:
                assert isinstance(value, tuple), f"a kernel cannot take {value!r}"
                self._append(value, words, pointers, tables)
