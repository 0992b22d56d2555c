import pytest

from nntcli import system
from nntcli.executable.target import FAMILIES, WIDENING, native_target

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
