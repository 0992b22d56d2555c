"""Swapping. `place` is an address in a file, as `FILE_SPAN` describes; sizes are in bytes."""

from nntcli.kernels.language import Ints, kernel
from nntcli.kernels.system import PREAD, PWRITE, WRITE, file_call, transfer
from nntcli.kernels.tasks import share
from nntcli.ops.swap import FILE_SPAN, TASK_BYTES


@kernel
def swap_in(
    task: int,
    syscall: int,
    prefetcher: int,
    out: int,
    place: int,
    size: int,
    request: int,
    failed: Ints,
) -> None:
    """`request` points at a place and a size, for the pipe to the `prefetcher`."""
    if task == 0 and request:
        file_call(syscall, WRITE, prefetcher, request, 16, 0)
    descriptor, position = divmod(place, FILE_SPAN)
    start, end = share(task, TASK_BYTES, size)
    if not transfer(syscall, PREAD, descriptor, out + start, end - start, position + start):
        failed[0] = descriptor


@kernel
def swap_out(syscall: int, place: int, source: int, size: int, failed: Ints) -> None:
    descriptor, position = divmod(place, FILE_SPAN)
    if not transfer(syscall, PWRITE, descriptor, source, size, position):
        failed[0] = descriptor
