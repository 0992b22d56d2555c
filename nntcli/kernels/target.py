"""The CPU that kernels are built for: the host's, unless NNTCLI_CPU names another."""

import os
import platform
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    architecture: str
    cpu: str
    features: str
    lanes: int  # floats in a vector
    registers: int  # vector registers


PORTABLE = {
    "sse": Target("x86_64", "x86-64-v2", "", lanes=4, registers=16),
    "avx2": Target("x86_64", "x86-64-v3", "", lanes=8, registers=16),
    "avx512": Target("x86_64", "x86-64-v4", "", lanes=16, registers=32),
    "neon": Target("aarch64", "generic", "+neon", lanes=4, registers=32),
}


def _host() -> Target:
    features = llvm.get_host_cpu_features()
    if platform.machine() == "aarch64":
        family = "neon"
    else:
        family = "avx512" if features["avx512f"] else "avx2" if features["avx"] else "sse"
    return PORTABLE[family]._replace(cpu=llvm.get_host_cpu_name(), features=features.flatten())


TARGET = PORTABLE[name] if (name := os.environ.get("NNTCLI_CPU")) else _host()
LANES = TARGET.lanes


def _has(feature: str) -> bool:
    """One of those that came with x86-64-v3."""
    return TARGET.cpu in ("x86-64-v3", "x86-64-v4") or f"+{feature}" in TARGET.features


CONVERTS_HALVES = _has("f16c") or TARGET.architecture == "aarch64"
PERMUTES = _has("avx2")  # lanes, by an order that is not constant
