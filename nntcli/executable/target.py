"""The CPU that an executable is built for."""

from typing import NamedTuple

from nntcli import system
from nntcli.errors import InputError


class Target(NamedTuple):
    architecture: str
    cpu: str  # LLVM's name for it, or NATIVE
    features: str  # in LLVM's words; for NATIVE, the CPU as /proc/cpuinfo describes it
    lanes: int  # float32 values in a vector
    registers: int  # vector registers

    @property
    def name(self) -> str:
        """Its family, as NNTCLI_CPU names it, or NATIVE."""
        return next((name for name, target in FAMILIES.items() if target == self), self.cpu)


NATIVE = "native"
"""Tuned for one model of CPU, with all of its instructions. Only that CPU builds and runs it."""

FAMILIES = {
    "sse": Target("x86_64", "x86-64-v2", "", lanes=4, registers=16),
    "avx2": Target("x86_64", "x86-64-v3", "", lanes=8, registers=16),
    "avx512": Target("x86_64", "x86-64-v4", "", lanes=16, registers=32),
    "neon": Target("aarch64", "generic", "+neon", lanes=4, registers=32),
}
"""Targets that any machine can build for, and that run on every CPU of their family."""


def native_target() -> Target:
    system.check_cpu()
    description = system.cpu_description()
    flags = description.split()
    if system.machine() == "aarch64":
        family = "neon"
    elif "avx512f" in flags:
        family = "avx512"
    elif "avx" in flags:
        family = "avx2"
    else:
        family = "sse"
    return FAMILIES[family]._replace(cpu=NATIVE, features=description)


def check_runnable(target: Target, where: object = "", hint: str = "") -> None:
    """Refuses a target that has instructions which this CPU may lack."""
    if target.cpu == NATIVE:
        if target != native_target():
            raise InputError(str(where), "this code was built for another model of CPU", hint)
    elif target.name not in system.cpu_families():
        raise InputError(str(where), f"this CPU cannot run '{target.name}'", hint)
