"""The innermost loops of aarch64 code do no needless work, which an emulator would not show."""

import numpy as np
import pytest

from nntcli.executable.target import CORES
from nntcli.kernels.cache import KernelCache
from tests.kernels.test_dot_tiles import COUNTERS, EMULATED_CORES, Tiles, count_aarch64

pytestmark = pytest.mark.slow

# Each is the mask of the bits that name no operand, and their value.
BRANCH = 0x1C000000, 0x14000000
BRANCH_BACK_IF = 0xFF800010, 0x54800000
FMLA = (0xFFE0FC00, 0x4E20CC00), (0xFFC0F400, 0x4F801000)
FMUL = 0xFFE0FC00, 0x6E20DC00  # activations have it, and tiles do not
STACK_ACCESS = 0x0A0003E0, 0x080003E0  # a load or store whose base is sp
MOVK = 0x7F800000, 0x72800000  # part of making a constant
REPEAT = (0xFF60F000, 0x4D40C000), (0xFFE0FC00, 0x4E000400)  # ld1r, and dup from a lane


def straight_loops(code):
    """The code of each loop whose only branch is its last instruction."""
    words = np.frombuffer(code, np.uint32, len(code) // 4)
    for last in np.flatnonzero(words & BRANCH_BACK_IF[0] == BRANCH_BACK_IF[1]):
        first = last + (int(words[last]) >> 5 & 0x7FFFF) - 2**19
        loop = words[max(first, 0) : last + 1].tobytes()
        if count_aarch64(loop, BRANCH) == 1:
            yield loop


def count_products(loop):
    dots = ("smull", "sdot", "smmla", "bfdot")
    return count_aarch64(loop, *FMLA) + sum(COUNTERS[name](loop) for name in dots)


def arithmetic_loops(kernel):
    return [loop for loop in straight_loops(kernel.code) if count_products(loop) >= 8]


def built_for_a72(name):
    return KernelCache(CORES["cortex-a72"]).get([name])[name]


def check_tiles(kernel):
    tiles = [loop for loop in arithmetic_loops(kernel) if not count_aarch64(loop, FMUL)]
    assert 24 in map(count_products, tiles)
    for loop in tiles:
        assert not count_aarch64(loop, STACK_ACCESS)
        if not COUNTERS["smull"](loop):  # the others can multiply by one lane
            assert not count_aarch64(loop, *REPEAT)


@pytest.mark.parametrize("name", ["matmul", "attend"])
@pytest.mark.xdist_group("aarch64")
def test_a_float32_tile_neither_spills_nor_repeats_its_factors(name):
    check_tiles(built_for_a72(name))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in EMULATED_CORES]
)
def test_a_low_precision_tile_neither_spills_nor_repeats_its_factors(family):
    check_tiles(Tiles(family).sweep)


@pytest.mark.xdist_group("aarch64")
def test_an_activation_makes_its_constants_before_its_loop():
    loops = arithmetic_loops(built_for_a72("matmul"))
    activations = [loop for loop in loops if count_aarch64(loop, FMUL)]
    assert len(activations) >= 10
    assert not count_aarch64(b"".join(activations), MOVK)


@pytest.mark.parametrize("name", ["matmul", "depthwise_convolve"])
@pytest.mark.xdist_group("aarch64")
def test_no_multiply_add_directly_follows_a_load_or_store(name):
    """That is erratum 835769 of Cortex-A53."""
    kernel = built_for_a72(name)
    words = np.frombuffer(kernel.code, np.uint32, len(kernel.code) // 4)
    accesses_memory = words & 0x0A000000 == 0x08000000
    multiplies_and_adds = (words & 0xFF400000 == 0x9B000000) & (words >> 10 & 31 != 31)
    assert multiplies_and_adds.any()
    assert not (accesses_memory[:-1] & multiplies_and_adds[1:]).any()
