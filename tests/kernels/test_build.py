import subprocess
import sys

import pytest

from nntcli import system
from nntcli.executable.format import EXECUTOR_KERNELS
from nntcli.executable.target import FAMILIES
from nntcli.kernels.cache import COMPILER_BYTES, compiler_environment, read_kernel
from tests.kernels.bench import ALL_KERNELS

FOREIGN_FAMILIES = sorted({"avx512", "neon"} - set(system.cpu_families()))
# Through a small process, for a child's peak starts at its parent's size.
PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", FOREIGN_FAMILIES)
def test_kernels_build_for_cpus_that_cannot_be_run_here(tmp_path, family):
    names = [*ALL_KERNELS, *EXECUTOR_KERNELS, "matmul.a=float16.b=float16"]
    environment = compiler_environment(FAMILIES[family])
    command = [sys.executable, "-c", PEAK_OF, sys.executable, "-m", "nntcli.kernels", tmp_path]
    peak = subprocess.check_output([*command, *names], env=environment)
    assert 1024 * int(peak) <= COMPILER_BYTES
    assert all(read_kernel(tmp_path, name) for name in names)
