import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import ROOT, model_text, nntcli, report

LAYERS = [
    {
        "name": "fc",
        "type": "fully_connected",
        "unit": 19,
        "input_shape": 3,
        "weight_initializer": "zeros",
    },
    {"type": "huber", "delta": 0.5},
]


@pytest.fixture
def installed(folder, monkeypatch, random):
    """The example, laid out as pip would install it."""
    example = ROOT / "examples" / "huber"
    shutil.copytree(example / "nntcli_huber", "site/nntcli_huber")
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    (info := Path("site/nntcli_huber-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: nntcli-huber\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nhuber = {entries['huber']}\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder / "site"), str(ROOT)]))
    x, y = (random.normal(size=(7, width)).astype(np.float32) for width in (3, 19))
    np.savez("data.npz", x=x, y=y)
    sections = {"train_set": {"path": "data.npz"}, "optimizer": {"type": "sgd", "learning_rate": 1}}
    Path("model.yaml").write_text(model_text(LAYERS, **sections))
    return x, y


def test_a_loss_with_its_own_kernel_trains(installed):
    x, y = installed
    expected = np.where(abs(y) < 0.5, y**2 / 2, 0.5 * (abs(y) - 0.25)).mean()
    assert report("train")["epochs"][0]["train_loss"] == pytest.approx(expected, rel=1e-5)
    step = x.T @ np.clip(y, -0.5, 0.5) / y.size
    np.testing.assert_allclose(load_file("model.safetensors")["fc:weight"], step, atol=1e-7)
    assert "numba" not in nntcli("train", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "ONNX has no form for [huber0]" in nntcli("export", "--output=m.onnx", status=2).stderr


@pytest.mark.slow
def test_a_changed_kernel_is_compiled_again_and_its_faults_are_shown(installed):
    nntcli("compile")
    kernels = Path("site/nntcli_huber/kernels.py")
    kernels.write_text(kernels.read_text().replace("slope * 0.5", "slop * 0.5"))
    assert "'slop'" in nntcli("compile", status=1).stderr
