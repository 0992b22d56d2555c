"""However a run is stopped, resuming it ends with the bits of one that was not."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli.api.runs import start_training
from nntcli.data.listener import Listener
from nntcli.graph.lowering import Mode
from nntcli.training.session import Session
from nntcli.training.start import Start, TrainOptions
from nntcli.training.trainer import Trainer
from nntcli.weights.store import open_weights
from tests.harness import build, nntcli, report
from tests.marks import slow, sweep
from tests.project import COMMAND, ERRATIC, MODEL, files_in, write_project

KILLS = int(os.environ.get("NNTCLI_TEST_KILLS", "4"))
SCHEDULE = "optimizer.decay_rate=0.5", "optimizer.decay_steps=40"

KILLED_AT_A_CHANGE = """
import itertools, os, sys
from nntcli.cli.main import main

changes, fatal = itertools.count(), int(sys.argv.pop(1))

def watch(event, arguments):
    is_change = event in ("os.rename", "os.link") and "run" in os.fspath(arguments[1]).split("/")
    if is_change and next(changes) == fatal:
        os.kill(os.getpid(), 9)

sys.addaudithook(watch)
main()
"""


@pytest.fixture(autouse=True)
def project(folder):
    write_project(distance=20)


def logged(path):
    return [json.loads(line) | {"seconds": 0} for line in Path(path).read_text().splitlines()]


def outcome(folder):
    """But for the times, and a companion's note of the .bin that was there before."""
    files = {name: each for name, each in files_in(folder).items() if "earlier" not in name}
    for path in (Path(folder, name) for name in files if name.endswith(".bin.safetensors")):
        metadata = open_weights(path).metadata
        arrays = {name: array.tobytes() for name, array in load_file(path).items()}
        files[path.name] = arrays | metadata | {"beside": metadata["beside"].split()[0]}
    return files | {"log": logged(f"{folder}/log")}


@pytest.mark.parametrize(
    "settings",
    [
        ["model.patience=2", "optimizer.learning_rate=3", "model.epochs=9"],
        slow(["model.model_tensor_type=fp16-fp16", "model.loss_scale=1e9", "model.epochs=2"]),
        ["model.fsu=true", "optimizer.type=sgd", "optimizer.momentum=0.9", "model.epochs=2"],
    ],
    ids=["early stopping", "loss scale", "swapped"],
)
def test_a_run_stopped_again_and_again(folder, engine, settings):
    files = {"train_set": "train", "valid_set": "test", "test_set": "test"}
    paths = (f"{name}.path={folder}/{file}.npz" for name, file in files.items())
    model = build(MODEL, *paths, *SCHEDULE, *settings)

    def run(path, steps):
        Path(path).mkdir(exist_ok=True)
        weights, asked = Path(path, "w.safetensors"), count()
        options = TrainOptions(save_path=weights, resume_from=weights, log_path=Path(path, "log"))
        with ExitStack() as stack:
            start = Start(model, options, print, stack)
            sets = start.open_data(Listener(), stack)
            modes = {"train_set": Mode.TRAIN, "valid_set": Mode.EVALUATE}
            data = {name: (mode, sets.by_name[name]) for name, mode in modes.items()}
            session = Session(model, engine, data, start.weights)
            trainer = Trainer(session, start, print, lambda: next(asked) >= steps)
            list(trainer.epochs())
        return trainer

    assert run("whole", np.inf).is_finished
    stops = set()
    while not (trainer := run("parts", 5)).is_finished:
        stops.add(trainer.progress.samples)
    assert {80, 160, 203} <= stops  # the last of them is in validation
    assert outcome("parts") == outcome("whole")


def test_a_run_stopped_between_two_shortened_batches_resumes():
    """203 samples would end in a batch of one, so the batch norm gets 102 and 101 instead."""
    paths = "train_set.path=train.npz", "valid_set.path=test.npz", "test_set.path=test.npz"
    model = build(MODEL, *paths, "model.batch_size=202", "model.epochs=1")
    options = TrainOptions(save_path=Path("w.safetensors"), resume_from=Path("w.safetensors"))

    def run(steps):
        asked = count()
        with ExitStack() as stack:
            training = start_training(
                model, options, Listener(), stack, lambda: next(asked) >= steps
            )
            list(training.trainer.epochs())
        return training.trainer.progress

    assert run(1).samples == 102
    assert run(np.inf)[:2] == (1, 2)


def arguments_for(folder, name="w.safetensors", best=None):
    Path(folder).mkdir(exist_ok=True)
    keeping = f"model.save_best_path={folder}/{best}" if best else "model.patience=99"
    settings = (f"--set={setting}" for setting in (*SCHEDULE, keeping))
    return ["train", "--save", f"{folder}/{name}", "--log", f"{folder}/log", *settings]


@pytest.mark.parametrize("seed", sweep(range(KILLS), quick=1))
def test_a_run_killed_at_random_moments(seed):
    files = [("w.safetensors", "best.safetensors"), ("w.bin", None), ("w.bin", "best.bin")]
    whole, killed = (
        [*arguments_for(name, *files[seed % 3]), "--set=optimizer.learning_rate=1", "--epochs=30"]
        for name in ("whole", "run")
    )
    nntcli(*whole)
    random = np.random.default_rng(seed)
    for _ in range(2):
        command = [*COMMAND, *killed, "--resume", "--set=model.save_every=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for _ in range(random.integers(1, 8)):
                process.stdout.readline()
            time.sleep(random.uniform(0, 0.01))
            process.kill()
    nntcli(*killed, "--resume")
    assert files_in("run").keys() == files_in("whole").keys()
    assert outcome("run") == outcome("whole")


@pytest.mark.slow
@pytest.mark.parametrize("files", [("w.bin", "best.bin"), ("w.safetensors", None)])
def test_a_kill_before_each_change_of_a_name(files):
    """Among them are those that move an earlier run's files aside."""
    for name in ("whole", "run"):
        nntcli(*arguments_for(name, *files), "--epochs=2", "--seed=1")
    shutil.copytree("run", "before")
    nntcli(*arguments_for("whole", *files), "--epochs=2")
    arguments = [*arguments_for("run", *files), "--epochs=2"]
    for change in count():
        shutil.rmtree("run")
        shutil.copytree("before", "run")
        command = [sys.executable, "-c", KILLED_AT_A_CHANGE, str(change), *arguments]
        if subprocess.run(command, capture_output=True).returncode != -signal.SIGKILL:
            break
        nntcli(*arguments, "--resume")
        assert outcome("run") == outcome("whole")
        assert {*files_in("before").values()} <= {*files_in("run").values()}
    assert change >= 6


@pytest.mark.parametrize("number", sweep([signal.SIGINT, signal.SIGTERM], quick=1))
def test_a_signal_saves_the_step_that_was_reached(number):
    np.savez("train", x=np.random.default_rng(0).random((5000, 4)), y=np.arange(5000) % 3)
    arguments = "train", "--batch-size=2", "--save=w.bin"
    with subprocess.Popen(
        [*COMMAND, *arguments, "--epochs=9999", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        next(line for line in process.stderr if line.startswith(b"epoch"))
        time.sleep(0.02)
        process.send_signal(number)
        process.send_signal(number)
        stopped = json.loads(process.communicate()[0])
    progress = open_weights(Path(stopped["saved"])).progress
    assert (process.returncode, stopped["status"]) == (128 + number, "stopped")
    assert progress.position in stopped["error"]
    nntcli(*arguments, "--resume", "--epochs", progress.epoch + 1)
    nntcli(*arguments, "--save=whole.bin", "--epochs", progress.epoch + 1)
    assert Path("w.bin").read_bytes() == Path("whole.bin").read_bytes()


@pytest.mark.parametrize("name", sweep(["w.bin", "w.safetensors"], quick=1))
@pytest.mark.parametrize("resume", [["--resume"], []])
def test_a_full_disk_loses_nothing(folder, name, resume):
    arguments = "train", "--save", name, "--set=hidden.unit=500"
    nntcli(*arguments, "--epochs=2")
    before = files_in(folder)
    done = subprocess.run(
        [*COMMAND, *arguments, "--json", *resume],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
    )
    assert done.returncode == 1
    assert "cannot write it: File too large" in json.loads(done.stdout)["error"]
    assert files_in(folder).items() >= before.items()
    assert not list(folder.glob(".*"))
    assert len(report(*arguments, "--resume")["epochs"]) == 2


@pytest.mark.slow
def test_a_second_run_is_refused_until_the_first_is_killed(folder):
    with subprocess.Popen([*COMMAND, "train", "--epochs=9999999"], stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        try:
            assert "another nntcli is writing it" in nntcli("train", status=2).stderr
            nntcli("train", "--no-save")
        finally:
            first.kill()
    nntcli("train")
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    ("change", "message"),
    sweep(
        [
            ("--seed=1", "seed was 0 and is now 1"),
            ("--no-shuffle", "shuffle was true and is now false"),
            ("--batch-size=8", "model.batch_size was 16 and is now 8"),
            ("--set=optimizer.type=adamw", "optimizer.type was adam and is now adamw"),
            ("--set=optimizer.learning_rate=1", "learning_rate was 0.03 and is now 1.0"),
            ("--set=hidden.activation=tanh", "hidden.activation was the default and is now tanh"),
            ("--set=out.unit=2", "out.unit was 3 and is now 2"),
            ("--set=train_set.scale=1", "train_set.scale was 0.1"),
            ("--set=train_set.path=test.npz", "train_set's samples was 203"),
            ("--set=valid_set.path=train.npz", "valid_set's samples was 50"),
        ],
        quick=2,
    ),
)
def test_another_run_is_not_resumed(folder, change, message):
    nntcli("train", "--save=w.bin", "--epochs=1")
    before = files_in(folder)
    assert message in nntcli("train", "--save=w.bin", "--resume", change, status=2).stderr
    assert files_in(folder) == before


@pytest.mark.slow
def test_a_run_may_move_and_change_its_means(folder):
    best = "--set=model.save_best_path=moved/best.bin"
    expected = report("train", *ERRATIC, "--set=model.monitor=accuracy", "--no-save")["test"]
    nntcli("train", *ERRATIC, "--set=model.save_best_path=best.bin", "--epochs=8")
    files = list(folder.iterdir())
    Path("moved").mkdir()
    for path in files:
        path.rename(Path("moved", path.name))
    means = "--threads=1", "--memory-budget=1GiB", "--set=model.fsu=true", best
    resumed = report("train", "moved/model.yaml", "--resume", *ERRATIC, *means)
    assert (len(resumed["epochs"]), resumed["test"]) == (1, expected)


def test_a_bin_without_a_record_resumes_with_any_settings():
    nntcli("train", "--save=w.bin", "--epochs=1")
    Path("w.bin.safetensors").unlink()
    assert len(report("train", "--save=w.bin", "--resume", "--seed=1")["epochs"]) == 3


def test_the_log_has_each_epoch_once_and_replaces_nothing():
    Path("log").write_text("notes\n")
    first = report("train", "--log=log", "--epochs=2")["epochs"]
    assert Path("log.earlier-1").read_text() == "notes\n"
    with Path("log").open("a") as file:
        file.write('{"epoch": 3, "train_loss": 1}\n{"ep')
    rest = report("train", "--log=log", "--resume")["epochs"]
    assert list(map(json.loads, Path("log").read_text().splitlines())) == first + rest
