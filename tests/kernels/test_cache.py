import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nntcli import system
from nntcli.cli.compile import kernels_of_any_run
from nntcli.errors import InputError
from nntcli.executable.target import FAMILIES, NATIVE
from nntcli.graph.lowering import Mode
from nntcli.kernels.cache import SOURCE_FOLDERS, KernelCache, chosen_target, folder_for
from nntcli.linker import kernels_of
from nntcli.ops.machine_code import sources_digest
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
    assert packages - {"errors", "system", "wording"} == set(SOURCE_FOLDERS)


@pytest.mark.parametrize(
    ("machine", "family", "chosen"), [("aarch64", "neon", "neon"), ("x86_64", "sse", NATIVE)]
)
def test_only_aarch64_takes_up_a_cache_built_elsewhere(
    empty_cache, monkeypatch, machine, family, chosen
):
    monkeypatch.delenv("NNTCLI_CPU", raising=False)
    monkeypatch.setattr(system, "machine", lambda: machine)
    assert chosen_target().name == NATIVE
    folder_for(FAMILIES[family]).mkdir()
    assert chosen_target().name == chosen


@pytest.mark.parametrize("types", ["fp32-fp32", "fp16-fp16"])
def test_compile_names_the_kernels_of_every_command_and_batch(types):
    setting = f"model.model_tensor_type={types}"
    names = kernels_of_any_run(build(EXAMPLE, setting))
    for mode in Mode:
        model = build(EXAMPLE, setting, mode=mode)
        for batch in (2, 7):
            assert kernels_of(model.step(mode, batch).ops) <= names


@pytest.mark.slow
def test_another_cpu_is_compiled_for_but_not_run(folder, random):
    sections = {"model": {"loss": "mse", "batch_size": 2}, "train_set": {"path": "data.dat"}}
    Path("model.yaml").write_text(model_text([source(3), dense("out", 1)], **sections))
    random.random((2, 4), "float32").tofile("data.dat")
    environment = {"NNTCLI_CPU": FOREIGN, "NNTCLI_CACHE_DIR": "cache"}
    compiled = report("compile", **environment)
    assert Path(compiled["cache"]).name == folder_for(FAMILIES[FOREIGN]).name
    assert sorted(path.stem for path in Path(compiled["cache"]).iterdir()) == compiled["kernels"]
    assert f"cannot run '{FOREIGN}'" in nntcli("train", status=2, **environment).stderr
    assert "not a family" in nntcli("compile", status=2, NNTCLI_CPU="pentium").stderr
