"""Gives an executable addresses, and runs its entry points on a team of threads.

This is Python's host for the EXECUTOR_KERNELS, which do the work. `kernels/embedded/` is C's.
"""

import ctypes
import mmap
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.errors import InputError, RunError
from nntcli.executable.format import (
    C_FUNCTIONS,
    PREFETCHER_KERNELS,
    WORD_BYTES,
    WORKER_KERNELS,
    Call,
    EntryPoint,
    Executable,
    MachineCode,
    Pool,
    PoolKind,
    Port,
    Prefetcher,
    Team,
)
from nntcli.executable.target import Target, check_runnable
from nntcli.runtime.pools import FilePool, LoadedPool, TensorPool

KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Runtime:
    """The threads and the mapped code that executables share.

    Use it in a `with` block, and from one Python thread at a time.
    """

    def __init__(self, threads: int, is_timed: bool = False) -> None:
        self.threads, self.is_timed = threads, is_timed
        self.resources = ExitStack()
        """Files and threads that stay open for as long as programs can run."""
        self._team = TensorPool(WORD_BYTES * (Team.HANDLES + threads))
        self._libc = np.array(list(map(system.c_function_address, C_FUNCTIONS)), np.int64)
        self._code_pages: dict[bytes, mmap.mmap] = {}
        self._checked_targets: set[Target] = set()
        self._kernels: Mapping[str, MachineCode] = {}
        self._stop_workers: Callable[[], object] | None = None

    @cached_property
    def prefetcher(self) -> int:
        """The pipe to the prefetcher's thread, which starts on first use."""
        words = TensorPool(WORD_BYTES * Prefetcher.END)
        self.resources.callback(self._start_threads(PREFETCHER_KERNELS, words, state=words.address))
        if not words.words[Prefetcher.PROCESS]:
            raise RunError("", "the system allows no thread or pipe for reading ahead")
        return int(words.words[Prefetcher.WRITER])

    def load(
        self, executable: Executable, pools: Mapping[Pool, LoadedPool] | None = None
    ) -> "LoadedExecutable":
        """`pools` must have its files. Memory that is not among them is allocated."""
        if executable.target not in self._checked_targets:
            check_runnable(executable.target)
            self._checked_targets.add(executable.target)
        if self.threads > executable.threads:
            cause = f"it was built for at most {executable.threads} threads, not {self.threads}"
            raise InputError("the executable", cause)
        self._kernels = executable.kernels
        self._start_workers()
        return LoadedExecutable(self, executable, pools or {})

    def code_address(self, kernel: MachineCode) -> int:
        if kernel.code not in self._code_pages:
            self._code_pages[kernel.code] = system.map_code(kernel.code)
        return system.address_of(self._code_pages[kernel.code])

    def service(self, name: str) -> int:
        if name == "prefetcher":
            return self.prefetcher
        if name == "syscall":
            return int(self._libc[C_FUNCTIONS.index(name)])
        return {"libc": self._libc.ctypes.data, "team": self._team.address}[name]

    def bind_kernel(self, kernel: MachineCode, **given: int) -> Callable[[], None]:
        """A function that calls the kernel. Parameters that are not `given` are services."""
        values = [
            given[name] if name in given else self.service(name) for name in kernel.parameters
        ]
        arguments = (ctypes.c_int64 * len(values))(*values)
        function = KERNEL_TYPE(self.code_address(kernel) + kernel.entry)

        def call() -> None:
            function(ctypes.addressof(arguments), 0, None)

        return call

    def _start_workers(self) -> None:
        """The calling thread works too, so there is one worker fewer than there are threads."""
        count = self.threads - 1
        if count and not self._stop_workers:
            self._stop_workers = self._start_threads(WORKER_KERNELS, self._team, count=count)
        if (started := self._team.words[Team.WORKERS]) < count:
            cause = f"the system allows only {started + 1} threads"
            raise RunError("", cause, "Ask for fewer with --threads.")

    def _start_threads(
        self, kernels: Iterable[str], words: TensorPool, **given: int
    ) -> Callable[[], object]:
        """Returns the function that stops them. `words` are those that they share."""
        start, run, stop = (self._kernels[name] for name in kernels)
        self.bind_kernel(start, routine=self.code_address(run) + run.entry, **given)()
        # Even if nobody closes the runtime, what the threads use is freed only after they stop.
        used = words, self._libc, self._code_pages
        return weakref.finalize(self, _call_holding, self.bind_kernel(stop, **given), used)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._stop_workers:
            self._stop_workers()
        self.resources.close()


def _call_holding(function: Callable[[], None], held: object) -> None:
    function()


class LoadedExecutable:
    """An executable whose pools have addresses."""

    def __init__(
        self, runtime: Runtime, executable: Executable, pools: Mapping[Pool, LoadedPool]
    ) -> None:
        self.runtime, self.executable, self.pools = runtime, executable, dict(pools)
        for pool in executable.pools:
            if pool in self.pools:
                continue
            if pool.kind in (PoolKind.FILE, PoolKind.ARGUMENT):
                raise InputError("the executable", f"its {pool.name} was not given")
            if pool.kind is PoolKind.MEMORY:
                self.pools[pool] = TensorPool(pool.size)
            if pool.kind is PoolKind.WORKSPACE:
                self.pools[pool] = TensorPool(runtime.threads * pool.size)

    def program(self, name: str, faults: Iterable[Port] = ()) -> "Program":
        """The entry point of that name, ready to run. It stops once one of `faults` is not 0."""
        entry = self.executable.entry_points[name]
        source, relocations = (
            np.frombuffer(entry.words, np.int64),
            np.frombuffer(entry.relocations, np.int64),
        )
        words = source.copy()
        bases = np.array([self._base(pool, words) for pool in self.executable.pools], np.int64)
        self.runtime.bind_kernel(
            self.executable.kernels["relocate"],
            words=words.ctypes.data,
            source=source.ctypes.data,
            relocations=relocations.ctypes.data,
            count=len(relocations),
            bases=bases.ctypes.data,
        )()
        return Program(self, entry, words, [self.array(port).ctypes.data for port in faults])

    def array(self, port: Port) -> NDArray[Any]:
        """A NumPy array that shares the memory of a port which is not in a file."""
        pool = self.pools[port.location.pool]
        assert isinstance(pool, TensorPool)
        return pool.array(port.location.offset, port.storage, port.shape, port.strides)

    def file(self, descriptor: int) -> FilePool:
        files = (pool for pool in self.pools.values() if isinstance(pool, FilePool))
        return next(file for file in files if file.descriptor == descriptor)

    def _base(self, pool: Pool, words: NDArray[np.int64]) -> int:
        if pool.kind is PoolKind.WORDS:
            return words.ctypes.data
        if pool.kind is PoolKind.CODE:
            return self.runtime.code_address(self.executable.kernels[pool.name])
        if pool.kind is PoolKind.SERVICE:
            return self.runtime.service(pool.name)
        return self.pools[pool].address


class Program:
    """An entry point whose words have been relocated, so that it can be run again and again."""

    def __init__(
        self,
        loaded: LoadedExecutable,
        entry: EntryPoint,
        words: NDArray[np.int64],
        faults: list[int],
    ) -> None:
        self.entry, self.runs = entry, 0
        self._loaded = loaded  # which keeps the memory that the words point at
        self._calls = words[len(words) - len(Call) * entry.call_count :].reshape(-1, len(Call))
        self._faults = np.array([*faults, 0], np.int64)
        self._nanoseconds = np.zeros(entry.call_count, np.int64)
        self._run_all = self._bind(range(entry.call_count))
        self._run_segment: dict[range, Callable[[], None]] = {}

    def run(self) -> None:
        self._run_all()
        self.runs += 1

    def run_segment(self, calls: range) -> None:
        """Runs one of `entry.segments`. The one that has the last call completes a run."""
        if calls not in self._run_segment:
            self._run_segment[calls] = self._bind(calls)
        self._run_segment[calls]()
        if calls.stop == self.entry.call_count:
            self.runs += 1

    @property
    def seconds(self) -> list[float]:
        """The time that each call has taken in all runs, if the runtime is timed."""
        return list(self._nanoseconds / 1e9)

    def _bind(self, calls: range) -> Callable[[], None]:
        runtime = self._loaded.runtime
        return runtime.bind_kernel(
            self._loaded.executable.kernels["run_calls"],
            calls=self._calls[calls.start :].ctypes.data,
            count=len(calls),
            faults=self._faults.ctypes.data,
            elapsed=self._nanoseconds[calls.start :].ctypes.data if runtime.is_timed else 0,
        )
