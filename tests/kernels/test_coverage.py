"""Runs after the other kernel tests, in their worker: conftest.py moves it to the end."""

from pathlib import Path

import pytest

from nntcli.executable.target import NATIVE
from tests.kernels.bench import ALL_KERNELS, RecordingEngine


@pytest.mark.xdist_group(NATIVE)
def test_every_kernel_has_run_on_the_bench(request):
    config, folder = request.config, Path(__file__).parent
    is_whole = any(folder.is_relative_to(Path(path).resolve()) for path in config.args)
    if not is_whole or any(config.getoption(name, None) for name in ("keyword", "deselect", "lf")):
        pytest.skip("only some of the kernel tests were selected")
    assert ALL_KERNELS - RecordingEngine.kernels_used == set()
