import subprocess
import sys

import pytest

from nntcli import system
from nntcli.executable.format import EXECUTOR_KERNELS
from nntcli.executable.target import target_named
from nntcli.kernels.cache import (
    COMPILER_BYTES,
    KernelCache,
    compiler_environment,
    read_kernel,
    write_kernel,
)
from tests.kernels.bench import ALL_KERNELS

BY_FAMILY = {
    "avx512": "avx512",
    "neon": pytest.param("cortex-a72", marks=pytest.mark.xdist_group("aarch64")),
}
FOREIGN_CPUS = [cpu for family, cpu in BY_FAMILY.items() if family not in system.cpu_families()]
# Through a small process, for a child's peak starts at its parent's size.
PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cpu", FOREIGN_CPUS)
def test_kernels_build_for_cpus_that_cannot_be_run_here(tmp_path, cpu):
    """conftest.py moves it to the start, since the tests under QEMU use what it has built."""
    names = [*ALL_KERNELS, *EXECUTOR_KERNELS, "matmul.a=float16.b=float16"]
    cache = KernelCache(target_named(cpu, ""))
    environment = compiler_environment(cache.target)
    command = [sys.executable, "-c", PEAK_OF, sys.executable, "-m", "nntcli.kernels", tmp_path]
    peak = subprocess.check_output([*command, *names], env=environment)
    assert 1024 * int(peak) <= COMPILER_BYTES
    assert all(read_kernel(tmp_path, name) for name in names)
    with system.locked(cache.folder):
        for name in cache.missing(names):
            write_kernel(cache.folder, name, read_kernel(tmp_path, name))
