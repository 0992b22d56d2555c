"""Builds the named kernels into a folder: python -m nntcli.kernels FOLDER VARIANT...

`KernelCache` starts this process, and hands it the Target in `compiler_environment`.
"""

import importlib
import os
import pkgutil
import sys
from pathlib import Path

import nntcli.kernels
from nntcli.executable.format import MachineCode
from nntcli.kernels.build import ENTRY_NAME, compile_object, word_parameters
from nntcli.kernels.cache import write_kernel
from nntcli.kernels.elf import load_object
from nntcli.kernels.language import KERNELS
from nntcli.ops.machine_code import origin_of
from nntcli.system import die_with_parent, peak_resident_bytes

RESTART_BYTES = 230 << 20
"""Numba keeps up to 65 MiB for each kernel, so above this the process replaces itself."""


def main(folder: Path, variants: list[str]) -> None:
    die_with_parent()
    for module in pkgutil.walk_packages(nntcli.kernels.__path__, "nntcli.kernels."):
        if module.name != "nntcli.kernels.__main__":
            importlib.import_module(module.name)
    for done, variant in enumerate(variants):
        if done and peak_resident_bytes() > RESTART_BYTES:
            os.execv(sys.executable, sys.orig_argv[: -len(variants)] + variants[done:])
        name, *choices = variant.split(".")
        plug_in, name = origin_of(name)
        function = getattr(importlib.import_module(plug_in), name) if plug_in else KERNELS[name]
        code, entry = load_object(compile_object(function, choices), ENTRY_NAME)
        write_kernel(folder, variant, MachineCode(code, entry, word_parameters(function, choices)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
