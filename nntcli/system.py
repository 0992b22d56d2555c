"""Everything that nntcli asks of the operating system beyond ordinary files."""

import ctypes
import fcntl
import math
import mmap
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, TypeVar

from nntcli.errors import RunError

T = TypeVar("T")

PR_SET_PDEATHSIG = 1
TMPFS_MAGIC, RAMFS_MAGIC = 0x01021994, 0x858458F6
STATUS = Path("/proc/self/status")

# Which 32-bit word of C's fenv_t holds the bits that flush denormals to zero, and those bits.
FLUSH_TO_ZERO = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}
FloatEnvironment = ctypes.c_uint32 * 8

CPU_FAMILIES = {
    "x86_64": {"sse": "sse4_2", "avx2": "avx2 fma bmi2", "avx512": "avx512vl avx512bw avx512dq"},
    "aarch64": {"neon": ""},
}


def machine() -> str:
    return os.uname().machine


@cache
def _libc() -> ctypes.CDLL:
    if sys.platform != "linux" or machine() not in FLUSH_TO_ZERO or sys.maxsize < 2**32:
        raise RunError("", "nntcli's kernels run only on 64-bit Linux, on x86-64 and aarch64")
    return ctypes.CDLL(None, use_errno=True)


def syscall_address() -> int:
    return ctypes.cast(_libc().syscall, ctypes.c_void_p).value or 0


def allocate(size: int) -> mmap.mmap:
    """Zeroed pages, which count as resident only once they are touched."""
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        cause = f"the system refused {size / 2**20:,.0f} MiB of memory"
        raise RunError("", cause, "Try a smaller batch; `nntcli plan` shows the need.") from None
    with suppress(OSError):  # not every kernel has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def address_of(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


def map_code(code: bytes) -> mmap.mmap:
    """An executable copy. Mapping the file itself would fail on a folder mounted noexec."""
    pages = allocate(len(code))
    pages.write(code)
    address, size = ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(len(code))
    if _libc().mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise RunError("", f"the system does not let nntcli run its compiled kernels: {reason}")
    return pages


class DenormalsFlushed:
    """While entered, the calling thread takes denormals as zero: they can be 100 times slower."""

    def __init__(self) -> None:
        self._set = _libc().fesetenv
        self._usual, self._flushing = FloatEnvironment(), FloatEnvironment()
        _libc().fegetenv(self._usual)
        _libc().fegetenv(self._flushing)
        word, bits = FLUSH_TO_ZERO[machine()]
        self._flushing[word] |= bits

    def __enter__(self) -> None:
        self._set(self._flushing)

    def __exit__(self, *error: object) -> None:
        self._set(self._usual)


def cpu_description() -> str:
    """What decides the code that this CPU can run, and runs best."""
    _libc()
    wanted = ("model name", "flags", "CPU implementer", "CPU part", "Features")
    with Path("/proc/cpuinfo").open() as lines:
        return "".join(sorted({line for line in lines if line.startswith(wanted)}))


def cpu_families() -> list[str]:
    """The instruction sets that NNTCLI_CPU can name on this CPU."""
    flags = set(cpu_description().split())
    return [name for name, needs in CPU_FAMILIES[machine()].items() if flags >= set(needs.split())]


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that the process may run on, within its container's quota."""
    _libc()
    limits = [len(os.sched_getaffinity(0))]
    version_1 = [cgroups / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
    for files in (version_1, *([folder / "cpu.max"] for folder in _own_cgroups(cgroups))):
        with suppress(OSError, ValueError):  # no such controller, or no quota
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _own_cgroups(root: Path, controller: str = "") -> list[Path]:
    """The process's control group and those above it: of version 1's `controller`, or of 2."""
    own = Path()
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/")) if controller in controllers.split(",") else own
    return [root / controller / group for group in (own, *own.parents)]


def available_bytes(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The most that this process can have resident, within its container's limit."""
    rooms = [1024 * _field(Path("/proc/meminfo"), "MemAvailable:")]
    for controller, limit, usage, prefix in (
        ("", "memory.max", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ):
        for folder in _own_cgroups(cgroups, controller):
            with suppress(OSError, ValueError):  # no such controller, or no limit
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                cached = (f"{prefix}{state}_file" for state in ("active", "inactive"))
                rooms.append(free + sum(_field(folder / "memory.stat", name) for name in cached))
    # Its own pages of files are among those that count as free.
    return min(rooms) + 1024 * _field(STATUS, "RssAnon:")


def resident_bytes() -> int:
    return 1024 * _field(STATUS, "VmRSS:")


def peak_resident_bytes() -> int:
    """Of this process alone; `ru_maxrss` can include a parent's or a child's."""
    return 1024 * _field(STATUS, "VmHWM:")


def blocks_read() -> int:
    """So far, from disks: what the page cache already had does not count."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def is_in_memory(folder: Path) -> bool:
    """Whether its file system is tmpfs or ramfs."""
    status = (ctypes.c_long * 16)()  # struct statfs, which starts with the type
    if _libc().statfs(os.fsencode(folder), status):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return status[0] in (TMPFS_MAGIC, RAMFS_MAGIC)


def run_in_child(function: Callable[[], T]) -> T:
    """In a copy of this process, so that only the result stays in memory."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            die_with_parent()
            with os.fdopen(writer, "wb") as pipe:
                try:
                    pickle.dump(function(), pipe)
                except Exception as error:
                    pickle.dump(error, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as pipe:
            result: T = pickle.load(pipe)
    except EOFError:
        raise RunError("", "a helper process was killed", "Is the system out of memory?") from None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if isinstance(result, Exception):
        raise result
    return result


def die_with_parent() -> None:
    _libc().prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the sole use of a folder. The lock ends with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def open_alone(path: Path) -> IO[bytes]:
    """Made if need be, and locked until it is closed; BlockingIOError if another has it.

    Its holder may rename or remove it, but only before closing it.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.lstat()):
                    return os.fdopen(os.dup(descriptor), "r+b")
        finally:
            os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make its names survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
