import ast
import subprocess
import sys

from tests.harness import ROOT

STAGES = [
    "wording",
    "errors",
    "system",
    "executable",
    "runtime",
    "config",
    "ops",
    "layers",
    "graph",
    "kernels",
    "memory",
    "linker",
    "compiler",
    "engine",
    "data",
    "weights",
    "training",
    "exchange",
    "api",
    "cli",
    "__main__",
]

IMPORT_ALL_BUT_KERNELS = """
import importlib, pkgutil, sys, nntcli
for module in pkgutil.walk_packages(nntcli.__path__, "nntcli."):
    is_kernel = module.name.startswith("nntcli.kernels.") and not module.name.endswith("schedule")
    if not (is_kernel or module.name.endswith("__main__")):
        importlib.import_module(module.name)
print(sorted({"numba", "llvmlite"} & set(sys.modules)))
"""


def modules():
    for path in (ROOT / "nntcli").rglob("*.py"):
        stage = path.relative_to(ROOT / "nntcli").parts[0].removesuffix(".py")
        if stage != "__init__":
            yield path, stage, list(ast.walk(ast.parse(path.read_text())))


def imported_stages(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "nntcli":
            yield from (alias.name for alias in node.names if alias.name in STAGES)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("nntcli."):
            yield node.module.split(".")[1]


def test_imports_run_one_way():
    for path, stage, nodes in modules():
        for imported in imported_stages(nodes):
            assert STAGES.index(imported) <= STAGES.index(stage), (path, imported)


def test_only_the_kernels_load_numba():
    loaded = subprocess.check_output([sys.executable, "-c", IMPORT_ALL_BUT_KERNELS], text=True)
    assert loaded.strip() == "[]"


def test_only_the_commands_print():
    for path, stage, nodes in modules():
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = {function.id for function in called if isinstance(function, ast.Name)}
        assert stage == "cli" or "print" not in names, path
