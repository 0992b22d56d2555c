"""Takes all that an instance of an exported model needs, and gives it back."""

from nntcli.executable.format import Prefetcher, Team
from nntcli.executable.image import State
from nntcli.executable.status import Status
from nntcli.kernels import libc as c
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.embedded import files
from nntcli.kernels.embedded.header import Contents, read_header
from nntcli.kernels.embedded.records import (
    address_at,
    constant_at,
    image_at,
    image_of,
    libc_of,
    place_at,
    words_in,
)
from nntcli.kernels.embedded.steps import run_entry
from nntcli.kernels.embedded.weights import load_tensors
from nntcli.kernels.executor import start_workers, stop_workers
from nntcli.kernels.language import Ints, helper, subroutine
from nntcli.kernels.prefetcher import start_prefetcher, stop_prefetcher
from nntcli.ops.controls import ITERATION

PAGE_BYTES = 4096  # the smallest
MADV_HUGEPAGE, SEEK_END = 14, 2
AFFINITY_BYTES = 128

usual_swap_folder = c.c_string("/var/tmp")


@helper
def usable_cpus(libc: Ints) -> int:
    mask, count = address_of(c.c_structure()), 0
    if c.sched_getaffinity(libc, 0, AFFINITY_BYTES, mask) == 0:
        for cpu in range(8 * AFFINITY_BYTES):
            count += c.byte_at(mask + cpu // 8) >> cpu % 8 & 1
    return max(count, 1)


@helper
def new_instance(libc: Ints, image: int, code: int, threads: int) -> Ints:
    """One block of memory, which holds nothing yet. It is false if the system has refused."""
    layout = image_at(image, 0).layout
    size = layout.workspaces + threads * layout.workspace_bytes
    net = words_at(files.allocate(libc, size))
    if net:
        c.madvise(libc, address_of(net), size, MADV_HUGEPAGE)
        # Linux gives a page only when it is first written, which must not wait for a later step.
        for offset in range(0, size, PAGE_BYTES):
            c.set_byte(address_of(net) + offset, 0)
        net[State.LIBC.value], net[State.IMAGE.value] = address_of(libc), image
        net[State.CODE.value], net[State.SIZE.value] = code, size
        net[State.WEIGHT_FILE.value] = net[State.SWAP_FILE.value] = -1
    return net


@helper
def start_instance(net: Ints, path: int, threads: int) -> int:
    """Returns a Status. Whatever it is, `free_instance` releases what was taken."""
    libc, image = libc_of(net), image_of(net)
    file = net[State.WEIGHT_FILE.value] = files.open_to_read(libc, path)
    if file < 0:
        return -file
    size = c.lseek(libc, file, 0, SEEK_END)
    if size < 0:
        return Status.CANNOT_READ.value
    contents = read_header(net, size)
    if contents.status:
        return contents.status
    if image.swap_file_bytes:
        swap_file = net[State.SWAP_FILE.value] = open_swap_file(net, path)
        if swap_file < 0:
            return -swap_file
    status = load_tensors(net, contents.has_state)
    if status:
        return status
    if not image.uses_files:
        c.close(libc, file)
        net[State.WEIGHT_FILE.value] = -1
    if not start_threads(net, threads):
        return Status.NO_THREADS.value
    bases = words_in(net, image.layout.bases)
    for pool in range(image.pools.length):
        bases[pool] = address_at(net, place_at(image.pools.address, pool))
    return start_run(net, contents)


@helper
def open_swap_file(net: Ints, weights_path: int) -> int:
    """In the folder that the model names, or else beside the weights, or else in the usual one."""
    libc, image = libc_of(net), image_of(net)
    if image.swap_folder.length:
        return files.open_swap_file(libc, image.swap_folder.address, image.swap_file_bytes)
    folder = address_of(files.room_for_path())
    files.write_folder_of(libc, weights_path, folder)
    file = files.open_swap_file(libc, folder, image.swap_file_bytes)
    if file == -Status.NO_SWAP_FILE.value:  # the weights may be on a read-only file system
        return files.open_swap_file(libc, usual_swap_folder(), image.swap_file_bytes)
    return file


@helper
def start_threads(net: Ints, threads: int) -> bool:
    libc, image, code = libc_of(net), image_of(net), net[State.CODE.value]
    team, prefetcher = net + State.TEAM.value, net + State.PREFETCHER.value
    if image.uses_files:
        start_prefetcher(libc, prefetcher, code + image.run_prefetcher)
        if not prefetcher[Prefetcher.PROCESS.value]:
            return False
    start_workers(libc, team, code + image.run_worker, threads - 1)
    return team[Team.WORKERS.value] == threads - 1


@helper
def start_run(net: Ints, contents: Contents) -> int:
    """Training goes on where a save left it. With only weights, it starts at its first step."""
    image = image_of(net)
    for number in range(image.constants.length):
        offset, content = constant_at(image.constants.address, number)
        c.memcpy(libc_of(net), address_of(net) + offset, content.address, content.length)
    if not contents.has_state:
        return run_entry(net, image.initialize_masters)
    words_in(net, image.controls.clock)[ITERATION] = max(contents.iteration, 0)
    if contents.loss_scale_bits > 0:
        c.int32s_at(address_of(net) + image.controls.loss_scale)[0] = contents.loss_scale_bits
        words_in(net, image.controls.steps_at_scale)[0] = max(contents.steps_at_scale, 0)
    return Status.OK.value


@subroutine
def free_instance(net: Ints) -> None:
    libc = libc_of(net)
    stop_workers(libc, net + State.TEAM.value)
    stop_prefetcher(libc, net + State.PREFETCHER.value)
    for file in (net[State.WEIGHT_FILE.value], net[State.SWAP_FILE.value]):
        if file >= 0:
            c.close(libc, file)
    c.munmap(libc, address_of(net), net[State.SIZE.value])
