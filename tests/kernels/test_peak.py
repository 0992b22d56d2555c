import numpy as np
import pytest

from nntcli.kernels.peak.schedule import PEAKS

PRODUCTS_IN_A_LANE = {"vdpbf16ps": 2, "bfdot": 2, "float32": 1, "smmla": 8}


@pytest.mark.parametrize("dtype", PEAKS)
def test_each_task_counts_a_tile_of_instructions_in_each_round(bench, dtype):
    counts = bench.given(np.zeros(5))
    bench.run(PEAKS[dtype](counts, rounds=7))
    target = bench.engine.kernel_cache.target
    instruction = {"bfloat16": target.bfloat16, "qint8": target.int8}.get(dtype, dtype)
    products = target.lanes * PRODUCTS_IN_A_LANE.get(instruction, 4)
    np.testing.assert_array_equal(bench[counts], 7 * (target.registers * 3 // 4) * 2 * products)
