import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nntcli import system
from nntcli.ops.machine_code import MachineCode
from nntcli.runtime.engine import EXECUTOR_KERNELS
from tests.kernels.bench import ALL_KERNELS, op_types

FOREIGN_FAMILIES = sorted({"avx512", "neon"} - set(system.cpu_families()))


@pytest.mark.parametrize("family", FOREIGN_FAMILIES)
def test_kernels_build_for_cpus_that_cannot_be_run_here(tmp_path, family):
    names = [*ALL_KERNELS, *EXECUTOR_KERNELS, "matmul.a.b"]
    environment = os.environ | {"NNTCLI_CPU": family, "NUMBA_OPT": "0"}
    subprocess.run(
        [sys.executable, "-m", "nntcli.kernels", tmp_path, *names], env=environment, check=True
    )
    assert all(MachineCode.read(tmp_path, name) for name in names)


def test_every_op_has_a_kernel_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    names = [kind.__name__ for kind in op_types() if kind.kernel]
    assert [name for name in names if not re.search(rf"\b{name}\b", tests)] == []
