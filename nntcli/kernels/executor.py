"""Runs a list of calls on a team of threads, without returning to Python in between.

The calling thread posts one call at a time, and it and the workers take that call's tasks. It waits
only for tasks that have been taken, never for a thread, so a worker that the system has descheduled
delays nothing else. `Call` and `Team` describe the words that the threads share.
"""

from typing import Any

from llvmlite import ir

from nntcli.executable.format import Call, Team
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.denormals import flush_denormals, set_float_control
from nntcli.kernels.language import FLOAT, I64, Builder, Floats, Ints, helper, instruction, kernel
from nntcli.kernels.libc import getpid, pthread_join, start_thread, syscall_of
from nntcli.kernels.system import nanoseconds, sleep_while, wake_all, yield_cpu

FUNCTION, ARGUMENTS, TASKS, WORKSPACE, WORKSPACE_STRIDE = map(int, Call)
CALL_WORDS = len(Call)
UNTAKEN, CURRENT, UNFINISHED, POSTED, FINISHED, STOPPING, *_ = map(int, Team)
*_, NUMBERED, WORKERS, PROCESS, WORKER_ARGUMENTS, HANDLES = map(int, Team)

ENTRY = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, FLOAT.as_pointer()])
"""Every kernel's C signature: (arguments, task, workspace)."""

SPINS, YIELDS = 2000, 500  # about 1 and 150 microseconds, before a waiting thread sleeps
HALF_WORD = 2**32
MANY_TASKS = 128  # with more left, a thread takes several: taking costs as much as a tiny task


@instruction
def atomic_load(build: Builder, word: Ints) -> int:
    return build.load_atomic(word, "seq_cst", align=8)


@instruction
def atomic_store(build: Builder, word: Ints, value: int) -> None:
    build.store_atomic(value, word, "seq_cst", align=8)


@instruction
def fetch_add(build: Builder, word: Ints, amount: int) -> int:
    return build.atomic_rmw("add", word, amount, "seq_cst")


@instruction
def compare_exchange(build: Builder, word: Ints, expected: int, value: int) -> bool:
    outcome = build.cmpxchg(word, expected, value, "seq_cst")
    return build.extract_value(outcome, 1)


@instruction
def call_kernel(build: Builder, function: int, arguments: int, task: int, workspace: int) -> None:
    words, _, floats = ENTRY.args
    pointers: list[Any] = [
        build.inttoptr(arguments, words),
        task,
        build.inttoptr(workspace, floats),
    ]
    build.call(build.inttoptr(function, ENTRY.as_pointer()), pointers)


@helper
def run_task(call: Ints, task: int, thread: int) -> None:
    call_kernel(
        call[FUNCTION], call[ARGUMENTS], task, call[WORKSPACE] + thread * call[WORKSPACE_STRIDE]
    )


@helper
def signal_event(syscall: int, event: Ints) -> None:
    """An event is two words: how often it has happened, and how many threads sleep on it."""
    fetch_add(event, 1)
    if atomic_load(event + 1):
        wake_all(syscall, event)


@helper
def wait_for_event(syscall: int, event: Ints, seen: int) -> None:
    """Returns once the event's count is no longer `seen`. It spins, then yields, then sleeps."""
    polls = 0
    while atomic_load(event) == seen:
        polls += 1
        if polls > SPINS + YIELDS:
            fetch_add(event + 1, 1)
            sleep_while(syscall, event, seen, 0)
            fetch_add(event + 1, -1)
        elif polls > SPINS:
            yield_cpu(syscall)


@helper
def take_tasks(team: Ints, thread: int) -> tuple[int, int]:
    """The first of the tasks that are now this thread's, and their number: 0 if none was left.

    Even threads take from the front and odd ones from the back. So a thread tends to get the
    same part of a tensor in one op as in the next, and finds it in its own cache.
    """
    while True:
        untaken = atomic_load(team + UNTAKEN)
        front, back = divmod(untaken, HALF_WORD)
        if front == back:
            return 0, 0
        count = 1 + (back - front) // MANY_TASKS
        if thread % 2:
            first, rest = back - count, untaken - count
        else:
            first, rest = front, untaken + count * HALF_WORD
        if compare_exchange(team + UNTAKEN, untaken, rest):
            return first, count


@helper
def run_tasks(syscall: int, team: Ints, thread: int) -> None:
    """Runs tasks of the current call until all are taken."""
    while True:
        first, count = take_tasks(team, thread)
        if count == 0:
            return
        # Only now is the call certain: it cannot end while these tasks are unfinished.
        call = words_at(atomic_load(team + CURRENT))
        for task in range(first, first + count):
            run_task(call, task, thread)
        if fetch_add(team + UNFINISHED, -count) == count:
            signal_event(syscall, team + FINISHED)


@helper
def run_in_parallel(syscall: int, team: Ints, address: int) -> None:
    tasks, seen = words_at(address)[TASKS], atomic_load(team + FINISHED)
    atomic_store(team + CURRENT, address)
    atomic_store(team + UNFINISHED, tasks)
    atomic_store(team + UNTAKEN, tasks)
    signal_event(syscall, team + POSTED)
    run_tasks(syscall, team, 0)
    wait_for_event(syscall, team + FINISHED, seen)


@helper
def has_fault(faults: Ints) -> bool:
    while faults[0]:
        if words_at(faults[0])[0]:
            return True
        faults = faults + 1
    return False


@kernel
@helper
def run_calls(
    syscall: int, team: Ints, calls: int, count: int, faults: Ints, elapsed: Ints
) -> None:
    """Runs the `count` calls at address `calls` in order.

    `faults` lists addresses of words, and ends with 0. No call starts once one of them is set, so
    a step that meets a bad index does not update any weight.
    If elapsed[count] is given, each call's nanoseconds are added to it.
    """
    usual_control = flush_denormals()
    now = nanoseconds(syscall) if elapsed else 0
    for index in range(count):
        if faults and has_fault(faults):
            break
        address = calls + 8 * CALL_WORDS * index
        if words_at(address)[TASKS] == 1:
            run_task(words_at(address), 0, 0)
        else:
            run_in_parallel(syscall, team, address)
        if elapsed:
            before, now = now, nanoseconds(syscall)
            elapsed[index] += now - before
    set_float_control(usual_control)


@helper
def run_on_this_thread(call: Ints, workspace: Floats) -> None:
    for task in range(call[TASKS]):
        call_kernel(call[FUNCTION], call[ARGUMENTS], task, address_of(workspace))


@kernel
def run_serially(task: int, workspace: Floats, calls: Ints, steps: int, length: int) -> None:
    """Takes one group of a `Scan`'s samples through all time steps.

    calls[tasks, length, 3] are the first three words of a `Call`. A task's last call rewinds the
    arguments; the others run at each step.
    """
    own = calls + 3 * task * length
    for _ in range(steps):
        for index in range(length - 1):
            run_on_this_thread(own + 3 * index, workspace)
    run_on_this_thread(own + 3 * (length - 1), workspace)


@kernel
def advance(moves: Ints, count: int, times: int) -> None:
    """Moves a `Scan`'s arguments on by `times` time steps.

    moves[count, 2] are the address of an argument, and what is added to it for one step.
    """
    for index in range(count):
        words_at(moves[2 * index])[0] += times * moves[2 * index + 1]


@kernel
@helper
def start_workers(libc: Ints, team: Ints, routine: int, count: int) -> None:
    """Starts `count` threads, or as many as the system allows. `routine` is `run_worker`."""
    arguments = team + WORKER_ARGUMENTS
    arguments[0], arguments[1] = syscall_of(libc), address_of(team)
    team[PROCESS] = getpid(libc)
    while team[WORKERS] < count:
        if not start_thread(libc, team + (HANDLES + team[WORKERS]), routine, arguments):
            return
        team[WORKERS] += 1


@kernel
def run_worker(syscall: int, team: Ints) -> None:
    """What a worker does until `stop_workers` is called. The calling thread is number 0."""
    thread = fetch_add(team + NUMBERED, 1) + 1
    flush_denormals()
    while True:
        seen = atomic_load(team + POSTED)
        if atomic_load(team + STOPPING):
            return
        run_tasks(syscall, team, thread)
        wait_for_event(syscall, team + POSTED, seen)


@kernel
@helper
def stop_workers(libc: Ints, team: Ints) -> None:
    atomic_store(team + STOPPING, 1)
    signal_event(syscall_of(libc), team + POSTED)
    if team[PROCESS] == getpid(libc):  # a fork has none of the workers
        for worker in range(team[WORKERS]):
            pthread_join(libc, team[HANDLES + worker], 0)
    team[WORKERS] = 0
