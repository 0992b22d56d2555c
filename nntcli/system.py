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
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, TypeVar

from nntcli.cpu_features import ARM_FEATURES
from nntcli.errors import InputError, RunError

T = TypeVar("T")

PR_SET_PDEATHSIG = 1
M_MMAP_THRESHOLD = -3
TMPFS_MAGIC, RAMFS_MAGIC = 0x01021994, 0x858458F6
PROC = Path("/proc")
USUALLY_COPIED = 0.2  # the share of its parent's pages that a child writes to, as measured

CPU_FAMILIES = {
    "x86_64": {
        "sse": "sse4_2",
        "avx2": "avx2 fma bmi2",
        "avx2-vnni": "avx2 fma bmi2 avx_vnni",
        "avx512": "avx512vl avx512bw avx512dq",
        "avx512-vnni": "avx512vl avx512bw avx512dq avx512_vnni",
        "avx512-bf16": "avx512vl avx512bw avx512dq avx512_vnni avx512_bf16",
    },
    "aarch64": {"neon": "", "neon-dot": "asimddp", "neon-i8mm": "asimddp i8mm bf16"},
}
"""The features that each family needs, as Linux names them."""


def machine() -> str:
    return os.uname().machine


@cache
def _libc() -> ctypes.CDLL:
    if sys.platform != "linux" or machine() not in CPU_FAMILIES or sys.maxsize < 2**32:
        raise RunError("", "nntcli's kernels run only on 64-bit Linux, on x86-64 and aarch64")
    return ctypes.CDLL(None, use_errno=True)


def c_function_address(name: str) -> int:
    return ctypes.cast(_libc()[name], ctypes.c_void_p).value or 0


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
    """Copies code to executable pages. Mapping its file would fail on a noexec mount."""
    pages = allocate(len(code))
    pages.write(code)
    address, size = ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(len(code))
    if _libc().mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise RunError("", f"the system does not let nntcli run its compiled kernels: {reason}")
    return pages


def cpu_description() -> str:
    """The CPU's model and features, which decide what code it can run and runs best."""
    _libc()
    wanted = ("vendor_id", "model name", "flags", "CPU implementer", "CPU part", "Features")
    with (PROC / "cpuinfo").open() as lines:
        return "".join(sorted({line for line in lines if line.startswith(wanted)}))


def check_cpu() -> None:
    """Without SSE4.1, a kernel would have to call the C library to round a vector."""
    if sys.platform != "linux" or machine() != "x86_64":
        return
    with (PROC / "cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), None)
    if flags and "sse4_1" not in flags.split():
        hint = "In a virtual machine, choose the CPU type 'host' or 'x86-64-v2'."
        raise InputError("", "this CPU lacks SSE4.1, which nntcli's kernels need", hint)


def cpu_families() -> list[str]:
    """The families of CPUs whose code this one can run."""
    flags = arm_features() if machine() == "aarch64" else set(cpu_description().split())
    return [name for name, needs in CPU_FAMILIES[machine()].items() if flags >= set(needs.split())]


def arm_features() -> set[str]:
    """This CPU's. Not from /proc/cpuinfo, which under an emulator may describe the host."""
    entry_of = _libc().getauxval
    entry_of.restype = ctypes.c_ulong
    return {name for name, (entry, bit) in ARM_FEATURES.items() if entry_of(entry) >> bit & 1}


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that the process may run on, within its container's quota."""
    _libc()
    limits = [len(os.sched_getaffinity(0))]
    for controller, names in (
        ("", ["cpu.max"]),
        ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ):
        for folder in _own_cgroups(cgroups, controller):
            with suppress(OSError, ValueError):  # no such controller, or no quota
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def _own_cgroups(root: Path, controller: str = "") -> list[Path]:
    """The folders of the process's control group and of those above it.

    They are those of cgroup v1's `controller`, or those of v2 if none is named.

    In a container, the mount may start at any of those above, so only the path's end may exist.
    """
    own, mounts = Path(), {controller}
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in (names := controllers.split(",")):
                own = Path(path.lstrip("/"))
                # Controllers that are mounted together name the folder together: cpu,cpuacct.
                mounts |= {controllers, ",".join(reversed(names))}
    endings = [Path(*own.parts[start:]) for start in range(len(own.parts) + 1)]
    folders = []
    for mount in (root / name for name in mounts):
        found = next((each for each in endings if os.path.isdir(mount / each)), Path())  # noqa: PTH112
        folders += [mount / group for group in (found, *found.parents)]
    return folders


def available_bytes(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The most that this process can have resident, within its container's limit."""
    rooms = [_sizes_in("meminfo")["MemAvailable"]]
    for controller, limit, usage, prefix in (
        ("", "memory.max", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ):
        for folder in _own_cgroups(cgroups, controller):
            with suppress(OSError, ValueError):  # no such controller, or no limit
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                cached = (f"{prefix}{state}_file" for state in ("active", "inactive"))
                rooms.append(free + sum(_field(folder / "memory.stat", name) for name in cached))
    # The process's file-backed pages already count as free, so only the others are added.
    return min(rooms) + _anonymous_bytes()


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


@dataclass
class _Usage:
    """What the kernel does not record of this process's memory, in bytes."""

    inherited_peak: int  # `ru_maxrss` starts at the peak of the program that started this one
    sampled_peak: int = 0
    peak_with_children: int = 0
    parent: int = 0  # in a child of `run_in_child`: the parent's anonymous memory


def _maximum_rss() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_usage = _Usage(_maximum_rss())


def resident_bytes() -> int:
    """A child of `run_in_child` includes its parent's memory, with shared pages counted once."""
    return _own_resident_bytes() + _parents_own_bytes()


def peak_resident_bytes() -> int:
    """The most that this process and a child of `run_in_child` have held together."""
    return max(_own_peak_bytes() + _parents_own_bytes(), _usage.peak_with_children)


@cache
def coarse_page_bytes() -> int:
    """gVisor makes memory resident 2 MiB at a time. Elsewhere this is 0."""
    return 0 if "RssAnon" in _sizes_in("self/status") else 2**21


def note_peak() -> None:
    """Samples the resident size. Call it before freeing much, as some systems record no peak."""
    _own_resident_bytes()


def forget_children() -> None:
    """Stops counting the children that have ended towards the peak."""
    _usage.peak_with_children = 0


def _own_resident_bytes() -> int:
    size = _sizes_in("self/status")["VmRSS"]
    _usage.sampled_peak = max(_usage.sampled_peak, size)
    return size


def _own_peak_bytes() -> int:
    if peak := _sizes_in("self/status").get("VmHWM"):
        return peak
    # gVisor has no such line.
    note_peak()
    peak = _maximum_rss()
    return max(peak, _usage.sampled_peak) if peak > _usage.inherited_peak else _usage.sampled_peak


def _parents_own_bytes() -> int:
    """The parent's data that this child no longer shares: a page that either writes is copied.

    Library code that only the waiting parent maps is left out, as the system can drop it.
    """
    if not _usage.parent:
        return 0
    try:
        sizes = _sizes_in("self/smaps_rollup")
    except OSError:  # gVisor, or Linux before 4.14
        return int(USUALLY_COPIED * _usage.parent)
    return max(_usage.parent - (sizes["Anonymous"] - sizes["Private_Dirty"]), 0)


def _anonymous_bytes() -> int:
    """The resident memory that no file backs. Where the system does not say, all of it."""
    status = _sizes_in("self/status")
    return status.get("RssAnon", status["VmRSS"])


def _sizes_in(name: str) -> dict[str, int]:
    """The lines of a file in /proc that give a size, in bytes."""
    lines = map(str.split, (PROC / name).read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): 1024 * int(words[1]) for words in lines if words[2:] == ["kB"]}


def release_free_memory() -> None:
    """glibc keeps freed memory for later. musl returns it at once, and has no such function."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def bypass_heap_for_large_blocks() -> None:
    """From now on, `free` returns each large block at once. glibc would keep those up to 32 MiB."""
    with suppress(AttributeError):  # musl has no such setting, and keeps none
        _libc().mallopt(M_MMAP_THRESHOLD, 2**18)


def blocks_read() -> int:
    """How many blocks the process has read from disks. Hits in the page cache do not count."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def is_in_memory(folder: Path) -> bool:
    """Whether the folder is on tmpfs or ramfs."""
    status = (ctypes.c_long * 16)()  # struct statfs, which starts with the type
    if _libc().statfs(os.fsencode(folder), status):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return status[0] in (TMPFS_MAGIC, RAMFS_MAGIC)


def run_in_child(function: Callable[[], T]) -> T:
    """Calls the function in a fork of this process, so only its result stays in memory."""
    held = _anonymous_bytes() + _parents_own_bytes()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _send_result(function, writer, held)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as pipe:
            result: T = pickle.load(pipe)
            peak = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        raise RunError("", "a helper process was killed", "Is the system out of memory?") from None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    _usage.peak_with_children = max(_usage.peak_with_children, peak)
    if isinstance(result, Exception):
        raise result
    return result


def _send_result(function: Callable[[], object], writer: int, parent_bytes: int) -> None:
    """The child's part: it sends the result or the exception, and then its peak."""
    global _usage
    die_with_parent()
    _usage = _Usage(inherited_peak=0, parent=parent_bytes)
    with os.fdopen(writer, "wb") as pipe:
        try:
            pickle.dump(function(), pipe)
        except Exception as error:
            pickle.dump(error, pipe)
        pickle.dump(peak_resident_bytes(), pipe)


def die_with_parent() -> None:
    _libc().prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for an exclusive lock on a folder, which the end of the process also releases."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def open_alone(path: Path) -> IO[bytes]:
    """Opens or creates a file, and locks it until it is closed.

    Raises BlockingIOError if another process has the lock. The process that has it may rename or
    remove the file, but only before closing it.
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
    """Makes the folder's entries survive a power cut, if the file system supports that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
