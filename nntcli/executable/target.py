"""The CPU that an executable is built for."""

from typing import NamedTuple

from nntcli import system
from nntcli.errors import InputError

WIDENING = "float32"
"""Stands for a bfloat16 instruction on a CPU that widens both factors and multiplies float32."""


class Target(NamedTuple):
    architecture: str
    cpu: str  # LLVM's name for it, or NATIVE
    features: str  # in LLVM's words; for NATIVE, the CPU as /proc/cpuinfo describes it
    lanes: int  # float32 values in a vector
    registers: int  # vector registers
    int8: str  # the instruction that multiplies int8
    bfloat16: str = WIDENING  # and bfloat16

    @property
    def name(self) -> str:
        """Its family, as NNTCLI_CPU names it, or NATIVE."""
        return next((name for name, target in FAMILIES.items() if target == self), self.cpu)

    def serves(self, other: "Target", variant: str) -> bool:
        """Whether its build of that kernel multiplies with the instructions that `other` has."""
        return ("int8" not in variant or self.int8 == other.int8) and (
            "bfloat16" not in variant or self.bfloat16 == other.bfloat16
        )


NATIVE = "native"
"""Tuned for one model of CPU, with all of its instructions. Only that CPU builds and runs it."""

_SSE = Target("x86_64", "x86-64-v2", "", lanes=4, registers=16, int8="pmaddubsw")
_AVX2 = _SSE._replace(cpu="x86-64-v3", lanes=8)
_AVX512 = _SSE._replace(cpu="x86-64-v4", lanes=16, registers=32)
_NEON = Target("aarch64", "generic", "+neon", lanes=4, registers=32, int8="smull")

FAMILIES = {
    "sse": _SSE,
    "avx2": _AVX2,
    "avx2-vnni": _AVX2._replace(features="+avxvnni", int8="vpdpbusd"),
    "avx512": _AVX512,
    "avx512-vnni": _AVX512._replace(features="+avx512vnni", int8="vpdpbusd"),
    "avx512-bf16": _AVX512._replace(
        features="+avx512vnni,+avx512bf16", int8="vpdpbusd", bfloat16="vdpbf16ps"
    ),
    "neon": _NEON,
    "neon-dot": _NEON._replace(features="+neon,+dotprod", int8="sdot"),
    "neon-i8mm": _NEON._replace(
        features="+neon,+dotprod,+i8mm,+bf16", int8="smmla", bfloat16="bfdot"
    ),
}
"""Targets that any machine can build for, and that run on every CPU of their family."""

# Some makers' cores have an instruction that gains nothing. These are names in /proc/cpuinfo.
INTEL, QUALCOMM, APPLE = "GenuineIntel", "0x51", "0x61"
SLOW_AT_BFLOAT16 = {INTEL, APPLE}  # it has about half the rate of float32
SLOW_AT_SMMLA = {QUALCOMM, APPLE}  # it is no quicker than sdot, and its factors need shuffling


def newest_family() -> Target:
    """The family with the most of this CPU's instructions."""
    return FAMILIES[max(system.cpu_families(), key=list(FAMILIES).index, default="sse")]


def native_target() -> Target:
    system.check_cpu()
    description = system.cpu_description()
    words = set(description.split())
    target = newest_family()._replace(cpu=NATIVE, features=description)
    if target.architecture == "x86_64" and "avx" in words:  # it may have AVX without AVX2
        target = target._replace(lanes=max(target.lanes, _AVX2.lanes))
    if words & SLOW_AT_BFLOAT16:
        target = target._replace(bfloat16=WIDENING)
    if words & SLOW_AT_SMMLA and target.int8 == "smmla":
        target = target._replace(int8="sdot")
    return target


def check_runnable(target: Target, where: object = "", hint: str = "") -> None:
    """Refuses a target that has instructions which this CPU may lack."""
    if target.cpu == NATIVE:
        if target != native_target():
            raise InputError(str(where), "this code was built for another model of CPU", hint)
    elif target.name not in system.cpu_families():
        raise InputError(str(where), f"this CPU cannot run '{target.name}'", hint)
