"""The budget as users meet it: the operating system's peak of a whole command."""

import os
import re
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from nntcli import system
from nntcli.api.report import plan_report
from nntcli.errors import InputError
from nntcli.memory.swap_file import _usual_folders
from nntcli.training.instance import Instance
from nntcli.training.model import Model
from nntcli.training.planning import Planning, usual_jobs
from tests.harness import build, model_text, nntcli, report
from tests.marks import sweep

MIB = 2**20
LAYERS = [
    {"name": "x", "type": "input", "input_shape": "3:32:32"},
    *[
        {"type": "conv2d", "filters": 32, "kernel_size": 3, "padding": 1},
        {"type": "batch_normalization", "activation": "relu"},
    ]
    * 4,
    {"type": "pooling2d", "pooling": "max", "pool_size": 4, "flatten": True},
    *[{"type": "fully_connected", "unit": 700, "activation": "relu"}] * 3,
    {"type": "fully_connected", "unit": 10, "activation": "softmax"},
]
DATA = {"path": "data.npz"}
TEXT = model_text(LAYERS, model={"loss": "cross"}, train_set=DATA, valid_set=DATA, test_set=DATA)


@pytest.fixture
def project(folder, random):
    Path("model.yaml").write_text(TEXT)
    np.savez("data.npz", x=random.random((70, 3, 32, 32), np.float32), y=np.arange(70) % 10)


def smallest(command, *arguments):
    refusal = nntcli(command, *arguments, "--memory-budget", "1MiB", status=2).stderr
    return int(re.search(r"The smallest that can is (\d+)MiB", refusal)[1]) * MIB


@pytest.mark.slow
def test_training_stays_within_any_budget_that_plan_accepts(project):
    plain, least = report("plan")["predicted_peak_bytes"], smallest("plan")
    assert least == smallest("train") < 0.7 * plain
    assert not Path("model.safetensors").exists()
    files = set()
    for budget in (2 * plain, (plain + least) // 2, least):
        predicted = report("plan", "--memory-budget", budget)["predicted_peak_bytes"]
        peak = report("train", "--epochs", 2, "--memory-budget", budget)["peak_rss_bytes"]
        assert predicted - 4 * MIB <= peak <= predicted <= budget
        files.add(Path("model.safetensors").read_bytes())
    assert len(files) == 1
    assert (
        report("train", "--resume", "--epochs", 3, "--memory-budget", least)["peak_rss_bytes"]
        <= least
    )
    nntcli("train", "--memory-budget", least - 2 * MIB, status=2)


@pytest.mark.parametrize("weights", sweep(["w.safetensors", "w.bin"], quick=1))
def test_inference_streams_its_weights(project, weights):
    nntcli("train", "--save", weights)
    for command in ("infer", "eval"):
        arguments = command, "--weights", weights, "--batch-size", 1
        plain, least = report(*arguments), smallest(*arguments)
        tight = report(*arguments, "--memory-budget", least)
        assert tight.pop("peak_rss_bytes") <= least < plain.pop("peak_rss_bytes")
        times = {"seconds": 0, "first_batch_seconds": 0}
        assert tight | times == plain | times


@pytest.mark.slow
@pytest.mark.parametrize("types", ["BF16-BF16", "QINT8-FP32", "Q4_0-BF16"])
def test_rounded_weights_stay_within_the_prediction(project, types):
    """The first filters stay plain, the next layers are packed, and the last is trained."""
    layers = [layer | {"trainable": False} for layer in LAYERS[:-1]]
    text = model_text([*layers, LAYERS[-1]], train_set=DATA, test_set=DATA)
    Path("model.yaml").write_text(text + f"\nmodel: {{loss: cross, model_tensor_type: {types}}}")
    for command, mode in (("train", "train"), ("infer", "infer")):
        results, least = set(), smallest(command)
        for budget in (4 * least, least):
            plan = report("plan", "--mode", mode, "--memory-budget", budget)
            run = report(command, "--memory-budget", budget)
            assert run["peak_rss_bytes"] <= plan["predicted_peak_bytes"] <= budget
            assert bool(plan["measures"]["swap_file_bytes"]) == (budget == least)
            if plan["measures"]["samples_at_once"] == plan["batch_size"]:
                results.add((Path("model.safetensors").read_bytes(), str(run.get("predictions"))))
        assert len(results) == 1


@pytest.fixture
def deep_project(folder, random):
    """A large model, in the sense of `is_large`."""
    layers = [{"type": "fully_connected", "unit": 384, "activation": "relu"}]
    layers = [{"type": "input", "input_shape": "1:8:384"}, {"repeat": 60, "layers": layers}]
    keys = {"loss": "mse", "batch_size": 1, "lora_rank": 8}
    Path("model.yaml").write_text(model_text(layers, model=keys, train_set=DATA))
    x, y = random.random((2, 3, 1, 8, 384), np.float32)
    np.savez("data.npz", x=x, y=y)


def test_under_a_budget_only_a_child_makes_a_large_models_ops(deep_project, engine, monkeypatch):
    lowered, step = [], Model.step
    monkeypatch.setattr(Model, "step", lambda *given: lowered.append(given) or step(*given))
    model = build(Path("model.yaml").read_text(), "model.memory_budget=8GiB")
    assert Instance(engine, usual_jobs(model, 1)).executable.entry_points["train 1"].call_count
    assert not lowered


@pytest.mark.slow
def test_a_large_model_stays_within_the_smallest_budget(deep_project):
    usual = report("train", "--save", "usual.safetensors")["peak_rss_bytes"]
    least = report("plan", "--show-memory")["smallest_budget_bytes"]
    assert least == smallest("plan") == smallest("train") < 0.8 * usual
    assert report("train", "--memory-budget", least)["peak_rss_bytes"] <= least
    assert Path("model.safetensors").read_bytes() == Path("usual.safetensors").read_bytes()


@pytest.mark.slow
def test_memory_grows_with_neither_epochs_nor_samples(folder):
    layers = [{"type": "fully_connected", "unit": 8, "input_shape": 4}]
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse", "batch_size": 1000}))
    peaks = []
    for samples, epochs in ((50_000, 1), (50_000, 50), (500_000, 1)):
        np.ones((samples, 12), np.float32).tofile("data.dat")
        trained = report("train", "--set=train_set.path=data.dat", "--epochs", epochs)
        peaks.append(trained["peak_rss_bytes"])
    os.truncate("data.dat", 48 * 100_000)
    predicted = report("infer", "--set=test_set.path=data.dat")
    assert len(predicted["predictions"][0]) == 100_000
    assert max(*peaks, predicted["peak_rss_bytes"]) < peaks[0] + MIB


def test_the_swap_file_is_private_and_gone_after_a_kill(project, folder):
    (swap := folder / "swap").mkdir()
    options = "--set=model.fsu=true", "--set=model.fsu_path=swap", "--epochs=9999", "--no-save"
    with subprocess.Popen(
        [sys.executable, "-m", "nntcli", "train", *options], stdout=subprocess.PIPE
    ) as run:
        run.stdout.readline()
        (link,) = (
            link
            for link in Path(f"/proc/{run.pid}/fd").iterdir()
            if link.readlink().is_relative_to(swap)
        )
        status = link.stat()
        run.send_signal(signal.SIGKILL)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert status.st_size > 20 * MIB
    assert not list(swap.iterdir())


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error(project):
    nntcli("compile", "--set=model.fsu=true")
    command = [sys.executable, "-m", "nntcli", "train", "--set=model.fsu=true", "--epochs=9999"]
    limit = (4 * MIB, 4 * MIB)
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    assert done.returncode == 1
    assert "cannot make a swap file of" in done.stderr
    assert "Compiling" not in done.stderr

    with subprocess.Popen(
        [*command, "--no-save"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        run.stdout.readline()
        resource.prlimit(run.pid, resource.RLIMIT_FSIZE, limit)
        assert "the swap file cannot be written" in run.communicate(timeout=60)[1]
    assert run.returncode == 1
    missing = nntcli("train", "--set=model.fsu=true", "--set=model.fsu_path=nowhere", status=2)
    assert "nowhere: cannot make a swap file" in missing.stderr


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a folder in memory")
def test_a_folder_in_memory_is_never_the_default(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert system.is_in_memory(Path("/dev/shm"))
    assert Path("/dev/shm") not in _usual_folders(near=Path("/dev/shm"))


def test_a_plan_larger_than_the_memory_is_refused_with_a_budget_that_works(monkeypatch):
    planning = Planning(usual_jobs(build(TEXT), 32))
    peak = planning.plain.summary.peak
    monkeypatch.setattr(system, "available_bytes", lambda: peak - 1)
    with pytest.raises(InputError, match=r"Try --memory-budget \d+MiB") as refusal:
        planning.check_available(peak)
    budget = int(re.search(r"(\d+)MiB", refusal.value.hint)[1]) * MIB
    assert planning.best_within(budget).peak <= budget < peak


def test_a_model_too_large_for_any_machine_is_refused_at_once(folder):
    wide = {"type": "fully_connected", "unit": 40_000}
    layers = [wide | {"input_shape": 40_000}, *[wide] * 400]
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse", "batch_size": 1}))
    np.zeros(80_000, np.float32).tofile("data.dat")
    done = nntcli("train", "--set=train_set.path=data.dat", status=2, NNTCLI_CACHE_DIR="cache")
    assert "is available" in done.stderr
    assert "--memory-budget" in done.stderr
    assert "Compiling" not in done.stderr
    assert "does NOT fit" in nntcli("plan").stdout


def test_show_memory_fits_a_screen_and_its_parts_add_up(project):
    arguments = "plan", "--show-memory", "--memory-budget", "75MiB"
    plan, lines = report(*arguments), nntcli(*arguments).stdout.splitlines()
    assert sum(plan["parts"].values()) == plan["predicted_peak_bytes"]
    assert plan["expected_slowdown"] > 1
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert nntcli(*arguments, PYTHONIOENCODING="ascii").stdout.count("#") > 100


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not(project, monkeypatch):
    # What a process measures at its start varies with the page cache, so here it is given.
    def plan(batch, startup):
        for name in ("resident_bytes", "peak_resident_bytes"):
            monkeypatch.setattr(system, name, lambda: startup)
        model = build(TEXT, "model.memory_budget=80MiB", f"model.batch_size={batch}")
        planning = Planning(usual_jobs(model, batch))
        return plan_report(planning, planning.choose(), with_limits=batch == 32)

    limits, usual, larger = plan(32, 30 * MIB), 30 * MIB, 40 * MIB
    whole, swapped = limits["largest_batch"], limits["largest_batch_with_swapping"]
    slowed = [plan(n, usual)["expected_slowdown"] > 1 for n in (whole, whole + 1, swapped)]
    assert slowed == [False, True, True]
    with pytest.raises(InputError, match="cannot be met"):
        plan(swapped + 1, usual)
    promised = plan(32, larger)["largest_batch_with_swapping"]
    assert plan(promised, larger + MIB)["predicted_peak_bytes"] <= 80 * MIB


def test_the_picture_has_every_tensor_and_keeps_names_text(project):
    Path("model.yaml").rename(name := "<a>&\x07.yaml")
    plan = report("plan", name, "--output", "plan.svg")
    picture = ElementTree.parse("plan.svg")
    titles = [title.text.split(",")[0] for title in picture.iterfind(".//{*}title")]
    assert sorted(titles) == sorted(
        name for tensor in plan["tensors"] for name in (tensor["name"], *tensor["overwritten_by"])
    )
    assert picture.find("{*}text").text.startswith("<a>&?.yaml")
    nntcli("plan", name, "--output", "plan.png", status=2)


@pytest.mark.slow
def test_a_run_accepts_plans_smallest_budget_where_the_search_sets_it(folder):
    """`plan` searches without data, so its process is smaller than the run's."""
    layers = [
        {"type": "input", "input_shape": 150528},
        {"type": "fully_connected", "unit": 300},
    ]
    np.zeros((64, 150528 + 300), np.float32).tofile("data.dat")
    text = model_text(layers, train_set={"path": "data.dat"}, optimizer={"type": "sgd"})
    Path("model.yaml").write_text(text + "\nmodel: {loss: mse, batch_size: 64, epochs: 1}")
    least = report("plan", "--show-memory")["smallest_budget_bytes"]
    assert report("train", "--no-save", "--memory-budget", least)["peak_rss_bytes"] <= least
