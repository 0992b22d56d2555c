"""An Executable is a compiled model as plain data, with no address in it.

Its entry points are lists of kernel calls. A call's arguments are 64-bit words. A word that is a
pointer holds an offset into a pool, and a relocation names that pool. To load an executable is to
give each pool a base address, and to add the bases to those words.
"""

from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

from nntcli.executable.target import Target

WORD_BYTES = 8
CODE_ALIGNMENT = 64  # a kernel runs at any multiple of this, which suits its constants

FILE_SPAN = 2**46
"""The base address of a file is its descriptor times this. Kernels divide to get both back."""


class PoolKind(StrEnum):
    MEMORY = auto()  # zeroed at first
    WORKSPACE = auto()  # its size is that of each thread's part
    ARGUMENT = auto()  # an array of the caller's, which may be another one in each run
    FILE = auto()  # opened by whoever loads the executable
    CODE = auto()  # the kernel of the same name
    WORDS = auto()  # the entry point's own words
    SERVICE = auto()  # one of the SERVICES


SERVICES = ("syscall", "libc", "team", "prefetcher")
"""Kernel parameters that the runtime supplies: C's `syscall` function, the addresses of the
C_FUNCTIONS, the `Team`, and the descriptor of a pipe that takes requests to read ahead."""

C_FUNCTIONS = (
    *("syscall", "__errno_location", "getauxval", "getpid", "getrlimit", "getrusage"),
    *("mmap", "munmap", "madvise", "memcmp", "memcpy", "snprintf", "strrchr"),
    *("open", "close", "read", "lseek", "pipe2", "fcntl", "flock", "fchmod", "fsync", "ftruncate"),
    *("mkostemp", "posix_fadvise", "posix_fallocate", "realpath", "rename", "unlink"),
    *("pthread_attr_init", "pthread_attr_setstacksize", "pthread_attr_destroy"),
    *("pthread_create", "pthread_join", "pthread_sigmask", "sigfillset", "sched_getaffinity"),
)
"""All that machine code needs from outside. Both glibc and musl have them."""

FLOAT_PARAMETER, WORD_PARAMETER = "float", "word"

WORKER_KERNELS = ("start_workers", "run_worker", "stop_workers")
PREFETCHER_KERNELS = ("start_prefetcher", "run_prefetcher", "stop_prefetcher")
EXECUTOR_KERNELS = ("relocate", "run_calls", *WORKER_KERNELS, *PREFETCHER_KERNELS)
"""The kernels that load and run the others. Every executable has them."""


class Pool(NamedTuple):
    name: str
    kind: PoolKind
    size: int = 0  # bytes


class Location(NamedTuple):
    pool: Pool
    offset: int  # bytes


class Port(NamedTuple):
    """A tensor that the host program reads or writes."""

    name: str
    location: Location  # of its first value
    dtype: str
    storage: str  # NumPy's name for how a value is stored, such as "<f4"
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in values


class MachineCode(NamedTuple):
    """A compiled kernel. It refers to nothing outside itself."""

    code: bytes
    entry: int  # the offset of `void entry(int64_t *arguments, int64_t task, float *workspace)`
    parameters: dict[str, str]
    """Those in `arguments`, in order. Each is FLOAT_PARAMETER, WORD_PARAMETER, or for a pointer
    the name of the type that it points at."""


class OpRecord(NamedTuple):
    """What a profile says about one op, apart from its time."""

    layer: str
    phase: str
    label: str
    flops: int  # by the direct method
    executed_flops: dict[str, int]  # by the kernels' own method, for each type of arithmetic
    tasks: int
    live_bytes: int  # of the arena, while it runs
    call_count: int


class EntryPoint(NamedTuple):
    """A list of calls: one step of a model, or its initializers."""

    words: bytes  # int64: the arguments of all calls, and then a `Call` record for each
    relocations: bytes  # pairs of int32: the index of a word, and that of a pool
    call_count: int
    segments: dict[str, range]  # runs of calls that can also be run by themselves
    inputs: list[Port]
    labels: list[Port]
    outputs: list[Port]
    profile: list[OpRecord]  # empty unless it was asked for


class Executable(NamedTuple):
    target: Target
    threads: int  # the most that may run it, since each needs a workspace of its own
    kernels: dict[str, MachineCode]
    pools: list[Pool]
    entry_points: dict[str, EntryPoint]
    tensors: dict[str, Port]  # those that outlive a step: weights, optimizer state and controls


class Call(IntEnum):
    """The words of the record that describes one call."""

    FUNCTION = 0
    ARGUMENTS = 1
    TASKS = 2
    WORKSPACE = 3
    WORKSPACE_STRIDE = 4  # bytes from one thread's workspace to the next


class Team(IntEnum):
    """The words that the threads share, spaced so that waiting threads do not slow working ones."""

    UNTAKEN = 0  # the tasks that no thread has: the first in the high half, the end in the low half
    CURRENT = 1  # the address of the call that they belong to
    UNFINISHED = 2  # how many of its tasks are not done
    POSTED = 16  # an event: there is a new call
    FINISHED = 32  # an event: the call is done
    STOPPING = 48  # not 0 once the workers are to return
    NUMBERED = 49  # how many workers have taken a number
    WORKERS = 50  # how many were started
    PROCESS = 51  # the one that started them
    ARGUMENTS = 52  # the two of `run_worker`
    HANDLES = 54  # a pthread_t for each worker


class Prefetcher(IntEnum):
    """The words of the thread that reads ahead."""

    READER = 0  # the two ends of its pipe
    WRITER = 1
    STOPPING = 2
    PROCESS = 3  # the one that started it, or 0 if it has not started
    HANDLE = 4
    ARGUMENTS = 5  # the two of `run_prefetcher`
    END = 7
