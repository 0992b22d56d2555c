"""Compiled kernels on disk, and the child process that makes the missing ones."""

import os
import re
import signal
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec, source_hash
from pathlib import Path

import platformdirs

from nntcli import system
from nntcli.errors import InputError, RunError
from nntcli.ops.machine_code import MachineCode

PACKAGE = Path(__file__).parents[1]
COMPILER_BYTES = 300 << 20
POLL_SECONDS = 0.25

Waiting = Callable[[str], None]
"""Is told what a long wait is for."""

Progress = Callable[[str, float], None]
"""Is told what is being done, and how much of it, from 0 to 1."""


def load_kernels(
    names: Iterable[str], waiting: Waiting, progress: Progress = lambda what, share: None
) -> dict[str, MachineCode]:
    folder = cache_folder()
    found = {name: MachineCode.read(folder, name) for name in sorted(names)}
    missing = [name for name, code in found.items() if code is None]
    built = _build(folder, missing, waiting, progress) if missing else {}
    return {name: code or built[name] for name, code in found.items()}


def cache_root() -> Path:
    return Path(
        os.environ.get("NNTCLI_CACHE_DIR") or platformdirs.user_cache_dir("nntcli")
    ).absolute()


def cache_folder() -> Path:
    """The folder for this version of the kernels, of Numba and of the CPU; made if possible."""
    folder = (root := cache_root()) / f"kernels-{_fingerprint()}"
    with suppress(OSError):  # a read-only cache still serves what it has
        root.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o755)
    with suppress(OSError):
        status = folder.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise InputError(
                folder,
                "another user can write to this kernel cache, so its code is not safe to run",
                "Delete it, or set NNTCLI_CACHE_DIR to a folder of your own.",
            )
    return folder


def _fingerprint() -> str:
    sources = sorted([*PACKAGE.glob("kernels/**/*.py"), *PACKAGE.glob("ops/**/*.py")])
    for package in ("numba", "llvmlite"):  # importing either would cost more than a whole run
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            raise RunError("", f"{package} is not installed", "Install nntcli again with pip.")
        sources.append(Path(spec.origin).with_name("_version.py"))
    return source_hash(b"\0".join([_cpu().encode(), *map(Path.read_bytes, sources)])).hex()


def _cpu() -> str:
    system.check_cpu()
    if (chosen := os.environ.get("NNTCLI_CPU")) and chosen not in system.cpu_families():
        hint = f"Unset it, or use one of: {', '.join(system.cpu_families())}."
        raise InputError("NNTCLI_CPU", f"this CPU cannot run '{chosen}'", hint)
    return chosen or system.cpu_description()


def _build(
    folder: Path, names: list[str], waiting: Waiting, progress: Progress
) -> dict[str, MachineCode]:
    if not os.access(folder, os.W_OK):
        import tempfile

        waiting(f"The kernel cache {folder} cannot be written; NNTCLI_CACHE_DIR moves it.")
        with tempfile.TemporaryDirectory() as scratch:
            return _build(Path(scratch), names, waiting, progress)
    count = f"{len(names)} kernel{'s' * (len(names) > 1)}"
    waiting(
        f"Compiling {count} for this CPU, once. That takes some seconds and up to "
        f"{COMPILER_BYTES >> 20} MiB, outside any memory budget; `nntcli compile` does it ahead."
    )
    with system.locked(folder):
        # Another process may have built some while this one waited for the lock.
        if unbuilt := [name for name in names if MachineCode.read(folder, name) is None]:
            _run_compiler(folder, unbuilt, progress)
    kernels = {name: code for name in names if (code := MachineCode.read(folder, name))}
    if len(kernels) < len(names):
        raise RunError(folder, "compiled kernels cannot be read back", "Is the disk full?")
    return kernels


def _run_compiler(folder: Path, names: list[str], progress: Progress) -> None:
    import subprocess

    # The cache key knows nothing of the user's Numba settings, so they must not count.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"  # each kernel is optimized once, when it is whole
    # -P and the folder keep the child from importing anything out of the user's folder.
    command = [sys.executable, "-P", "-m", "nntcli.kernels", str(folder), *names]
    pipe, errors = subprocess.PIPE, None
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=pipe, text=True
    ) as child:
        try:
            while errors is None:
                built = sum(MachineCode.read(folder, name) is not None for name in names)
                progress("compiling kernels", built / len(names))
                with suppress(subprocess.TimeoutExpired):
                    _, errors = child.communicate(timeout=POLL_SECONDS)
        finally:
            child.kill()  # if a signal has ended the wait
    progress("", 1)
    if child.returncode:
        # What follows the traceback's indented lines.
        message = re.split(r"(?m)^Traceback.*\n(?: .*\n)+", errors)[-1].strip()
        reason = message or f"status {child.returncode}"
        hint = f"It needs up to {COMPILER_BYTES >> 20} MiB; run `nntcli compile` with more memory."
        is_killed = child.returncode == -signal.SIGKILL
        raise RunError(folder, f"the kernel compiler failed: {reason}", hint * is_killed)
