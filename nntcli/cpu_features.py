"""The extensions of x86-64 and aarch64 that LLVM may emit for a kernel, and how to test for each.

Those for cryptography and for the operating system are left out, as no kernel asks for them.
"""

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0000  # the first of CPUID's second range of leaves
XCR0 = -1  # stands for a leaf; its bits tell which registers the operating system saves

X86_FEATURES = {
    "sse3": (1, 0, ECX, 0),
    "ssse3": (1, 0, ECX, 9),
    "fma": (1, 0, ECX, 12),
    "cx16": (1, 0, ECX, 13),
    "sse4.1": (1, 0, ECX, 19),
    "sse4.2": (1, 0, ECX, 20),
    "movbe": (1, 0, ECX, 22),
    "popcnt": (1, 0, ECX, 23),
    "avx": (1, 0, ECX, 28),
    "f16c": (1, 0, ECX, 29),
    "bmi": (7, 0, EBX, 3),
    "avx2": (7, 0, EBX, 5),
    "bmi2": (7, 0, EBX, 8),
    "avx512f": (7, 0, EBX, 16),
    "avx512dq": (7, 0, EBX, 17),
    "avx512ifma": (7, 0, EBX, 21),
    "avx512cd": (7, 0, EBX, 28),
    "avx512bw": (7, 0, EBX, 30),
    "avx512vl": (7, 0, EBX, 31),
    "avx512vbmi": (7, 0, ECX, 1),
    "avx512vbmi2": (7, 0, ECX, 6),
    "gfni": (7, 0, ECX, 8),
    "avx512vnni": (7, 0, ECX, 11),
    "avx512bitalg": (7, 0, ECX, 12),
    "avx512vpopcntdq": (7, 0, ECX, 14),
    "avx512fp16": (7, 0, EDX, 23),
    "avxvnni": (7, 1, EAX, 4),
    "avx512bf16": (7, 1, EAX, 5),
    "avxifma": (7, 1, EAX, 23),
    "avxvnniint8": (7, 1, EDX, 4),
    "avxneconvert": (7, 1, EDX, 5),
    "avxvnniint16": (7, 1, EDX, 10),
    "avx10.1": (7, 1, EDX, 19),
    "egpr": (7, 1, EDX, 21),  # with the rest of APX
    "avx10.2": (0x24, 0, EBX, 1),  # a bit of the version number, so versions 2 and 3 pass
    "sahf": (EXTENDED + 1, 0, ECX, 0),
    "lzcnt": (EXTENDED + 1, 0, ECX, 5),
    "sse4a": (EXTENDED + 1, 0, ECX, 6),
    "prfchw": (EXTENDED + 1, 0, ECX, 8),
    "xop": (EXTENDED + 1, 0, ECX, 11),
    "fma4": (EXTENDED + 1, 0, ECX, 16),
    "tbm": (EXTENDED + 1, 0, ECX, 21),
}
"""By LLVM's name: CPUID's leaf and subleaf, and the register and bit of its answer."""

X86_SAVED_REGISTERS = {"avx": 0b110, "avx512f": 0b1110_0000, "egpr": 1 << 19}
"""The bits of XCR0 for each extension that adds registers."""

_V2 = "sse3 ssse3 sse4.1 sse4.2 cx16 popcnt sahf"
_V3 = f"{_V2} avx avx2 fma f16c bmi bmi2 lzcnt movbe"
_V4 = f"{_V3} avx512f avx512dq avx512cd avx512bw avx512vl"
X86_LEVELS = {"x86-64": "", "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}

AT_HWCAP, AT_HWCAP2 = 16, 26

ARM_FEATURES = {
    "atomics": (AT_HWCAP, 8),
    "fphp": (AT_HWCAP, 9),
    "asimdhp": (AT_HWCAP, 10),
    "asimdrdm": (AT_HWCAP, 12),
    "fcma": (AT_HWCAP, 14),
    "lrcpc": (AT_HWCAP, 15),
    "sha3": (AT_HWCAP, 17),  # it has logical operations on three vectors
    "asimddp": (AT_HWCAP, 20),
    "sve": (AT_HWCAP, 22),
    "asimdfhm": (AT_HWCAP, 23),
    "uscat": (AT_HWCAP, 25),
    "ilrcpc": (AT_HWCAP, 26),
    "flagm": (AT_HWCAP, 27),
    "cmpbr": (AT_HWCAP, 33),
    "fprcvt": (AT_HWCAP, 34),
    "sve2p2": (AT_HWCAP, 41),
    "sve2": (AT_HWCAP2, 1),
    "frint": (AT_HWCAP2, 8),
    "svei8mm": (AT_HWCAP2, 9),
    "svebf16": (AT_HWCAP2, 12),
    "i8mm": (AT_HWCAP2, 13),
    "bf16": (AT_HWCAP2, 14),
    "cssc": (AT_HWCAP2, 34),
    "sve2p1": (AT_HWCAP2, 36),
    "mops": (AT_HWCAP2, 43),
    "sveb16b16": (AT_HWCAP2, 45),
    "lrcpc3": (AT_HWCAP2, 46),
    "faminmax": (AT_HWCAP2, 50),
}
"""By Linux's name: the entry of the auxiliary vector, and its bit."""
