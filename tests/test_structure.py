import ast
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT, model_text, source

STAGES = [
    "wording",
    "errors",
    "cpu_features",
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

LOW_PRECISION_MODULES = {
    "nntcli.graph.rounding",
    "nntcli.kernels.matmul.dot_schedule",
    "nntcli.kernels.packed",
    "nntcli.weights.packing",
    "nntcli.weights.quantizing",
}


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


@pytest.mark.parametrize(
    ("types", "expected"), [("FP32-FP32", set()), ("QINT8-BF16", LOW_PRECISION_MODULES)]
)
def test_only_a_model_in_low_precision_imports_the_code_for_it(tmp_path, types, expected):
    """Each module costs resident memory."""
    layers = [
        source("16:4:4"),
        {"type": "conv2d", "filters": 16, "kernel_size": 3, "padding": "same", "trainable": False},
        {"type": "reshape", "target_shape": "1:16:16"},
        {"type": "lstm", "unit": 16},
    ]
    path = tmp_path / "model.yaml"
    path.write_text(model_text(layers, model={"loss": "mse", "model_tensor_type": types}))
    command = [sys.executable, "-X", "importtime", "-m", "nntcli", "plan", path]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert set(imports.split()) & {"numba", *LOW_PRECISION_MODULES} == expected


def test_a_run_on_records_imports_nothing_for_text_or_temporary_files(tmp_path):
    """Each module costs resident memory."""
    (tmp_path / "zeros.dat").write_bytes(bytes(4 * 3 * 4))
    layers = [source(2), {"type": "fully_connected", "unit": 1}]
    path = tmp_path / "model.yaml"
    path.write_text(model_text(layers, model={"loss": "mse"}, train_set={"path": "zeros.dat"}))
    command = [sys.executable, "-X", "importtime", "-m", "nntcli", "train", path, "--no-save"]
    for _ in range(2):  # the first run may have to build kernels
        imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    unwanted = re.compile(r"nntcli\S*\.(text|hub|adapters)|tempfile|shutil")
    assert not list(filter(unwanted.match, imports.split()))


def test_only_the_commands_print():
    for path, stage, nodes in modules():
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        names = {function.id for function in called if isinstance(function, ast.Name)}
        assert stage == "cli" or "print" not in names, path
