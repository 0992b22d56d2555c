import llvmlite.binding as llvm
import pytest

from nntcli import system
from nntcli.cpu_features import X86_FEATURES, X86_LEVELS
from nntcli.errors import InputError
from nntcli.executable.target import (
    CORES,
    FAMILIES,
    WIDENING,
    baseline_of,
    check_runnable,
    native_target,
    needed_features,
    target_named,
)
from nntcli.kernels.cache import chosen_target, folder_for
from tests.harness import ROOT

AVX2 = "sse4_1 sse4_2 avx avx2 fma bmi2"
AVX512 = f"{AVX2} avx512f avx512vl avx512bw avx512dq"
NEWEST = f"{AVX512} avx_vnni avx512_vnni avx512_bf16"


@pytest.fixture
def target_of(tmp_path, monkeypatch):
    def target_of(machine, cpuinfo, arm_features=""):
        (tmp_path / "cpuinfo").write_text(cpuinfo)
        monkeypatch.setattr(system, "PROC", tmp_path)
        monkeypatch.setattr(system, "machine", lambda: machine)
        monkeypatch.setattr(system, "arm_features", lambda: set(arm_features.split()))
        return native_target()

    return target_of


@pytest.mark.parametrize(
    ("maker", "flags", "expected"),
    [
        ("GenuineIntel", "sse4_1", (4, "pmaddubsw", WIDENING)),
        ("GenuineIntel", "sse4_1 sse4_2 avx", (8, "pmaddubsw", WIDENING)),
        ("AuthenticAMD", AVX2, (8, "pmaddubsw", WIDENING)),
        ("GenuineIntel", f"{AVX2} avx_vnni", (8, "vpdpbusd", WIDENING)),
        ("GenuineIntel", AVX512, (16, "pmaddubsw", WIDENING)),
        ("GenuineIntel", NEWEST, (16, "vpdpbusd", WIDENING)),
        ("AuthenticAMD", NEWEST, (16, "vpdpbusd", "vdpbf16ps")),
    ],
)
def test_an_x86_cpu_gets_its_quickest_instructions(target_of, maker, flags, expected):
    target = target_of("x86_64", f"vendor_id\t: {maker}\nflags\t\t: {flags}\n")
    assert (target.lanes, target.int8, target.bfloat16) == expected


@pytest.mark.parametrize(
    ("maker", "features", "expected"),
    [
        ("0x41", "", ("smull", WIDENING)),
        ("0x41", "asimddp", ("sdot", WIDENING)),
        ("0x41", "asimddp i8mm bf16", ("smmla", "bfdot")),
        ("0x51", "asimddp i8mm bf16", ("sdot", "bfdot")),
        ("0x61", "asimddp i8mm bf16", ("sdot", WIDENING)),
    ],
)
def test_an_aarch64_cpu_gets_its_quickest_instructions(target_of, maker, features, expected):
    target = target_of("aarch64", f"CPU implementer\t: {maker}\n", features)
    assert (target.int8, target.bfloat16) == expected


def test_each_family_says_what_it_needs():
    listed = {name: machine for machine, names in system.CPU_FAMILIES.items() for name in names}
    assert listed == {name: target.architecture for name, target in FAMILIES.items()}


def test_a_core_is_its_family_with_a_name_and_a_cache_of_its_own(monkeypatch):
    monkeypatch.setenv("NNTCLI_CPU", "cortex-a76")
    core, family = chosen_target(), FAMILIES["neon-dot"]
    assert core == family._replace(tune="cortex-a76")
    assert (core.name, core.family) == ("cortex-a76", "neon-dot")
    assert needed_features(core) == needed_features(family)
    assert folder_for(core).name.startswith("kernels-cortex-a76-")


def test_code_for_a_core_runs_on_its_whole_family(monkeypatch):
    monkeypatch.setattr(system, "cpu_families", lambda: ["neon"])
    check_runnable(CORES["cortex-a72"])
    with pytest.raises(InputError, match="cannot run 'cortex-a76'"):
        check_runnable(CORES["cortex-a76"])


@pytest.mark.parametrize(("name", "nearest"), [("Cortex_A72", "cortex-a72"), ("zen4", "znver4")])
def test_an_unknown_name_gets_the_nearest_one_and_the_families(name, nearest):
    with pytest.raises(InputError, match=f"--target: '{name}' .* '{nearest}'.* neon-dot"):
        target_named(name, "--target")


def test_a_baseline_needs_nothing():
    for target in (*FAMILIES.values(), native_target()):
        assert baseline_of(target).architecture == target.architecture
        assert needed_features(baseline_of(target)) == []


def llvm_allows(target, features):
    """LLVM inlines a function only into one that has all of its instructions."""
    llvm.initialize_all_targets()
    triple = f"{target.architecture}-unknown-linux-gnu"
    tuning = f'"tune-cpu"="{target.tune or target.cpu}"'
    module = llvm.parse_assembly(f"""
        target triple = "{triple}"
        declare void @work()
        define internal void @inner() {tuning} "target-features"="{features}" {{
            call void @work()
            ret void
        }}
        define void @outer() {tuning} {{ call void @inner() ret void }}
    """)
    machine = llvm.Target.from_triple(triple).create_target_machine(target.cpu, target.features)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return "@inner" not in str(module)


def test_llvm_knows_each_core_and_that_it_has_its_familys_instructions(capfd):
    for name, target in CORES.items():
        features = [f"+{each}" for each in X86_LEVELS.get(target.cpu, "").split()]
        real_core = target._replace(cpu=name, features="")
        assert llvm_allows(real_core, ",".join([*features, target.features])), name
    assert capfd.readouterr().err == ""


def test_an_x86_family_needs_all_that_llvm_may_emit_for_it():
    for target in FAMILIES.values():
        if target.architecture == "x86_64":
            needed = needed_features(target)
            for name, (leaf, subleaf, register, bit) in X86_FEATURES.items():
                is_needed = (leaf, subleaf, register, 1 << bit) in needed
                assert llvm_allows(target, f"+{name}") == is_needed, (target.name, name)


def test_tuning_adds_no_instructions():
    """In LLVM, tuning for some cores does, such as for oryon-1."""
    for name, target in CORES.items():
        newer = ["lse", "fullfp16", "crc", "sve"]
        if target.architecture == "x86_64":
            newer = ["gfni", "avx512vbmi", "sse4a", "adx"]
        assert not any(llvm_allows(target, f"+{feature}") for feature in newer), name


def test_the_docs_list_each_core_with_its_family():
    rows = [line.split("|") for line in (ROOT / "docs/commands.md").read_text().splitlines()]
    listed = {
        core: row[1].strip("` ")
        for row in rows
        if len(row) > 2 and row[1].strip("` ") in FAMILIES
        for core in row[2].split("`")[1::2]
    }
    assert listed == {name: target.family for name, target in CORES.items()}
