"""An Executable is a compiled model as plain data, with no address in it.

Its entry points are lists of kernel calls. A call's arguments are 64-bit words. A word that is a
pointer holds an offset into a pool, and a relocation names that pool. To load an executable is to
give each pool a base address, and to add the bases to those words.
"""

from enum import IntEnum, StrEnum, auto
from typing import NamedTuple

from nntcli.executable.target import Target

WORD_BYTES = 8

FILE_SPAN = 2**46
"""The base address of a file is its descriptor times this. Kernels divide to get both back."""


class PoolKind(StrEnum):
    MEMORY = auto()  # zeroed at first
    FILE = auto()  # opened by whoever loads the executable
    CODE = auto()  # the kernel of the same name
    WORDS = auto()  # the entry point's own words
    SERVICE = auto()  # one of the SERVICES


SERVICES = ("syscall", "team", "prefetcher")
"""Kernel parameters that the runtime supplies: C's `syscall` function, the `Team`, and the
descriptor of a pipe that takes requests to read ahead."""

FLOAT_PARAMETER, WORD_PARAMETER = "float", "word"

EXECUTOR_KERNELS = ("run_calls", "run_worker", "stop_workers")
"""The kernels that run the others. Every executable has them."""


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
    """A compiled kernel. It runs at any page boundary, and refers to nothing outside itself."""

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
