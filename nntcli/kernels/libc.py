"""Calls of the C library. Kernels link to nothing, so they get `libc`, a table of C_FUNCTIONS.

Every argument is a word, and a pointer is an address. Constants are Linux's, for both CPUs.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nntcli.executable.format import C_FUNCTIONS
from nntcli.kernels.access import address_of
from nntcli.kernels.language import I32, I64, Builder, Int32s, Ints, helper, instruction

O_RDONLY, O_RDWR, O_CREAT, O_NONBLOCK, O_CLOEXEC = 0, 2, 0o100, 0o4000, 0o2000000
SIG_SETMASK, F_DUPFD_CLOEXEC = 2, 1030
SYSCALL = C_FUNCTIONS.index("syscall")
STACK_BYTES = 2**20  # musl's default is smaller, and glibc's may get a huge page
BYTE = ir.IntType(8)


def _function(name: str, result: Any = I32) -> Callable[..., int]:
    """On both CPUs, a call of a variadic function suits any other that takes only words."""

    def call(build: Builder, libc: Ints, *arguments: int) -> int:
        address = build.load(build.gep(libc, [I64(C_FUNCTIONS.index(name))]))
        kind = ir.FunctionType(result, [], var_arg=True)
        return build.sext(build.call(build.inttoptr(address, kind.as_pointer()), arguments), I64)

    return instruction(call)


system_call = _function("syscall", I64)
errno_location = _function("__errno_location", I64)
getpid, getrlimit, getrusage = map(_function, ("getpid", "getrlimit", "getrusage"))
mmap, munmap, madvise = _function("mmap", I64), _function("munmap"), _function("madvise")
memcmp, memcpy = _function("memcmp"), _function("memcpy", I64)
snprintf, strrchr = _function("snprintf"), _function("strrchr", I64)
open_file, close, pipe2, fcntl = map(_function, ("open", "close", "pipe2", "fcntl"))
read, lseek, realpath = _function("read", I64), _function("lseek", I64), _function("realpath", I64)
flock, fchmod, fsync, ftruncate = map(_function, ("flock", "fchmod", "fsync", "ftruncate"))
mkostemp, rename, unlink = map(_function, ("mkostemp", "rename", "unlink"))
posix_fadvise, posix_fallocate = _function("posix_fadvise"), _function("posix_fallocate")
pthread_attr_init = _function("pthread_attr_init")
pthread_attr_setstacksize = _function("pthread_attr_setstacksize")
pthread_attr_destroy = _function("pthread_attr_destroy")
pthread_create, pthread_join = _function("pthread_create"), _function("pthread_join")
pthread_sigmask, sigfillset = _function("pthread_sigmask"), _function("sigfillset")
sched_getaffinity = _function("sched_getaffinity")


@instruction
def int32s_at(build: Builder, address: int) -> Int32s:
    return build.inttoptr(address, I32.as_pointer())


@instruction
def byte_at(build: Builder, address: int) -> int:
    return build.zext(build.load(build.inttoptr(address, BYTE.as_pointer())), I64)


@instruction
def set_byte(build: Builder, address: int, value: int) -> None:
    build.store(build.trunc(value, BYTE), build.inttoptr(address, BYTE.as_pointer()))


def stack_words(count: int) -> Callable[[], Ints]:
    """Makes the instruction that gives that many words, which last until its function returns."""

    def allocate(build: Builder) -> Ints:
        return cgutils.alloca_once(build, I64, size=count)

    return instruction(allocate)


c_structure = stack_words(32)
"""Has room for any that is used here, such as a `stat`, a `rusage` or a `sigset_t`."""


def c_string(text: str) -> Callable[[], int]:
    """Makes the instruction that gives the address of that text, with a zero after it."""

    def address(build: Builder) -> int:
        content = cgutils.make_bytearray(text.encode() + b"\0")
        return build.ptrtoint(cgutils.global_constant(build, "text", content), I64)

    return instruction(address)


@helper
def syscall_of(libc: Ints) -> int:
    return libc[SYSCALL]


@helper
def errno(libc: Ints) -> int:
    return int32s_at(errno_location(libc))[0]


@helper
def beyond_standard_streams(libc: Ints, file: int) -> int:
    """A daemon may have closed those. Its output would then go to this file."""
    if not 0 <= file < 3:
        return file
    moved = fcntl(libc, file, F_DUPFD_CLOEXEC, 3)
    close(libc, file)
    return moved


@helper
def block_signals(libc: Ints, usual_signals: int) -> None:
    """Writes this thread's mask so far at that address, for `restore_signals`."""
    all_signals = address_of(c_structure())
    sigfillset(libc, all_signals)
    pthread_sigmask(libc, SIG_SETMASK, all_signals, usual_signals)


@helper
def restore_signals(libc: Ints, usual_signals: int) -> None:
    pthread_sigmask(libc, SIG_SETMASK, usual_signals, 0)


@helper
def start_thread(libc: Ints, handle: Ints, routine: int, arguments: Ints) -> bool:
    """Runs a kernel that takes no task or workspace. Signals go to the host's own threads."""
    attributes, usual_signals = address_of(c_structure()), address_of(c_structure())
    pthread_attr_init(libc, attributes)
    pthread_attr_setstacksize(libc, attributes, STACK_BYTES)
    block_signals(libc, usual_signals)
    error = pthread_create(libc, address_of(handle), attributes, routine, address_of(arguments))
    restore_signals(libc, usual_signals)
    pthread_attr_destroy(libc, attributes)
    return error == 0
