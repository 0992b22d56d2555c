"""Loaded kernels and the threads that run them."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Self

from nntcli import system
from nntcli.errors import RunError
from nntcli.kernels.cache import Progress, Waiting, load_kernels
from nntcli.memory.pool import Memory
from nntcli.ops.calls import Team
from nntcli.ops.machine_code import MachineCode
from nntcli.ops.op import Op
from nntcli.ops.swap import SwapIn
from nntcli.ops.tensor import View
from nntcli.runtime.prefetcher import prefetcher
from nntcli.runtime.program import Program
from nntcli.runtime.words import Words

EXECUTOR_KERNELS = ("lead", "follow", "dismiss")

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Kernel:
    def __init__(self, machine_code: MachineCode) -> None:
        self.parameters = machine_code.parameters
        self._pages = system.map_code(machine_code.code)
        self.address = system.address_of(self._pages) + machine_code.entry
        self.enter = Entry(self.address)


class Engine:
    """Use it in a `with` block, and from one Python thread at a time."""

    def __init__(
        self,
        threads: int,
        waiting: Waiting = lambda message: None,
        is_timed: bool = False,
        progress: Progress = lambda what, share: None,
    ) -> None:
        self.threads, self.is_timed = threads, is_timed
        self.kernels: dict[str, Kernel] = {}
        self.waiting, self._progress = waiting, progress
        self._flushed = system.DenormalsFlushed()
        self._team = system.allocate(8 * (max(Team) + 1))
        self.shared_arguments = {
            "syscall": system.syscall_address(),
            "team": system.address_of(self._team),
        }
        self._followers: list[threading.Thread] = []
        self.resources = ExitStack()
        """What programs need for as long as they can run."""

    @cached_property
    def prefetcher(self) -> int:
        """The pipe to that thread, which starts on first use."""
        return self.resources.enter_context(prefetcher())

    def require_kernels(self, names: Iterable[str]) -> None:
        """Make kernels ready. Name all that a run needs at once: each call may start a compiler."""
        if missing := {*names, *EXECUTOR_KERNELS} - self.kernels.keys():
            built = load_kernels(missing, self.waiting, self._progress)
            self.kernels |= {name: Kernel(code) for name, code in built.items()}
        if SwapIn.kernel in self.kernels:
            self.shared_arguments["prefetcher"] = self.prefetcher
        while (number := len(self._followers) + 1) < self.threads:
            follower = threading.Thread(target=self._follow, args=(number,), daemon=True)
            try:
                follower.start()
            except RuntimeError:
                cause = f"the system allows only {number} threads"
                raise RunError("", cause, "Ask for fewer with --threads.") from None
            self._followers.append(follower)

    def load_ops(self, ops: Sequence[Op], memory: Memory, workspace: View | None = None) -> Program:
        """Links and loads ops whose tensors already have memory."""
        if workspace:
            return Program(self, ops, memory, workspace)
        return Program.alone(self, ops, memory)

    def arguments(self, kernel: str, **values: int) -> Words:
        given = self.shared_arguments | values
        return Words([given[name] for name in self.kernels[kernel].parameters])

    def lead(self, arguments: Words) -> None:
        with self._flushed:
            self.kernels["lead"].enter(arguments.address, 0, None)

    def _follow(self, number: int) -> None:
        arguments = self.arguments("follow")
        with self._flushed:
            self.kernels["follow"].enter(arguments.address, number, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._followers:
            arguments = self.arguments("dismiss")
            self.kernels["dismiss"].enter(arguments.address, 0, None)
        while self._followers:
            follower = self._followers.pop()
            if follower is not threading.current_thread():  # as the garbage collector's may be
                follower.join()
        self.resources.close()
