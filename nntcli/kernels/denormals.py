"""Denormals can be 100 times slower, so a thread takes them as zero while it runs kernels."""

from llvmlite import ir
from numba.core import cgutils

from nntcli.kernels.language import I32, I64, Builder, call_llvm, helper, instruction
from nntcli.kernels.target import TARGET

IS_X86 = TARGET.architecture == "x86_64"
FLUSH_TO_ZERO = 0x9FC0 if IS_X86 else 1 << 24
"""MXCSR, or FPCR. It also rounds to nearest and traps nothing, whatever the host program chose."""


@instruction
def float_control(build: Builder) -> int:
    if not IS_X86:
        return call_llvm(build, "llvm.aarch64.get.fpcr", I64)
    word = cgutils.alloca_once(build, I32)
    call_llvm(build, "llvm.x86.sse.stmxcsr", ir.VoidType(), word)
    return build.zext(build.load(word), I64)


@instruction
def set_float_control(build: Builder, bits: int) -> None:
    if IS_X86:
        word = cgutils.alloca_once_value(build, build.trunc(bits, I32))
        call_llvm(build, "llvm.x86.sse.ldmxcsr", ir.VoidType(), word)
    else:
        call_llvm(build, "llvm.aarch64.set.fpcr", ir.VoidType(), bits)


@helper
def flush_denormals() -> int:
    """Returns the control bits that the thread had."""
    usual = float_control()
    set_float_control(FLUSH_TO_ZERO)
    return usual
