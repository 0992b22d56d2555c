"""Memory and files, as an exported model gets them from the system.

Paths are addresses of C strings. A function that opens a file returns its descriptor, or a
`Status` negated.
"""

from nntcli.executable.image import BUFFER_BYTES, Span
from nntcli.executable.status import Status
from nntcli.kernels import libc as c
from nntcli.kernels.access import address_of
from nntcli.kernels.embedded.records import image_of, libc_of
from nntcli.kernels.language import Ints, helper, subroutine
from nntcli.kernels.libc import O_CLOEXEC, O_CREAT, O_NONBLOCK, O_RDONLY, O_RDWR, c_string
from nntcli.kernels.system import PREAD, PWRITE, transfer
from nntcli.kernels.target import TARGET

# These differ between the CPUs. The last is the place of `st_mode` among a `stat`'s int32s.
O_NOFOLLOW, FSTATAT, ST_MODE = {
    "x86_64": (0o400000, 262, 6),
    "aarch64": (0o100000, 79, 4),
}[TARGET.architecture]
PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, MAP_FAILED = 3, 0x22, -1
AT_FDCWD, AT_EMPTY_PATH, LOCK_EX_NB, RLIMIT_FSIZE = -100, 0x1000, 6, 1
S_IFMT, S_IFREG, PERMISSIONS, OWNER_WRITES = 0o170000, 0o100000, 0o777, 0o200
EWOULDBLOCK, NO_ROOM_ERRORS = 11, (27, 28, 122)  # EFBIG, ENOSPC and EDQUOT
PATH_BYTES = 4096
SLASH = ord("/")
ADLER_MODULUS = 65521

empty_text, whole_format, folder_format = map(c_string, ("", "%s", "%.*s."))
draft_format = c_string("%.*s.%s.part")  # as in weights/atomic.py
swap_format = c_string("%s/.nntcli-swap-XXXXXX")
room_for_path = c.stack_words(PATH_BYTES // 8)


@helper
def allocate(libc: Ints, size: int) -> int:
    """The address of zeroed pages, or 0."""
    address = c.mmap(libc, 0, size, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0)
    return 0 if address == MAP_FAILED else address


@subroutine
def read_at(libc: Ints, file: int, address: int, size: int, position: int) -> bool:
    return transfer(c.syscall_of(libc), PREAD, file, address, size, position)


@subroutine
def write_at(libc: Ints, file: int, address: int, size: int, position: int) -> bool:
    return transfer(c.syscall_of(libc), PWRITE, file, address, size, position)


@helper
def write_failure(libc: Ints) -> int:
    """The status for a call that has just failed."""
    return Status.DISK_FULL.value if c.errno(libc) in NO_ROOM_ERRORS else Status.CANNOT_WRITE.value


@helper
def buffer_of(net: Ints) -> int:
    return address_of(net) + image_of(net).layout.buffer


@subroutine
def checksum_of(net: Ints, file: int, size: int, left_out: Span) -> int:
    """Adler-32 of the file without the bytes at those positions, or -1 if it cannot be read."""
    buffer, total, total_of_totals = buffer_of(net), 1, 0
    for first, end in ((0, left_out.address), (left_out.address + left_out.length, size)):
        for start in range(first, end, BUFFER_BYTES):
            count = min(BUFFER_BYTES, end - start)
            if not read_at(libc_of(net), file, buffer, count, start):
                return -1
            for address in range(buffer, buffer + count):
                total += c.byte_at(address)
                total_of_totals += total
            total, total_of_totals = total % ADLER_MODULUS, total_of_totals % ADLER_MODULUS
    return total_of_totals << 16 | total


@helper
def open_to_read(libc: Ints, path: int) -> int:
    file = c.open_file(libc, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)  # or a pipe would wait
    file = c.beyond_standard_streams(libc, file)
    return file if file >= 0 else -Status.CANNOT_READ.value


@helper
def is_within_size_limit(libc: Ints, size: int) -> bool:
    """Beyond the process's limit, a write would raise SIGXFSZ and so end the program."""
    limits = c.c_structure()
    c.getrlimit(libc, RLIMIT_FSIZE, address_of(limits))
    return limits[0] < 0 or size <= limits[0]


@helper
def folder_length(libc: Ints, path: int) -> int:
    """Of the part of the path that ends with its last slash."""
    slash = c.strrchr(libc, path, SLASH)
    return slash + 1 - path if slash else 0


@helper
def write_folder_of(libc: Ints, path: int, folder: int) -> None:
    c.snprintf(libc, folder, PATH_BYTES, folder_format(), folder_length(libc, path), path)


@helper
def reserve(libc: Ints, file: int, size: int) -> bool:
    """Not every file system can reserve room, so only a lack of it counts as a failure."""
    if c.ftruncate(libc, file, size):
        return False
    usual_signals = address_of(c.c_structure())
    c.block_signals(libc, usual_signals)  # in a tmpfs, a signal would cancel the reservation
    error = c.posix_fallocate(libc, file, 0, size)
    c.restore_signals(libc, usual_signals)
    return error not in NO_ROOM_ERRORS


@subroutine
def open_swap_file(libc: Ints, folder: int, size: int) -> int:
    """It is zeroed. It loses its name at once, so it is gone however the process ends."""
    path = address_of(room_for_path())
    c.snprintf(libc, path, PATH_BYTES, swap_format(), folder)
    file = c.mkostemp(libc, path, O_CLOEXEC)
    if file < 0:
        return -Status.NO_SWAP_FILE.value
    c.unlink(libc, path)
    file = c.beyond_standard_streams(libc, file)
    if file < 0:
        return -Status.NO_SWAP_FILE.value
    if is_within_size_limit(libc, size) and reserve(libc, file, size):
        return file
    c.close(libc, file)
    return -Status.DISK_FULL.value


@helper
def name_draft(libc: Ints, path: int, target: int, draft: int) -> bool:
    """Writes the path of the file itself, if `path` is a link, and that of .NAME.part beside it."""
    if not c.realpath(libc, path, target):  # there is no such file yet
        c.snprintf(libc, target, PATH_BYTES, whole_format(), path)
    length = folder_length(libc, target)
    needed = c.snprintf(libc, draft, PATH_BYTES, draft_format(), length, target, target + length)
    return needed < PATH_BYTES and c.byte_at(target + length) != 0


@helper
def mode_of(libc: Ints, path: int) -> int:
    """0 if there is no such file."""
    status = address_of(c.c_structure())
    if c.system_call(libc, FSTATAT, AT_FDCWD, path, status, 0):
        return 0
    return c.int32s_at(status)[ST_MODE]


@helper
def is_at(libc: Ints, file: int, path: int) -> bool:
    """A `stat` starts with the device and the inode."""
    opened, named = c.c_structure(), c.c_structure()
    failed = c.system_call(libc, FSTATAT, file, empty_text(), address_of(opened), AT_EMPTY_PATH)
    failed |= c.system_call(libc, FSTATAT, AT_FDCWD, path, address_of(named), 0)
    return not failed and opened[0] == named[0] and opened[1] == named[1]


@helper
def open_draft(libc: Ints, target: int, draft: int, size: int) -> int:
    """Opens and locks the draft. One that a killed process left behind is reused."""
    mode = mode_of(libc, target)
    if mode and not (mode & S_IFMT == S_IFREG and mode & OWNER_WRITES):
        return -Status.CANNOT_WRITE.value  # renaming would replace even a device
    if not is_within_size_limit(libc, size):
        return -Status.DISK_FULL.value
    file = c.open_file(libc, draft, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0o666)
    file = c.beyond_standard_streams(libc, file)
    if file < 0:
        return -write_failure(libc)
    # Whoever had the lock may have renamed the draft since it was opened.
    is_locked_by_other = c.flock(libc, file, LOCK_EX_NB) != 0 and c.errno(libc) == EWOULDBLOCK
    if is_locked_by_other or not is_at(libc, file, draft):
        c.close(libc, file)
        return -Status.BUSY.value
    if mode:
        c.fchmod(libc, file, mode & PERMISSIONS)
    return file


@helper
def replace_with_draft(libc: Ints, file: int, size: int, draft: int, target: int) -> int:
    """Both the content and the new name are on the disk when this returns OK."""
    if c.ftruncate(libc, file, size) or c.fsync(libc, file) or c.rename(libc, draft, target):
        return write_failure(libc)
    path = address_of(room_for_path())
    write_folder_of(libc, target, path)
    folder = c.open_file(libc, path, O_RDONLY | O_CLOEXEC)
    if folder >= 0:
        c.fsync(libc, folder)  # not every file system supports it
        c.close(libc, folder)
    return Status.OK.value
