"""Building for other CPUs, and the check of a CPU's features, on this CPU and on QEMU's."""

import shutil
import subprocess
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest

from nntcli import system
from nntcli.cpu_features import X86_FEATURES, X86_LEVELS
from nntcli.executable.target import (
    CORES,
    FAMILIES,
    Feature,
    baseline_of,
    native_target,
    needed_features,
)
from nntcli.kernels.cache import KernelCache
from nntcli.ops.machine_code import foreign_name
from tests.harness import ROOT
from tests.kernels.machines import run_kernel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("targets")]

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>

__asm__(".pushsection .text; .balign 4096; code: .incbin \"code\"; .balign 4; .popsection");
extern const char code[] __attribute__((visibility("hidden")));

int main(int argc, char **argv) {
    long found = -1, features[argc];
    for (int i = 1; i < argc; i++) features[i - 1] = atol(argv[i]);
    long words[] = {(long)&found, (long)getauxval, (long)features, (argc - 1) / 4};
    ((void (*)(long *, long, long))(code + ENTRY))(words, 0, 0);
    printf("%ld", found);
}
"""


def require(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return program


def build(name, target):
    name = foreign_name("tests.kernels.target_kernels", name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        return KernelCache(target).get([name])[name]


@pytest.fixture(scope="module")
def has(tmp_path_factory):
    """Calls `has_features` from C: on QEMU's model of a CPU, or on this CPU."""

    @cache
    def program_for(architecture):
        compiler = require(f"{architecture}-linux-gnu-gcc")
        family = next(each for each in FAMILIES.values() if each.architecture == architecture)
        kernel, folder = build("check", baseline_of(family)), tmp_path_factory.mktemp("check")
        (folder / "code").write_bytes(kernel.code)
        (folder / "main.c").write_text(PROGRAM)
        command = [compiler, "-static", f"-DENTRY={kernel.entry}", "main.c", "-o", "check"]
        subprocess.run(command, cwd=folder, check=True)
        return folder / "check"

    def has(features, architecture=None, model=None):
        emulator = [require(f"qemu-{architecture}"), "-cpu", model] if model else []
        words = [str(word) for feature in features for word in feature]
        command = [*emulator, program_for(architecture or system.machine()), *words]
        answer = subprocess.run(command, check=True, capture_output=True).stdout
        return {b"0": False, b"1": True}[answer]

    return has


@pytest.mark.parametrize(
    ("architecture", "model", "expected"),
    [
        ("x86_64", "Opteron_G1", ""),
        ("x86_64", "Penryn", ""),
        ("x86_64", "Nehalem", "sse"),
        ("x86_64", "SandyBridge", "sse"),
        ("x86_64", "Haswell", "sse avx2"),
        ("x86_64", "EPYC-Rome", "sse avx2"),
        ("x86_64", "Haswell,-xsave", "sse"),  # so XCR0 cannot be read
        ("x86_64", "Haswell,level=6", "sse"),  # so there is no leaf 7
        ("aarch64", "cortex-a53", "neon"),
        ("aarch64", "cortex-a72", "neon"),
        ("aarch64", "cortex-a76", "neon neon-dot"),
        ("aarch64", "max", "neon neon-dot neon-i8mm"),
    ],
)
def test_a_cpu_passes_for_the_families_that_it_can_run(has, architecture, model, expected):
    passed = [
        name
        for name, target in FAMILIES.items()
        if target.architecture == architecture and has(needed_features(target), architecture, model)
    ]
    assert passed == expected.split()


@pytest.mark.parametrize("name", X86_LEVELS["x86-64-v3"].split())
def test_one_missing_extension_fails_the_check(has, name):
    in_qemu = {"bmi": "bmi1", "lzcnt": "abm", "sahf": "lahf-lm"}.get(name, name)
    assert not has(needed_features(FAMILIES["avx2"]), "x86_64", f"Haswell,-{in_qemu}")


def test_a_leaf_beyond_the_highest_has_no_bits(has):
    """Intel's CPUs answer with the highest leaf instead."""
    assert has([Feature(1, 0, 3, 1)], "x86_64", "Haswell,level=1")
    assert not has([Feature(0x24, 0, 3, 1)], "x86_64", "Haswell,level=1")


def test_registers_that_the_system_does_not_save_fail_the_check(has):
    avx, avx512 = (each for each in needed_features(FAMILIES["avx512"]) if each.leaf < 0)
    assert has([avx], "x86_64", "Haswell")
    assert not has([avx512], "x86_64", "Haswell")


def test_this_cpu_passes_for_itself_and_its_families(has):
    assert has(needed_features(native_target()))
    own = [name for name, each in FAMILIES.items() if each.architecture == system.machine()]
    assert [name for name in own if has(needed_features(FAMILIES[name]))] == system.cpu_families()


@pytest.mark.skipif(system.machine() != "x86_64", reason="LLVM reads CPUID itself only on x86-64")
def test_the_check_finds_the_extensions_that_llvm_finds(has):
    present = llvm.get_host_cpu_features()
    for name, (leaf, subleaf, register, bit) in X86_FEATURES.items():
        # LLVM leaves out an extension whose registers the system does not save.
        if present[name] or present["avx512f"]:
            assert has([Feature(leaf, subleaf, register, 1 << bit)]) == present[name], name


@pytest.mark.parametrize("core", ["cortex-a72", "tremont"])
def test_code_is_scheduled_for_the_core(core):
    tuned, untuned = CORES[core], FAMILIES[CORES[core].family]
    assert build("check", tuned).code != build("check", untuned).code


def test_a_subroutine_does_not_call_memset():
    kernel = build("clear", baseline_of(native_target()))
    values = run_kernel(kernel, None, "values", values=np.ones(100, np.float32), count=99)
    assert values.tolist() == [0] * 99 + [1]
