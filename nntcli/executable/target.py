"""The CPU that an executable is built for."""

from typing import NamedTuple

from nntcli import cpu_features, system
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
    tune: str = ""  # LLVM's name for the core that code is scheduled for; it adds no instruction

    @property
    def family(self) -> str:
        """Its key in FAMILIES, or else its `cpu`."""
        untuned = self._replace(tune="")
        return next((name for name, target in FAMILIES.items() if target == untuned), self.cpu)

    @property
    def name(self) -> str:
        """As NNTCLI_CPU names it."""
        return self.tune or self.family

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

_CORES_BY_FAMILY = {
    "sse": "nehalem sandybridge ivybridge silvermont goldmont goldmont-plus tremont",
    "avx2": "haswell broadwell skylake znver1 znver2 znver3",
    "avx2-vnni": "alderlake raptorlake meteorlake arrowlake lunarlake gracemont sierraforest",
    "avx512": "skylake-avx512",
    "avx512-vnni": "cascadelake icelake-client icelake-server tigerlake rocketlake "
    "sapphirerapids emeraldrapids graniterapids",
    "avx512-bf16": "znver4 znver5",
    "neon": "cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 carmel",
    "neon-dot": "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-x1 "
    "neoverse-n1 apple-m1 apple-m2 apple-m3 apple-m4",
    "neon-i8mm": "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 "
    "cortex-x2 cortex-x3 cortex-x4 cortex-x925 "
    "neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 ampere1",
}
CORES = {
    core: FAMILIES[family]._replace(tune=core)
    for family, cores in _CORES_BY_FAMILY.items()
    for core in cores.split()
}
"""By LLVM's name. Each is in the last family whose instructions it both has and is quick at."""


class Feature(NamedTuple):
    """Bits that are all set on a CPU that has some instructions."""

    leaf: int  # of CPUID, or `cpu_features.XCR0`; on aarch64, an entry of the auxiliary vector
    subleaf: int  # only on x86-64
    register: int  # only on x86-64: EAX, EBX, ECX or EDX, from 0
    mask: int


def target_named(name: str, where: object) -> Target:
    """The name is NATIVE, or a key of FAMILIES or CORES."""
    if name == NATIVE:
        return native_target()
    targets = FAMILIES | CORES
    if name not in targets:
        import difflib

        hint = f"Use a core, such as cortex-a72, or one of: {', '.join([NATIVE, *FAMILIES])}."
        # Not `wording.closest`, which never suggests a name with another number.
        if nearest := difflib.get_close_matches(name.lower(), [NATIVE, *targets], n=1):
            hint = f"The nearest name is '{nearest[0]}'. {hint}"
        raise InputError(where, f"'{name}' is not a known CPU or family of CPUs", hint)
    return targets[name]


def baseline_of(target: Target) -> Target:
    """The oldest CPU of its architecture. On x86-64, that is too old for kernels with vectors."""
    return _NEON if target.architecture == "aarch64" else _SSE._replace(cpu="x86-64")


def needed_features(target: Target) -> list[Feature]:
    """What a CPU must have beyond the baseline to run its code. NATIVE must be this very CPU."""
    if target.architecture == "aarch64":
        bits = (cpu_features.ARM_FEATURES[name] for name in _arm_extensions(target))
        return [Feature(entry, 0, 0, 1 << bit) for entry, bit in bits]
    features = []
    for name in _x86_extensions(target):
        leaf, subleaf, register, bit = cpu_features.X86_FEATURES[name]
        features.append(Feature(leaf, subleaf, register, 1 << bit))
        if saved := cpu_features.X86_SAVED_REGISTERS.get(name):
            features.append(Feature(cpu_features.XCR0, 0, cpu_features.EAX, saved))
    return features


def _arm_extensions(target: Target) -> list[str]:
    if target.cpu == NATIVE:
        return sorted(system.arm_features())
    return system.CPU_FAMILIES["aarch64"][target.family].split()


def _x86_extensions(target: Target) -> list[str]:
    if target.cpu == NATIVE:
        # The compiler asks LLVM too. /proc/cpuinfo leaves out some extensions, such as APX.
        from llvmlite.binding import get_host_cpu_features

        present = get_host_cpu_features()
        return [name for name in cpu_features.X86_FEATURES if present[name]]
    added = [feature.removeprefix("+") for feature in target.features.split(",") if feature]
    return cpu_features.X86_LEVELS[target.cpu].split() + added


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
    elif target.family not in system.cpu_families():
        raise InputError(str(where), f"this CPU cannot run '{target.name}'", hint)
