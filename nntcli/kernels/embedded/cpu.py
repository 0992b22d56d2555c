"""Whether the CPU has the instructions that an exported model was built with.

This code must run on any CPU of the architecture, so it is compiled for `baseline_of(target)`.
"""

from llvmlite import ir
from numba.core import cgutils

from nntcli.cpu_features import EAX, ECX, EXTENDED, XCR0
from nntcli.executable.target import Feature
from nntcli.kernels.denormals import IS_X86
from nntcli.kernels.language import I32, I64, Builder, Ints, call_llvm, helper, instruction

FEATURE_WORDS = len(Feature._fields)
OSXSAVE = 1 << 27  # in ECX of leaf 1; without it, reading XCR0 is an illegal instruction

# LLVM has no intrinsic for CPUID, and llvmlite can assemble only the host's instructions.
CPUID_FUNCTION = (  # void cpuid(int leaf, int subleaf, int registers[4])
    "53",  # push rbx
    "49 89 d0",  # mov r8, rdx
    "89 f8",  # mov eax, edi
    "89 f1",  # mov ecx, esi
    "0f a2",  # cpuid
    "41 89 00",  # mov [r8], eax
    "41 89 58 04",  # mov [r8 + 4], ebx
    "41 89 48 08",  # mov [r8 + 8], ecx
    "41 89 50 0c",  # mov [r8 + 12], edx
    "5b",  # pop rbx
    "c3",  # ret
)


@helper
def has_features(getauxval: int, features: Ints, count: int) -> bool:
    """features[count, FEATURE_WORDS] are from `needed_features`. `getauxval` is C's function."""
    for index in range(count):
        words = features + index * FEATURE_WORDS
        feature = Feature(words[0], words[1], words[2], words[3])
        if _read_bits(getauxval, feature) & feature.mask != feature.mask:
            return False
    return True


@helper
def _read_arm_bits(getauxval: int, feature: Feature) -> int:
    return _auxiliary_entry(getauxval, feature.leaf)


@helper
def _read_x86_bits(getauxval: int, feature: Feature) -> int:
    """0 if the CPU lacks the leaf or subleaf, for which CPUID may answer with another's bits."""
    if feature.leaf == XCR0:
        return _read_xcr0() if _cpuid(1, 0, ECX) & OSXSAVE else 0
    highest_leaf = _cpuid(feature.leaf & EXTENDED, 0, EAX)
    if feature.leaf > highest_leaf:
        return 0
    highest_subleaf = _cpuid(feature.leaf, 0, EAX)  # true of leaf 7, the only one with subleaves
    if feature.subleaf > highest_subleaf:
        return 0
    return _cpuid(feature.leaf, feature.subleaf, feature.register)


_read_bits = _read_x86_bits if IS_X86 else _read_arm_bits


@instruction
def _auxiliary_entry(build: Builder, getauxval: int, entry: int) -> int:
    kind = ir.FunctionType(I64, [I64])
    return build.call(build.inttoptr(getauxval, kind.as_pointer()), [entry])


@instruction
def _read_xcr0(build: Builder) -> int:
    return call_llvm(build, "llvm.x86.xgetbv", I64, I32(0))


@instruction
def _cpuid(build: Builder, leaf: int, subleaf: int, register: int) -> int:
    code = build.module.globals.get("cpuid")
    if code is None:
        content = cgutils.make_bytearray(bytes.fromhex("".join(CPUID_FUNCTION)))
        code = cgutils.global_constant(build.module, "cpuid", content)
        code.section = ".text.cpuid"
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I32.as_pointer()])
    registers = cgutils.alloca_once(build, I32, size=4)
    build.call(build.bitcast(code, kind.as_pointer()), [leaf, subleaf, registers])
    return build.zext(build.load(build.gep(registers, [register])), I64)
