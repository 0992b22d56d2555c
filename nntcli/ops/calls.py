"""The words of memory through which Python hands ops to the executor's machine code."""

from enum import IntEnum


class Call(IntEnum):
    """One op, ready to run."""

    FUNCTION = 0
    ARGUMENTS = 1
    TASKS = 2
    WORKSPACE = 3
    WORKSPACE_STRIDE = 4  # bytes from one thread's workspace to the next


class Team(IntEnum):
    """The threads' shared state, spaced so that waiting threads do not slow working ones."""

    UNCLAIMED = 0  # the first task in the high half, the end in the low half
    CURRENT = 1
    UNFINISHED = 2
    POSTED = 16
    FINISHED = 32
    DISMISSED = 48
