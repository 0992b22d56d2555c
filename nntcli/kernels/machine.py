"""LLVM's code generator for a Target. It needs no Numba."""

from typing import Any

import llvmlite.binding as llvm

from nntcli.executable.target import Target


def target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    generator = llvm.Target.from_triple(f"{target.architecture}-unknown-linux-gnu")
    return generator.create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, reloc="pic", codemodel="small"
    )
