"""Swapping. `place` is an address in a file, as `FILE_SPAN` describes; sizes are in bytes."""

from nntcli.executable.format import FILE_SPAN
from nntcli.kernels.language import Int32s, Ints, helper, kernel
from nntcli.kernels.prefetcher import REQUEST_BYTES
from nntcli.kernels.swap.schedule import TASK_BYTES, Runs
from nntcli.kernels.system import PREAD, PWRITE, WRITE, file_call, transfer
from nntcli.kernels.tasks import share


@helper
def transfer_runs(
    syscall: int, call: int, memory: int, place: int, runs: Runs, start: int, end: int, failed: Ints
) -> None:
    """Moves the bytes from `start` to `end`, counted in memory, where the runs lie back to back."""
    descriptor, position = divmod(place, FILE_SPAN)
    while start < end:
        run, within = divmod(start, runs.size)
        size = min(runs.size - within, end - start)
        in_file = position + run * runs.pitch + within
        if not transfer(syscall, call, descriptor, memory + start, size, in_file):
            failed[0] = descriptor
            return
        start += size


@kernel
def swap_in(
    task: int,
    syscall: int,
    prefetcher: int,
    out: int,
    place: int,
    runs: Runs,
    request: int,
    failed: Ints,
) -> None:
    """`request` points at a place and a size, which go down the pipe to the `prefetcher`."""
    if task == 0 and request:
        file_call(syscall, WRITE, prefetcher, request, REQUEST_BYTES, 0)
    start, end = share(task, TASK_BYTES, runs.number * runs.size)
    transfer_runs(syscall, PREAD, out, place, runs, start, end, failed)


@kernel
def swap_in_rows(
    syscall: int,
    out: int,
    place: int,
    index: Int32s,
    picks: int,
    first_entry: int,
    row_entries: int,
    rows: int,
    row_bytes: int,
    failed: Ints,
) -> None:
    """out[row] = place[row], for each row that holds one of the entries index[picks]."""
    descriptor, position = divmod(place, FILE_SPAN)
    for pick in range(picks):
        entry = index[pick] - first_entry
        if 0 <= entry < rows * row_entries:
            start = entry // row_entries * row_bytes
            if not transfer(syscall, PREAD, descriptor, out + start, row_bytes, position + start):
                failed[0] = descriptor
                return


@kernel
def swap_out(syscall: int, place: int, source: int, runs: Runs, failed: Ints) -> None:
    transfer_runs(syscall, PWRITE, source, place, runs, 0, runs.number * runs.size, failed)
