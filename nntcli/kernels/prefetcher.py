"""A thread that asks the system to read ahead what will soon be loaded or swapped in.

That fills the page cache, which the system can take back, so it costs the process no memory.
Requests come down a pipe. Each is two words: an address in a file (see `FILE_SPAN`), and a size.
`state` has the words of a `Prefetcher`.
"""

from nntcli.executable.format import FILE_SPAN, Prefetcher
from nntcli.kernels.access import address_of
from nntcli.kernels.executor import atomic_load, atomic_store
from nntcli.kernels.language import Ints, helper, kernel
from nntcli.kernels.libc import (
    O_CLOEXEC,
    O_NONBLOCK,
    beyond_standard_streams,
    c_structure,
    close,
    fcntl,
    getpid,
    getrusage,
    int32s_at,
    pipe2,
    posix_fadvise,
    pthread_join,
    read,
    stack_words,
    start_thread,
    syscall_of,
)
from nntcli.kernels.system import WRITE, file_call, nanoseconds, sleep_while, wake_all

READER, WRITER, STOPPING, PROCESS, HANDLE, ARGUMENTS, _ = map(int, Prefetcher)

REQUEST_BYTES = 16
MAX_REQUESTS = 4096  # all that a pipe holds
ADVICE_BYTES = 2**19  # Linux cuts longer advice short
ACTIVE_NANOSECONDS = 5 * 10**9  # for which requests are followed after a read from a disk
IDLE_NANOSECONDS = 5 * 10**7  # otherwise they are dropped, this often
F_SETFL, POSIX_FADV_WILLNEED, RUSAGE_SELF = 4, 3, 0
RU_INBLOCK = 11  # its word in a `rusage`

room_for_requests = stack_words(2 * MAX_REQUESTS)


@kernel
@helper
def start_prefetcher(libc: Ints, state: Ints, routine: int) -> None:
    """`routine` is `run_prefetcher`. state[PROCESS] stays 0 if the system refuses."""
    ends = address_of(c_structure())
    if pipe2(libc, ends, O_CLOEXEC):
        return
    state[READER] = beyond_standard_streams(libc, int32s_at(ends)[0])
    state[WRITER] = beyond_standard_streams(libc, int32s_at(ends)[1])
    fcntl(libc, state[WRITER], F_SETFL, O_NONBLOCK)  # if the disk falls behind, requests are lost
    state[ARGUMENTS], state[ARGUMENTS + 1] = address_of(libc), address_of(state)
    has_pipe = state[READER] >= 0 and state[WRITER] >= 0
    if has_pipe and start_thread(libc, state + HANDLE, routine, state + ARGUMENTS):
        state[PROCESS] = getpid(libc)
    else:
        close(libc, state[READER])
        close(libc, state[WRITER])


@kernel
@helper
def stop_prefetcher(libc: Ints, state: Ints) -> None:
    if not state[PROCESS]:
        return
    if state[PROCESS] == getpid(libc):  # a fork does not have the thread
        atomic_store(state + STOPPING, 1)
        wake_all(syscall_of(libc), state + STOPPING)
        # An empty request wakes a thread that reads. Closing the pipe would not, if a fork has it.
        empty = c_structure()
        empty[0] = empty[1] = 0
        file_call(syscall_of(libc), WRITE, state[WRITER], address_of(empty), REQUEST_BYTES, 0)
        pthread_join(libc, state[HANDLE], 0)
    close(libc, state[READER])
    close(libc, state[WRITER])
    state[PROCESS] = 0


@kernel
def run_prefetcher(libc: Ints, state: Ints) -> None:
    """While all is in the page cache, waking up for each request would only hold up a worker."""
    syscall, requests, idle_time = syscall_of(libc), room_for_requests(), c_structure()
    idle_time[0], idle_time[1] = 0, IDLE_NANOSECONDS
    blocks, needed_until = blocks_read(libc), 0
    while not atomic_load(state + STOPPING):
        size = read(libc, state[READER], address_of(requests), MAX_REQUESTS * REQUEST_BYTES)
        earlier_blocks, blocks = blocks, blocks_read(libc)
        if blocks > earlier_blocks:
            needed_until = nanoseconds(syscall) + ACTIVE_NANOSECONDS
        if nanoseconds(syscall) > needed_until:
            sleep_while(syscall, state + STOPPING, 0, address_of(idle_time))
            continue
        for number in range(size // REQUEST_BYTES):
            advise(libc, requests[2 * number], requests[2 * number + 1])


@helper
def blocks_read(libc: Ints) -> int:
    """From disks. Hits in the page cache do not count."""
    usage = c_structure()
    getrusage(libc, RUSAGE_SELF, address_of(usage))
    return usage[RU_INBLOCK]


@helper
def advise(libc: Ints, place: int, size: int) -> None:
    descriptor, start = divmod(place, FILE_SPAN)
    for done in range(0, size, ADVICE_BYTES):
        length = min(ADVICE_BYTES, size - done)
        posix_fadvise(libc, descriptor, start + done, length, POSIX_FADV_WILLNEED)
