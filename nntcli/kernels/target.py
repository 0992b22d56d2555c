"""The Target of this compiler process, as the constants that kernels are written with."""

import json
import os

import llvmlite.binding as llvm

from nntcli.executable.target import NATIVE, Target, native_target, newest_family
from nntcli.kernels.cache import TARGET_VARIABLE


def _target_for_llvm() -> Target:
    given = os.environ.get(TARGET_VARIABLE)
    target = Target(*json.loads(given)) if given else native_target()
    if target.cpu != NATIVE:
        return target
    # On aarch64, LLVM infers the dot products from the core's name, which it may not know.
    features = f"{llvm.get_host_cpu_features().flatten()},{newest_family().features}".rstrip(",")
    return target._replace(cpu=llvm.get_host_cpu_name(), features=features)


TARGET = _target_for_llvm()
LANES = TARGET.lanes


def _has(feature: str) -> bool:
    """Only for the features that came with x86-64-v3."""
    return TARGET.cpu in ("x86-64-v3", "x86-64-v4") or f"+{feature}" in TARGET.features


CONVERTS_HALVES = _has("f16c") or TARGET.architecture == "aarch64"
"""Whether there are instructions that convert between float16 and float32."""

CONVERTS_BFLOATS = bool({"+avx512bf16", "+avxneconvert", "+bf16"} & {*TARGET.features.split(",")})
"""Whether there is an instruction that rounds float32 to bfloat16."""

HAS_AVX2 = _has("avx2")
