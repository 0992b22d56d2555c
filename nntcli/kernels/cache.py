"""Compiled kernels on disk, and the child process that makes the missing ones.

The cache has a folder for each target and each version of the kernels' sources. Nothing else goes
into the folder's name, so a folder that one machine has built serves another.
"""

import json
import os
import re
import signal
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from zlib import crc32

from nntcli import system
from nntcli.errors import InputError, RunError
from nntcli.executable.format import MachineCode
from nntcli.executable.target import FAMILIES, NATIVE, Target, target_named
from nntcli.ops.machine_code import digest, sources_digest

PACKAGE = Path(__file__).parents[1]
SOURCES = "cpu_features.py", "executable/**/*.py", "kernels/**/*.py", "ops/**/*.py"
"""All that kernels import."""

TARGET_VARIABLE = "NNTCLI_COMPILER_TARGET"  # carries the Target to the child process
COMPILER_BYTES = 300 << 20
POLL_SECONDS = 0.25

Waiting = Callable[[str], None]
"""Receives a message that says what a long wait is for."""

Progress = Callable[[str, float], None]
"""Receives what is being done, and how much of it is done, from 0 to 1."""


def cache_root() -> Path:
    if stated := os.environ.get("NNTCLI_CACHE_DIR"):
        return Path(stated).absolute()
    caches = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not caches.is_absolute():  # the XDG specification says to ignore such a value
        caches = Path(os.path.expanduser("~/.cache"))  # noqa: PTH111 (pathlib's needs a home)
    return caches.absolute() / "nntcli"


def chosen_target() -> Target:
    """The one that NNTCLI_CPU names, or else this machine's own CPU."""
    system.check_cpu()
    return target_named(os.environ.get("NNTCLI_CPU") or NATIVE, "NNTCLI_CPU")


def folder_for(target: Target) -> Path:
    key = digest(json.dumps([target, _own_sources_digest()]).encode())
    return cache_root() / f"kernels-{target.name}-{key}"


@cache
def _own_sources_digest() -> list[str]:
    return [sources_digest(PACKAGE, pattern) for pattern in SOURCES]


class KernelCache:
    """The kernels for one target."""

    def __init__(
        self,
        target: Target,
        waiting: Waiting = lambda message: None,
        progress: Progress = lambda what, share: None,
    ) -> None:
        self.target, self._waiting, self._progress = target, waiting, progress
        self._known: dict[str, MachineCode] = {}

    def for_target(self, target: Target) -> "KernelCache":
        return KernelCache(target, self._waiting, self._progress)

    @cached_property
    def folder(self) -> Path:
        """It is made if that is possible; a read-only cache still serves what it has."""
        folder = folder_for(self.target)
        with suppress(OSError):
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o755)
        _check_owner(folder)
        return folder

    def get(self, names: Iterable[str]) -> dict[str, MachineCode]:
        """Those that the cache lacks are compiled first."""
        wanted = sorted(set(names))
        if missing := self.missing(wanted):
            self._known |= self._build(self.folder, missing)
        return {name: self._known[name] for name in wanted}

    def missing(self, names: Iterable[str]) -> list[str]:
        """Those that would have to be compiled."""
        wanted = sorted(set(names))
        self._known |= _read_all(self.folder, (name for name in wanted if name not in self._known))
        if self.target.cpu == NATIVE and self.target.architecture == "aarch64":
            self._borrow(wanted)
        return [name for name in wanted if name not in self._known]

    def _borrow(self, names: list[str]) -> None:
        """Takes missing kernels from the folders that were built elsewhere for this CPU's families.

        All aarch64 CPUs have one vector width, so only a kernel with older dot products is slower.
        On x86-64, any kernel might have half the speed.
        """
        for family in (FAMILIES[name] for name in reversed(system.cpu_families())):
            missing = (name for name in names if name not in self._known)
            usable = [name for name in missing if family.serves(self.target, name)]
            if kernels := _read_all(folder_for(family), usable):
                _check_owner(folder_for(family))
                self._known |= kernels

    def _build(self, folder: Path, names: list[str]) -> dict[str, MachineCode]:
        if not os.access(folder, os.W_OK):
            import tempfile

            self._waiting(
                f"The kernel cache {folder} cannot be written; NNTCLI_CACHE_DIR moves it."
            )
            with tempfile.TemporaryDirectory() as scratch:
                return self._build(Path(scratch), names)
        count = "1 kernel" if len(names) == 1 else f"{len(names)} kernels"
        cpu = "this CPU" if self.target.cpu == NATIVE else f"{self.target.name} CPUs"
        self._waiting(
            f"Compiling {count} for {cpu}, once. That takes some seconds and up to "
            f"{COMPILER_BYTES >> 20} MiB, outside any memory budget. "
            "`nntcli compile` builds a run's kernels ahead."
        )
        with system.locked(folder):
            # Another process may have built some while this one waited for the lock.
            if unbuilt := [name for name in names if not read_kernel(folder, name)]:
                self._run_compiler(folder, unbuilt)
        kernels = _read_all(folder, names)
        if len(kernels) < len(names):
            raise RunError(folder, "compiled kernels cannot be read back", "Is the disk full?")
        return kernels

    def _run_compiler(self, folder: Path, names: list[str]) -> None:
        import subprocess

        # -P and the folder keep the child from importing anything out of the user's folder.
        command = [sys.executable, "-P", "-m", "nntcli.kernels", str(folder), *names]
        errors = None
        with subprocess.Popen(
            command,
            cwd=folder,
            env=compiler_environment(self.target),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as child:
            try:
                while errors is None:
                    self._progress("compiling kernels", len(_read_all(folder, names)) / len(names))
                    with suppress(subprocess.TimeoutExpired):
                        _, errors = child.communicate(timeout=POLL_SECONDS)
            finally:
                child.kill()  # if a signal has ended the wait
        self._progress("", 1)
        if child.returncode:
            raise _compiler_failure(folder, child.returncode, errors)


def _check_owner(folder: Path) -> None:
    with suppress(OSError):
        status = folder.stat()
        is_own = status.st_uid in (0, os.geteuid())
        if not is_own or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise InputError(
                folder,
                "another user can write to this kernel cache, so its code is not safe to run",
                "Delete it, or set NNTCLI_CACHE_DIR to a folder of your own.",
            )


def compiler_environment(target: Target) -> dict[str, str]:
    # The folder's name does not cover the user's Numba settings, so they must have no effect.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"  # each kernel is optimized once, when it is whole
    environment[TARGET_VARIABLE] = json.dumps(target)
    return environment


def _compiler_failure(folder: Path, status: int, errors: str) -> RunError:
    after_traceback = re.split(r"(?m)^Traceback.*\n(?: .*\n)+", errors)[-1].strip()
    cause = f"the kernel compiler failed: {after_traceback or f'status {status}'}"
    if status != -signal.SIGKILL:
        return RunError(folder, cause)
    hint = f"It needs up to {COMPILER_BYTES >> 20} MiB; run `nntcli compile` with more memory."
    return RunError(folder, cause, hint)


def write_kernel(folder: Path, name: str, kernel: MachineCode) -> None:
    """The file is a checksum, a line of JSON and the code. Readers notice if it is cut short."""
    body = json.dumps([name, kernel.entry, kernel.parameters]).encode() + b"\n" + kernel.code
    path = folder / f"{name}.kernel"
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        file.write(_checksum(body) + body)


def read_kernel(folder: Path, name: str) -> MachineCode | None:
    """None if the file is missing or damaged."""
    try:
        content = (folder / f"{name}.kernel").read_bytes()
    except OSError:
        return None
    checksum, body = content[:4], content[4:]
    header, _, code = body.partition(b"\n")
    if not code or checksum != _checksum(body):
        return None
    stored_name, entry, parameters = json.loads(header)
    return MachineCode(code, entry, parameters) if stored_name == name else None


def _read_all(folder: Path, names: Iterable[str]) -> dict[str, MachineCode]:
    return {name: kernel for name in names if (kernel := read_kernel(folder, name))}


def _checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(4, "little")
