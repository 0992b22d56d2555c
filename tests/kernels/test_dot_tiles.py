"""The low-precision tiles of every target, beside float64 products of the same rounded factors."""

import re
import shutil
from itertools import product

import numpy as np
import pytest

from nntcli import system
from nntcli.executable.target import FAMILIES, NATIVE, WIDENING, native_target
from nntcli.kernels.cache import KernelCache
from nntcli.ops.dtypes import BFLOAT16
from nntcli.ops.machine_code import foreign_name
from nntcli.ops.packing import FILTER_BLOCK, PANEL_COLUMNS
from tests.harness import ROOT
from tests.kernels.machines import QEMU, run_kernel

TARGETS = FAMILIES | {"avx": FAMILIES["avx2"]._replace(cpu="sandybridge")}
EMULATED_CORES = {"neon": "cortex-a72", "neon-dot": "cortex-a76", "neon-i8mm": "max"}
WITHOUT_FMA = {"sse", "avx"}

BFLOAT16_TILE, QINT8_TILE, Q4_0_TILE = range(3)
EPSILON, SMALLEST_NORMAL = 2.0**-23, 2.0**-126
COLUMNS = 128


class Tiles:
    """The kernels of tile_kernels.py for one target."""

    def __init__(self, name):
        self.name, self.target = name, TARGETS.get(name) or native_target()
        self.core = EMULATED_CORES.get(name)
        if self.core and not shutil.which(QEMU):
            pytest.skip(f"needs {QEMU}, which is in Debian's qemu-user")
        runnable = {NATIVE, *system.cpu_families()}
        if not self.core and {"avx": "avx2"}.get(name, name) not in runnable:
            pytest.skip(f"this CPU cannot run {name}")
        sweep, convert = (
            foreign_name("tests.kernels.tile_kernels", n) for n in ("sweep", "convert")
        )
        names = [sweep, f"{convert}.out=bfloat16"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
            self.sweep, self.convert = map(KernelCache(self.target).get(names).get, names)

    def multiply(self, kind, a, panels, width, lines=0, initial=0):
        """a[height, blocks, words] are stored in another order, with gaps between the blocks."""
        height, blocks, words = a.shape
        stored = np.full((blocks, height, words + 1), -1, np.int32)
        stored[::-1, :, :words] = a.transpose(1, 0, 2)
        sums = np.zeros((height + height % 2, width), np.float32)
        sums[:height] = initial
        return run_kernel(
            self.sweep,
            self.core,
            "sums",
            kind=kind,
            sums=sums,
            a=stored,
            rows=np.arange(height) * (words + 1),
            depth=np.arange(blocks)[::-1] * height * (words + 1),
            b=panels,
            stride=panels[0].nbytes // 4,
            height=height,
            width=width,
            blocks=blocks,
            lines=lines,
        )[:height]

    def bfloat16(self, a, b, initial=0):
        words = BFLOAT16.encode(a).view(np.int32)[..., None]
        panels = in_panels(BFLOAT16.encode(b), per_word=2)
        return self.multiply(BFLOAT16_TILE, words, panels, b.shape[1], initial=initial)

    def quantized(self, a, a_scales, b, b_scales=None, initial=0):
        """a[height, blocks, values] and b[blocks, values, width]. With `b_scales`, b is q4_0."""
        blocks, values, width = b.shape
        heads = [np.float32(a_scales).view(np.int32), np.int32(-128 * a.sum(axis=2))]
        words = np.dstack([*heads, np.int8(a).view(np.int32)])
        if b_scales is None:
            panels = in_panels(np.int8(b).reshape(-1, width), per_word=4)
            return self.multiply(QINT8_TILE, words, panels, width, values // 4, initial)
        lower, upper = np.moveaxis(b.reshape(-1, 2, 4, width) & 15, 1, 0)
        lines = in_panels(np.uint8(lower | upper << 4).reshape(-1, width), per_word=4)
        scales = in_panels(np.float16(b_scales), per_word=1).view(np.uint8)
        panels = np.dstack([part.reshape(len(lines), blocks, -1) for part in (lines, scales)])
        return self.multiply(Q4_0_TILE, words, panels, width, initial=initial)

    @property
    def shapes(self):
        """Between them, they have every height and width of tile, after a whole one or alone."""
        vectors = range(1, self.target.registers // 8 + 1)
        return product((1, 4, 11), (64 + count * self.target.lanes for count in vectors))


def in_panels(matrix, per_word):
    """[panels, lines, PANEL_COLUMNS, per_word] from [depth, columns]."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % PANEL_COLUMNS)))
    split = padded.reshape(len(matrix) // per_word, per_word, -1, PANEL_COLUMNS)
    return np.ascontiguousarray(split.transpose(2, 0, 3, 1))


@pytest.fixture(
    scope="module",
    params=[
        NATIVE,
        *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.xdist_group(n)]) for n in TARGETS),
    ],
)
def tiles(request):
    return Tiles(request.param)


def flushed(values):
    return np.where(np.abs(values) < SMALLEST_NORMAL, 0, np.float64(values))


def as_bfloat16(values):
    return BFLOAT16.decode(BFLOAT16.encode(np.float32(values)))


def check_sums(actual, terms):
    """Each of terms[height, width, count] may cost one rounding, or be flushed to zero."""
    with np.errstate(invalid="ignore", over="ignore"):
        expected = np.float32(terms.sum(axis=2))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    bound = terms.shape[2] * (EPSILON * np.abs(terms[is_finite]).sum(axis=1) + SMALLEST_NORMAL)
    assert (np.abs(actual[is_finite] - expected[is_finite]) <= bound).all()


def quantized_terms(a, a_scales, b, b_scales=None):
    dots = np.einsum("ikv,kvj->ijk", a, b)
    with np.errstate(invalid="ignore"):
        scaled = dots if b_scales is None else dots * np.float64(np.float16(b_scales)).T
        return scaled * flushed(np.float32(a_scales))[:, None]


def test_bfloat16_in_every_shape(tiles, random):
    for (height, width), depth in product(tiles.shapes, (2, 74)):
        a = as_bfloat16(random.standard_normal((height, depth)))
        b = as_bfloat16(random.standard_normal((depth, width)))
        initial = random.standard_normal((height, width), np.float32)
        terms = np.dstack([np.float64(a)[:, None] * b.T, initial])
        check_sums(tiles.bfloat16(a, b, initial), terms)


def test_bfloat16_sums_have_all_the_digits_of_float32(tiles, random):
    a, b = random.integers(-255, 256, (6, 256)), random.integers(-255, 256, (256, COLUMNS))
    a[0], b[:, 0] = 255, 255  # their sum is just below 2^24
    np.testing.assert_array_equal(tiles.bfloat16(a, b), a @ b)


@pytest.mark.parametrize("position", [0, 1])
def test_bfloat16_at_the_ends_of_its_range(tiles, position):
    """Each value meets each other one. Its neighbour in the word must not disturb it."""
    sizes = [0, 1e-39, 1.2e-38, 1e-19, 1, 1e19, 3.38e38, np.inf]
    values = as_bfloat16([*sizes, *(-size for size in sizes[1:]), np.nan])
    a = np.full((values.size, 2), 2 - 2**-7, np.float32)  # every bit of the mantissa is set
    b = np.zeros((2, values.size), np.float32)
    a[:, position], b[position] = values, values
    with np.errstate(invalid="ignore"):
        terms = flushed(a)[:, None] * flushed(b).T
    check_sums(tiles.bfloat16(a, b), terms)
    check_sums(tiles.bfloat16(b.T.copy(), a.T), terms.transpose(1, 0, 2))


@pytest.mark.parametrize(("values", "is_q4_0"), [(4, False), (20, False), (64, False), (32, True)])
def test_integers_in_every_shape(tiles, random, values, is_q4_0):
    blocks, weights = 3, (-8, 8) if is_q4_0 else (-127, 128)
    for height, width in tiles.shapes:
        factors = (
            random.integers(-127, 128, (height, blocks, values)),
            random.random((height, blocks)),
            random.integers(*weights, (blocks, values, width)),
            random.standard_normal((blocks, width)) if is_q4_0 else None,
        )
        initial = random.standard_normal((height, width), np.float32)
        terms = np.dstack([quantized_terms(*factors), initial])
        check_sums(tiles.quantized(*factors, initial), terms)


@pytest.mark.parametrize(
    ("values", "weights", "b_scales"),
    [(FILTER_BLOCK, (-127, 127), None), (32, (-8, 7), np.ones((1, COLUMNS)))],
    ids=["qint8", "q4_0"],
)
def test_the_largest_integers_do_not_saturate(tiles, random, values, weights, b_scales):
    a, b = random.choice((-127, 127), (6, 1, values)), random.choice(weights, (1, values, COLUMNS))
    a[0], a[1], b[..., 0], b[..., 1] = -127, 127, *weights
    np.testing.assert_array_equal(tiles.quantized(a, np.ones((6, 1)), b, b_scales), a[:, 0] @ b[0])


@pytest.mark.parametrize("is_q4_0", [False, True])
def test_scales_at_the_ends_of_their_range(tiles, random, is_q4_0):
    a_scales = np.array([[0, 1e-39, 2e-38, 1e-20, 1, 1e25, 3e38, np.inf, np.nan]]).T
    halves = [0, 6e-8, -6e-5, 1, -65504, 65504, np.inf, np.nan]  # 6e-8 is a denormal float16
    a, b = random.integers(-127, 128, (a_scales.size, 1, 32)), random.integers(-8, 8, (1, 32, 64))
    b[..., -9:] = 0
    factors = a, a_scales, b, np.resize(halves, (1, 64)) if is_q4_0 else None
    check_sums(tiles.quantized(*factors), quantized_terms(*factors))


def test_qint8_has_the_same_bits_wherever_there_is_a_fused_multiply_add(tiles, random):
    if tiles.name in WITHOUT_FMA:
        pytest.skip("it rounds the product too")
    a, b = random.integers(-127, 128, (6, 9, 32)), random.integers(-127, 128, (9, 32, COLUMNS))
    scales, expected = random.random((6, 9)), np.float32(0)
    for term in np.moveaxis(quantized_terms(a, scales, b), 2, 0):
        expected = np.float32(expected + term)
    np.testing.assert_array_equal(tiles.quantized(a, scales, b), expected)


def test_rounding_to_bfloat16(tiles):
    """Every bfloat16, and the float32 values around the tie that follows it."""
    lower_halves = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower_halves).ravel()[:-1]
    x, out = bits.view(np.float32), np.zeros(bits.size, np.uint16)
    out = run_kernel(tiles.convert, tiles.core, "out", out=out, x=x, count=x.size)
    is_nan, is_denormal = np.isnan(x), np.abs(x) < SMALLEST_NORMAL
    is_flushed = is_denormal & (out == bits >> 16 & 0x8000)
    assert ((out == BFLOAT16.encode(x)) | is_flushed)[~is_nan].all()
    assert np.isnan(BFLOAT16.decode(out[is_nan])).all()


def count_x86(code, prefix, opcode):
    """Instructions of the map 0F 38, in any encoding."""

    def byte(mask, value):
        return b"[%s]" % re.escape(bytes(n for n in range(256) if n & mask == value))

    short_prefix = byte(0x83, {0x66: 1, 0xF3: 2}[prefix])
    legacy = bytes([prefix]) + byte(0xF0, 0x40) + b"?\x0f8"
    vex, evex = b"\xc4" + byte(0x1F, 2) + short_prefix, b"b" + byte(0x0F, 2) + short_prefix + b"."
    return len(re.findall(b"(?s)(?:%s|%s|%s)%s" % (legacy, vex, evex, byte(0xFF, opcode)), code))


def count_aarch64(code, *patterns):
    """Each pattern is the mask of the bits that name no operand, and their value."""
    words = np.frombuffer(code, np.uint32, len(code) // 4)
    return sum(np.count_nonzero(words & mask == value) for mask, value in patterns)


COUNTERS = {
    "pmaddubsw": lambda code: count_x86(code, 0x66, 0x04),
    "vpdpbusd": lambda code: count_x86(code, 0x66, 0x50),
    "vdpbf16ps": lambda code: count_x86(code, 0xF3, 0x52),
    "vcvtneps2bf16": lambda code: count_x86(code, 0xF3, 0x72),
    "smull": lambda code: count_aarch64(code, (0xBFE0FC00, 0x0E20C000)),
    "sdot": lambda code: count_aarch64(code, (0xFFE0FC00, 0x4E809400), (0xFFC0F400, 0x4F80E000)),
    "smmla": lambda code: count_aarch64(code, (0xFFE0FC00, 0x4E80A400)),
    "bfdot": lambda code: count_aarch64(code, (0xFFE0FC00, 0x6E40FC00), (0xFFC0F400, 0x4F40F000)),
    "bfcvtn": lambda code: count_aarch64(code, (0xBFFFFC00, 0x0EA16800)),
}
PRODUCTS_IN_A_LANE = {
    **dict.fromkeys(("vdpbf16ps", "bfdot", "smull"), 2),
    **dict.fromkeys(("pmaddubsw", "vpdpbusd", "sdot"), 4),
    "smmla": 8,
}


def test_the_code_has_the_targets_instructions_and_no_others(tiles):
    # Other bytes may look like an instruction now and then, but a tile has dozens.
    found = {name for name, count in COUNTERS.items() if count(tiles.sweep.code) >= 12}
    assert found == {tiles.target.int8, tiles.target.bfloat16} - {WIDENING}
    if rounding := {"vdpbf16ps": "vcvtneps2bf16", "bfdot": "bfcvtn"}.get(tiles.target.bfloat16):
        assert COUNTERS[rounding](tiles.convert.code)


def test_a_peak_kernel_runs_every_instruction_that_it_counts(tiles):
    """LLVM is apt to drop instructions whose results are alike, or to move them out of the loop."""
    target = tiles.target
    kernels = KernelCache(target).get(["peak_bfloat16", "peak_int8"])
    for name, instruction in ("peak_bfloat16", target.bfloat16), ("peak_int8", target.int8):
        if instruction == WIDENING:
            continue
        out = np.zeros(1, np.float32)
        (flops,) = run_kernel(kernels[name], tiles.core, "flops_done", flops_done=out, rounds=1)
        lanes = 4 if tiles.name == "avx" else target.lanes
        count = COUNTERS[instruction](kernels[name].code)
        assert flops == 2 * count * lanes * PRODUCTS_IN_A_LANE[instruction]
