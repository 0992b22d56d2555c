import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nntcli import system
from nntcli.cli.compile import kernels_of_any_run
from nntcli.errors import InputError
from nntcli.executable.format import MachineCode
from nntcli.executable.target import FAMILIES, NATIVE
from nntcli.graph.lowering import Mode
from nntcli.kernels.cache import (
    SOURCES,
    KernelCache,
    cache_root,
    chosen_target,
    folder_for,
    write_kernel,
)
from nntcli.kernels.matmul.dot_schedule import Bfloat16MatMul, Int8MatMul
from nntcli.linker import kernels_of
from nntcli.ops.machine_code import sources_digest
from nntcli.ops.matmul import MatMul
from tests.harness import EXAMPLE, build, dense, model_text, nntcli, report, source

FOREIGN = "neon" if system.machine() == "x86_64" else "avx2"
BUILD_AND_LIST_MODULES = """
import pathlib, sys
from nntcli.kernels.__main__ import main
main(pathlib.Path(sys.argv[1]), ["advance"])
print(*sys.modules)
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_DIR", str(tmp_path / "cache"))
    return KernelCache(chosen_target()).folder


@pytest.mark.parametrize(
    ("caches", "expected"),
    [("/caches", "/caches"), ("", "/home/a/.cache"), ("b", "/home/a/.cache")],
)
def test_the_cache_is_where_xdg_says(monkeypatch, caches, expected):
    monkeypatch.delenv("NNTCLI_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", caches)
    assert str(cache_root()) == f"{expected}/nntcli"


def load_one():
    messages = []
    return KernelCache(chosen_target(), messages.append).get(["shuffle"])["shuffle"], messages


def test_a_kernel_is_built_once_and_again_when_damaged(empty_cache):
    code, messages = load_one()
    assert "Compiling 1 kernel for this CPU" in messages[0]
    assert load_one() == (code, [])
    (path,) = empty_cache.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert load_one() == (code, messages)


@pytest.mark.slow
def test_building_reports_its_progress(empty_cache):
    shares = []
    KernelCache(chosen_target(), progress=lambda _, share: shares.append(share)).get(
        ["shuffle", "advance"]
    )
    assert (shares[0], shares[-1]) == (0, 1)
    assert shares == sorted(shares)


def test_a_cache_that_others_can_write_is_refused(empty_cache):
    empty_cache.chmod(0o777)
    with pytest.raises(InputError, match="another user can write"):
        load_one()


@pytest.mark.slow
def test_kernels_are_built_even_without_a_cache(monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_DIR", os.devnull)
    code, messages = load_one()
    assert code.code
    assert "cannot be written" in messages[0]


def test_the_digest_follows_the_sources_but_not_their_place(folder):
    Path("a/family").mkdir(parents=True)
    Path("a/family/kernel.py").write_text("1")
    shutil.copytree("a", "elsewhere/b")
    digests = [sources_digest(Path("a"))]
    assert sources_digest(Path("elsewhere/b").absolute()) == digests[0]
    Path("a/family/kernel.py").write_text("2")
    digests.append(sources_digest(Path("a")))
    Path("a/family/kernel.py").rename("a/family/other.py")
    digests.append(sources_digest(Path("a")))
    assert len(set(digests)) == 3


@pytest.mark.slow
def test_the_key_covers_every_package_that_the_compiler_loads(tmp_path):
    """The packages that it leaves out only start the compiler and report its errors."""
    command = [sys.executable, "-c", BUILD_AND_LIST_MODULES, tmp_path]
    modules = subprocess.check_output(command, text=True).split()
    packages = {name.split(".")[1] for name in modules if name.startswith("nntcli.")}
    covered = {Path(pattern).parts[0].removesuffix(".py") for pattern in SOURCES}
    assert packages - {"errors", "system", "wording"} == covered


def fill_cache_for(family, names):
    """Each kernel's code is the family's name."""
    folder = folder_for(FAMILIES[family])
    folder.mkdir(0o755)
    for name in names:
        write_kernel(folder, name, MachineCode(family.encode(), 0, {}))
    return folder


@pytest.fixture
def sources_of(empty_cache, monkeypatch):
    """Says which family's folder serves each kernel on a CPU that runs these families."""

    def sources_of(names, *families):
        monkeypatch.setattr(system, "cpu_families", lambda: list(families))
        compiled = dict.fromkeys(names, MachineCode(b"compiled", 0, {}))
        monkeypatch.setattr(KernelCache, "_build", lambda _, __, new: {n: compiled[n] for n in new})
        kernels = KernelCache(FAMILIES[families[-1]]._replace(cpu=NATIVE)).get(names)
        return [kernels[name].code.decode() for name in names]

    return sources_of


def test_aarch64_takes_kernels_built_elsewhere_unless_they_lack_its_dot_products(sources_of):
    names = [MatMul.kernel, Bfloat16MatMul.kernel, Int8MatMul.kernel]
    fill_cache_for("neon", names)
    assert sources_of(names, "neon") == ["neon", "neon", "neon"]
    assert sources_of(names, "neon", "neon-dot") == ["neon", "neon", "compiled"]
    assert sources_of(names, "neon", "neon-dot", "neon-i8mm") == ["neon", "compiled", "compiled"]
    fill_cache_for("neon-dot", names[1:])
    assert sources_of(names, "neon", "neon-dot") == ["neon", "neon-dot", "neon-dot"]
    assert sources_of(names, "neon") == ["neon", "neon", "neon"]


def test_x86_takes_no_kernels_built_elsewhere(sources_of):
    fill_cache_for("sse", ["shuffle"])
    assert sources_of(["shuffle"], "sse") == ["compiled"]


def test_a_folder_from_elsewhere_is_refused_if_others_can_write_it(sources_of):
    fill_cache_for("neon", ["shuffle"]).chmod(0o777)
    with pytest.raises(InputError, match="another user can write"):
        sources_of(["shuffle"], "neon")


@pytest.mark.parametrize("types", ["fp32-fp32", "fp16-fp16"])
def test_compile_names_the_kernels_of_every_command_and_batch(types):
    setting = f"model.model_tensor_type={types}"
    names = kernels_of_any_run(build(EXAMPLE, setting))
    for mode in Mode:
        model = build(EXAMPLE, setting, mode=mode)
        for batch in (2, 7):
            assert kernels_of(model.step(mode, batch).ops) <= names


@pytest.mark.slow
@pytest.mark.exhaustive
def test_another_cpu_is_compiled_for_but_not_run(folder, random):
    sections = {"model": {"loss": "mse", "batch_size": 2}, "train_set": {"path": "data.dat"}}
    Path("model.yaml").write_text(model_text([source(3), dense("out", 1)], **sections))
    random.random((2, 4), "float32").tofile("data.dat")
    environment = {"NNTCLI_CPU": FOREIGN, "NNTCLI_CACHE_DIR": "cache"}
    compiled = report("compile", **environment)
    assert Path(compiled["cache"]).name == folder_for(FAMILIES[FOREIGN]).name
    int8 = {"neon": "smull", "avx2": "pmaddubsw"}[FOREIGN]
    assert compiled["instructions"] == {"bfloat16": "float32", "int8": int8}
    assert sorted(path.stem for path in Path(compiled["cache"]).iterdir()) == compiled["kernels"]
    assert f"cannot run '{FOREIGN}'" in nntcli("train", status=2, **environment).stderr
    assert "is not a known CPU" in nntcli("compile", status=2, NNTCLI_CPU="pentium").stderr
