"""Gives an executable addresses, and runs its entry points on a team of threads."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.errors import InputError, RunError
from nntcli.executable.format import (
    WORD_BYTES,
    Call,
    EntryPoint,
    Executable,
    MachineCode,
    Pool,
    PoolKind,
    Port,
    Team,
)
from nntcli.executable.target import Target, check_runnable
from nntcli.runtime.pools import FilePool, LoadedPool, TensorPool
from nntcli.runtime.prefetcher import prefetcher

KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Runtime:
    """The threads and the mapped code that executables share.

    Use it in a `with` block, and from one Python thread at a time.
    """

    def __init__(self, threads: int, is_timed: bool = False) -> None:
        self.threads, self.is_timed = threads, is_timed
        self.resources = ExitStack()
        """Files and threads that stay open for as long as programs can run."""
        self._team = TensorPool(WORD_BYTES * (max(Team) + 1))
        self._code_pages: dict[bytes, mmap.mmap] = {}
        self._checked_targets: set[Target] = set()
        self._workers: list[threading.Thread] = []
        self._stop_workers: Callable[[], None] = lambda: None

    @cached_property
    def prefetcher(self) -> int:
        """The pipe to the prefetcher's thread, which starts on first use."""
        return self.resources.enter_context(prefetcher())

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
        self._start_workers(executable.kernels)
        return LoadedExecutable(self, executable, pools or {})

    def code_address(self, kernel: MachineCode) -> int:
        if kernel.code not in self._code_pages:
            self._code_pages[kernel.code] = system.map_code(kernel.code)
        return system.address_of(self._code_pages[kernel.code])

    def service(self, name: str) -> int:
        if name == "prefetcher":
            return self.prefetcher
        return {"syscall": system.syscall_address(), "team": self._team.address}[name]

    def bind_kernel(self, kernel: MachineCode, task: int = 0, **given: int) -> Callable[[], None]:
        """A function that calls the kernel. Parameters that are not `given` are services."""
        values = [
            given[name] if name in given else self.service(name) for name in kernel.parameters
        ]
        arguments = (ctypes.c_int64 * len(values))(*values)
        function = KERNEL_TYPE(self.code_address(kernel) + kernel.entry)

        def call() -> None:
            function(ctypes.addressof(arguments), task, None)

        return call

    def _start_workers(self, kernels: Mapping[str, MachineCode]) -> None:
        """The calling thread is number 0, so there is one worker fewer than there are threads."""
        for number in range(len(self._workers) + 1, self.threads):
            self._stop_workers = self.bind_kernel(kernels["stop_workers"])
            work = self.bind_kernel(kernels["run_worker"], task=number)
            worker = threading.Thread(target=work, daemon=True)
            try:
                worker.start()
            except RuntimeError:
                cause = f"the system allows only {number} threads"
                raise RunError("", cause, "Ask for fewer with --threads.") from None
            self._workers.append(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_workers()
        while self._workers:
            worker = self._workers.pop()
            if worker is not threading.current_thread():  # a finalizer may run on any thread
                worker.join()
        self.resources.close()


class LoadedExecutable:
    """An executable whose pools have addresses."""

    def __init__(
        self, runtime: Runtime, executable: Executable, pools: Mapping[Pool, LoadedPool]
    ) -> None:
        self.runtime, self.executable, self.pools = runtime, executable, dict(pools)
        for pool in executable.pools:
            if pool in self.pools:
                continue
            if pool.kind is PoolKind.FILE:
                raise InputError("the executable", f"its {pool.name} was not given")
            if pool.kind is PoolKind.MEMORY:
                self.pools[pool] = TensorPool(pool.size)

    def program(self, name: str) -> "Program":
        """The entry point of that name, ready to run."""
        entry = self.executable.entry_points[name]
        words = np.frombuffer(entry.words, np.int64).copy()
        bases = np.array([self._base(pool, words) for pool in self.executable.pools], np.int64)
        pointers, pools = np.frombuffer(entry.relocations, np.int32).reshape(-1, 2).T
        words[pointers] += bases[pools]
        return Program(self, entry, words)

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
        self, loaded: LoadedExecutable, entry: EntryPoint, words: NDArray[np.int64]
    ) -> None:
        self.entry, self.runs = entry, 0
        self._loaded = loaded  # which keeps the memory that the words point at
        self._calls = words[len(words) - len(Call) * entry.call_count :].reshape(-1, len(Call))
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
            elapsed=self._nanoseconds[calls.start :].ctypes.data if runtime.is_timed else 0,
        )
