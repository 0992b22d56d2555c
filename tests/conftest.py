"""Fixtures for all tests, and the set-up of a run of the whole suite."""

import compileall
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nntcli import system
from nntcli.engine import Engine
from nntcli.executable.format import EXECUTOR_KERNELS
from nntcli.kernels.cache import (
    PACKAGE,
    KernelCache,
    chosen_target,
    compiler_environment,
    read_kernel,
)
from tests.data.reader import Reader
from tests.kernels.bench import ALL_KERNELS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or else ONNX Runtime reports its use to its makers


def is_whole_suite(config):
    """Whether the tests are selected only by whether they are slow."""
    names_tests = config.args_source is config.ArgsSource.ARGS or config.option.keyword
    return not names_tests and "slow" in config.option.markexpr


def pytest_xdist_auto_num_workers(config):
    """A few tests run sooner in one process, where `-s` and `--pdb` work too."""
    return system.usable_cpus() if is_whole_suite(config) else 0


def pytest_sessionstart(session):
    config = session.config
    if hasattr(config, "workerinput") or config.option.collectonly:
        return
    # Where PYTHONDONTWRITEBYTECODE is set, each command would otherwise compile the sources again.
    compileall.compile_dir(PACKAGE, quiet=2)
    if is_whole_suite(config):
        build_kernels_on_all_cpus()


def build_kernels_on_all_cpus():
    """The cache runs one compiler at a time, so the workers would wait for each other."""
    cache, cpus = KernelCache(chosen_target()), system.usable_cpus()
    names = sorted({*ALL_KERNELS, *EXECUTOR_KERNELS})
    missing = [name for name in names if not read_kernel(cache.folder, name)]
    shares = [missing[first::cpus] for first in range(min(cpus, len(missing)))]

    def build(share):
        # A kernel that fails here fails again, with its message, in the tests that need it.
        command = [sys.executable, "-m", "nntcli.kernels", cache.folder, *share]
        subprocess.run(command, env=compiler_environment(cache.target), capture_output=True)

    with system.locked(cache.folder), ThreadPoolExecutor(cpus) as pool:
        list(pool.map(build, shares))


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def engine():
    with Engine(threads=3) as engine:
        yield engine


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def reader(folder, engine):
    return Reader(engine)
