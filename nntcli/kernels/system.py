"""The Linux system calls that a step makes. Kernels are given the address of C's `syscall`."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nntcli.kernels.language import I64, Builder, Ints, helper, instruction
from nntcli.kernels.target import TARGET

WRITE, PREAD, PWRITE, FUTEX, SCHED_YIELD, CLOCK_GETTIME = {
    "x86_64": (1, 17, 18, 202, 24, 228),
    "aarch64": (64, 67, 68, 98, 124, 113),
}[TARGET.architecture]
CLOCK_MONOTONIC = 1
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE = 128, 129


def _call(build: Builder, syscall: Any, number: Any, *args: Any) -> Any:
    kind = ir.FunctionType(I64, [I64], var_arg=True)
    return build.call(build.inttoptr(syscall, kind.as_pointer()), [number, *args])


@instruction
def file_call(
    build: Builder, syscall: int, number: int, descriptor: int, address: int, size: int, at: int
) -> int:
    """Returns how many bytes were moved, or -1."""
    return _call(build, syscall, number, descriptor, address, size, at)


@helper
def transfer(syscall: int, number: int, descriptor: int, address: int, size: int, at: int) -> bool:
    """Moves all `size` bytes with PREAD or PWRITE, at position `at`. False if that fails."""
    done = 0
    while done < size:
        moved = file_call(syscall, number, descriptor, address + done, size - done, at + done)
        if moved <= 0:
            return False
        done += moved
    return True


@instruction
def sleep_while(build: Builder, syscall: int, word: Ints, value: int, timeout: int) -> None:
    """Sleeps until woken, unless the word's low 32 bits already differ from `value`'s.

    `timeout` is the address of a timespec, or 0 for none.
    """
    _call(build, syscall, I64(FUTEX), word, I64(FUTEX_WAIT_PRIVATE), value, timeout)


@instruction
def wake_all(build: Builder, syscall: int, word: Ints) -> None:
    _call(build, syscall, I64(FUTEX), word, I64(FUTEX_WAKE_PRIVATE), I64(2**31 - 1))


@instruction
def yield_cpu(build: Builder, syscall: int) -> None:
    _call(build, syscall, I64(SCHED_YIELD))


@instruction
def nanoseconds(build: Builder, syscall: int) -> int:
    time = cgutils.alloca_once(build, I64, size=2)
    _call(build, syscall, I64(CLOCK_GETTIME), I64(CLOCK_MONOTONIC), time)
    seconds, rest = (build.load(build.gep(time, [I64(word)])) for word in range(2))
    return build.add(build.mul(seconds, I64(10**9)), rest)
