"""LLVM's code generator for a Target. It needs no Numba."""

from typing import Any

import llvmlite.binding as llvm

from nntcli.executable.target import FAMILIES, Target

A53_FIX = "+fix-cortex-a53-835769"
"""A Cortex-A53 may miscompute a 64-bit multiply-add that directly follows a load or a store.

Linkers usually separate the two, but none sees a kernel's instructions.
"""


def target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    generator = llvm.Target.from_triple(f"{target.architecture}-unknown-linux-gnu")
    may_run_on_a53 = target.int8 == FAMILIES["neon"].int8
    features = f"{target.features},{A53_FIX}" if may_run_on_a53 else target.features
    return generator.create_target_machine(
        cpu=target.cpu, features=features, opt=3, reloc="pic", codemodel="small"
    )
