"""Runs a list of calls on a team of threads, without returning to Python in between.

The leader posts one call at a time, and everybody claims its tasks. Nobody waits for a thread,
only for claimed tasks, so a thread that the system has put aside holds up nothing else.
"""

from typing import Any

from llvmlite import ir

from nntcli.executable.format import Call, Team
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.language import FLOAT, I64, Builder, Floats, Ints, helper, instruction, kernel
from nntcli.kernels.system import nanoseconds, sleep_while, wake_all, yield_cpu

FUNCTION, ARGUMENTS, TASKS, WORKSPACE, WORKSPACE_STRIDE = map(int, Call)
CALL_WORDS = len(Call)
UNTAKEN, CURRENT, UNFINISHED, POSTED, FINISHED, STOPPING = map(int, Team)

ENTRY = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, FLOAT.as_pointer()])
"""Every kernel's C signature: (arguments, task, workspace)."""

SPINS, YIELDS = 2000, 500  # about 1 and 150 microseconds, before a waiting thread sleeps
HALF_WORD = 2**32
CLAIMS = 128  # of more tasks, several are claimed at once: a claim costs as much as a tiny task


@instruction
def observe(build: Builder, word: Ints) -> int:
    return build.load_atomic(word, "seq_cst", align=8)


@instruction
def publish(build: Builder, word: Ints, value: int) -> None:
    build.store_atomic(value, word, "seq_cst", align=8)


@instruction
def fetch_add(build: Builder, word: Ints, amount: int) -> int:
    return build.atomic_rmw("add", word, amount, "seq_cst")


@instruction
def replace_if(build: Builder, word: Ints, expected: int, value: int) -> bool:
    outcome = build.cmpxchg(word, expected, value, "seq_cst")
    return build.extract_value(outcome, 1)


@instruction
def enter(build: Builder, function: int, arguments: int, task: int, workspace: int) -> None:
    words, _, floats = ENTRY.args
    pointers: list[Any] = [
        build.inttoptr(arguments, words),
        task,
        build.inttoptr(workspace, floats),
    ]
    build.call(build.inttoptr(function, ENTRY.as_pointer()), pointers)


@helper
def run_task(call: Ints, task: int, thread: int) -> None:
    enter(call[FUNCTION], call[ARGUMENTS], task, call[WORKSPACE] + thread * call[WORKSPACE_STRIDE])


@helper
def announce(syscall: int, event: Ints) -> None:
    """An event is two words: how often it has happened, and how many threads sleep on it."""
    fetch_add(event, 1)
    if observe(event + 1):
        wake_all(syscall, event)


@helper
def wait_for(syscall: int, event: Ints, seen: int) -> None:
    looks = 0
    while observe(event) == seen:
        looks += 1
        if looks > SPINS + YIELDS:
            fetch_add(event + 1, 1)
            sleep_while(syscall, event, seen)
            fetch_add(event + 1, -1)
        elif looks > SPINS:
            yield_cpu(syscall)


@helper
def work(syscall: int, team: Ints, thread: int) -> None:
    """Run tasks until none is unclaimed.

    Even threads claim from the front and odd ones from the back. So a thread tends to get the
    same part of a tensor in one op as in the next, and finds it in its own cache.
    """
    while True:
        unclaimed = observe(team + UNTAKEN)
        front, back = divmod(unclaimed, HALF_WORD)
        if front == back:
            return
        count = 1 + (back - front) // CLAIMS
        first, change = (back - count, -count) if thread % 2 else (front, count * HALF_WORD)
        if replace_if(team + UNTAKEN, unclaimed, unclaimed + change):
            # Only now is the call certain: it cannot end while these tasks are unfinished.
            call = words_at(observe(team + CURRENT))
            for task in range(first, first + count):
                run_task(call, task, thread)
            if fetch_add(team + UNFINISHED, -count) == count:
                announce(syscall, team + FINISHED)


@helper
def share_out(syscall: int, team: Ints, address: int) -> None:
    tasks, seen = words_at(address)[TASKS], observe(team + FINISHED)
    publish(team + CURRENT, address)
    publish(team + UNFINISHED, tasks)
    publish(team + UNTAKEN, tasks)
    announce(syscall, team + POSTED)
    work(syscall, team, 0)
    wait_for(syscall, team + FINISHED, seen)


@kernel
def run_calls(syscall: int, team: Ints, calls: int, count: int, elapsed: Ints) -> None:
    """Run the `count` calls at address `calls`, in order, adding to elapsed[count] if given."""
    now = nanoseconds(syscall) if elapsed else 0
    for index in range(count):
        address = calls + 8 * CALL_WORDS * index
        if words_at(address)[TASKS] == 1:
            run_task(words_at(address), 0, 0)
        else:
            share_out(syscall, team, address)
        if elapsed:
            before, now = now, nanoseconds(syscall)
            elapsed[index] += now - before


@helper
def run_all(call: Ints, workspace: Floats) -> None:
    for task in range(call[TASKS]):
        enter(call[FUNCTION], call[ARGUMENTS], task, address_of(workspace))


@kernel
def run_serially(task: int, workspace: Floats, calls: Ints, steps: int, length: int) -> None:
    """A `Scan`'s task. Of its calls[tasks, length, 3], all but the last run at each step."""
    own = calls + 3 * task * length
    for _ in range(steps):
        for index in range(length - 1):
            run_all(own + 3 * index, workspace)
    run_all(own + 3 * (length - 1), workspace)


@kernel
def advance(moves: Ints, count: int, times: int) -> None:
    """moves[count, 2] are the address of a word, and what it gains each time."""
    for index in range(count):
        words_at(moves[2 * index])[0] += times * moves[2 * index + 1]


@kernel
def run_worker(task: int, syscall: int, team: Ints) -> None:
    """The whole life of thread number `task`."""
    while True:
        seen = observe(team + POSTED)
        if observe(team + STOPPING):
            return
        work(syscall, team, task)
        wait_for(syscall, team + POSTED, seen)


@kernel
def stop_workers(syscall: int, team: Ints) -> None:
    publish(team + STOPPING, 1)
    announce(syscall, team + POSTED)
