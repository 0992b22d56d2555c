import re

from tests.harness import ROOT

STAGES = [
    *(
        "wording",
        "errors",
        "system",
        "config",
        "ops",
        "kernels",
        "layers",
        "graph",
        "memory",
        "runtime",
    ),
    *("data", "formats", "training", "api", "cli", "__main__"),
]


def sources():
    for path in (ROOT / "nntcli").rglob("*.py"):
        if (stage := path.relative_to(ROOT / "nntcli").parts[0].removesuffix(".py")) != "__init__":
            yield path, stage, path.read_text()


def test_imports_run_one_way():
    for path, stage, text in sources():
        for imported in re.findall(r"from nntcli(?:\.| import )([a-z]+)", text):
            assert STAGES.index(imported) <= STAGES.index(stage), path
            assert imported != "kernels" or stage == "kernels", path


def test_only_kernels_import_numba_and_only_the_commands_print():
    for path, stage, text in sources():
        assert stage == "kernels" or not re.search(r"(import|from) (numba|llvmlite)", text), path
        assert stage == "cli" or not re.search(r"\bprint\(", text), path
