"""The manual's commands that download packages or a network. `pytest -m downloads` runs these."""

import os
import re
import shutil
import sys

import pytest

from tests.harness import ROOT
from tests.pages import PAGES, follow, shell, steps_of
from tests.test_docs import photo, picture_folders

pytestmark = pytest.mark.downloads
TUTORIAL = ROOT / "docs" / "tutorials" / "photos.md"


def commands(start):
    found = (re.findall(rf"(?m)(?:^|`)({start} [^`#\n]*)", page.read_text()) for page in PAGES)
    return sorted({command.strip() for each in found for command in each})


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Runs a command in a fresh copy of the project, with an empty environment activated."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    shell(f"'{sys.executable}' -m venv own", cwd=folder)
    environment = {key: value for key, value in os.environ.items() if key != "NNTCLI_VENV"}
    environment["PYTEST_ADDOPTS"] = "-k structure"  # the rest has been run already

    def run(command):
        return shell(f". own/bin/activate; {command}", cwd=folder, env=environment)

    run.folder = folder
    yield run
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def resnet18(checkout):
    name, script = next(step for kind, step in steps_of(TUTORIAL) if kind == "file")
    (checkout.folder / name).write_text(script)
    checkout(f"{commands('pip install timm')[0]}; python {name}")
    return checkout.folder / "resnet18.onnx"


@pytest.mark.parametrize("command", commands("pip install"))
def test_installing(checkout, command):
    # From elsewhere, so that only what has been installed can be imported.
    assert "weights" in checkout(f"{command}; cd datasets; nntcli compile ../configs/fashion.yaml")


@pytest.mark.parametrize("command", commands(r"\./run"))
def test_the_commands_that_set_themselves_up(checkout, command):
    assert re.search("Peak memory|passed", checkout(command))


def test_the_tutorial_with_the_real_network(folder, resnet18):
    shutil.copy(resnet18, folder)
    picture_folders(folder / "pictures")
    photo(folder / "photo.jpg")
    follow(TUTORIAL)
    assert (folder / "mine.onnx").stat().st_size > 40e6


@pytest.mark.parametrize(
    "command",  # a last word in capitals stands for the reader's own file or folder
    [each for each in commands("benchmarks/run") if not re.search(" [A-Z]+$", each)],
)
def test_benchmarks_print_their_tables(checkout, resnet18, command):
    """With `-s`, these are the figures of docs/performance.md."""
    print(f"\n{command}\n\n{(table := checkout(command))}")
    assert "|---|--:|" in table
