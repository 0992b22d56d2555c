import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from nntcli.cli import commands
from nntcli.cli.display.styles import text_of
from nntcli.cli.output import Output
from nntcli.cli.reports.scores import score_fields
from nntcli.kernels.cache import chosen_target, folder_for
from nntcli.training.scoring import Score
from tests.harness import ROOT, nntcli, report
from tests.marks import sweep
from tests.project import COMMAND, files_in, write_project


@pytest.fixture(autouse=True)
def project(folder):
    write_project()


def test_train_then_eval_and_infer_with_no_arguments():
    trained = report("train")
    assert (trained["status"], trained["saved"]) == ("ok", "model.safetensors")
    assert [epoch["epoch"] for epoch in trained["epochs"]] == [1, 2, 3, 4]
    assert trained["epochs"][-1]["valid_accuracy"] == trained["test"]["accuracy"] > 0.9
    assert report("eval").items() >= trained["test"].items()

    predictions, labels = np.array(report("infer")["predictions"][0]), np.load("test.npz")["y"]
    assert -np.log(predictions[range(50), labels]).mean() == pytest.approx(
        trained["test"]["loss"], rel=1e-4
    )
    assert [int(line.split()[2]) for line in nntcli("infer").stdout.splitlines()] == list(
        predictions.argmax(1)
    )

    np.save("x", np.load("test.npz")["x"])
    nntcli("infer", "--input", "x.npy", "--output", "p.npy", "--batch-size", 7)
    np.testing.assert_allclose(np.load("p.npy"), predictions.reshape(50, 1, 1, 3), atol=1e-6)


@pytest.mark.slow
def test_the_readme_example_learns():
    result = report("train", ROOT / "configs" / "fashion.yaml", "--epochs", 3, "--no-save")
    assert result["test"]["accuracy"] > 0.85


def test_a_seed_gives_the_same_bits_for_any_threads_and_plan():
    runs = [
        ["--threads", 1],
        ["--threads", 2],
        ["--threads", 4],
        ["--set", "model.memory_optimization=0"],
    ]
    for number, options in enumerate([*runs, ["--seed", 1]]):
        nntcli("train", "--save", f"{number}.bin", *options)
    *same, other = (Path(f"{number}.bin").read_bytes() for number in range(5))
    assert set(same) == {same[0]} != {other}


@pytest.mark.parametrize("name", sweep(["w.bin", "w.safetensors"], quick=1))
@pytest.mark.parametrize("optimizer", ["type=adam", "type=adamw", "type=sgd|momentum=0.9"])
def test_resuming_gives_the_bits_of_one_run(name, optimizer):
    options = [f"--set=optimizer.{key}" for key in optimizer.split("|")]
    nntcli("train", "--save", f"whole_{name}", *options)
    nntcli("train", "--save", name, "--resume", "--epochs", 1, *options)
    assert len(report("train", "--save", name, "--resume", *options)["epochs"]) == 3
    assert Path(name).read_bytes() == Path(f"whole_{name}").read_bytes()


@pytest.mark.slow
def test_a_new_run_keeps_a_few_earlier_files(folder):
    for seed in range(5):
        earlier = Path("w.bin").read_bytes() if seed else None
        nntcli("train", "--epochs", 2, "--seed", seed, "--save", "w.bin")
    assert sorted(path.name for path in folder.glob("*w.*")) == [
        f"w{mark}.bin{companion}"
        for mark in ("", ".earlier-1", ".earlier-2", ".earlier-3")
        for companion in ("", ".safetensors")
    ]
    assert Path("w.earlier-1.bin").read_bytes() == earlier


def test_divergence_fails_and_keeps_the_saved_weights():
    nntcli("train")
    good = Path("model.safetensors").read_bytes()
    result = report("train", "--set", "optimizer.learning_rate=1e37", status=1)
    assert result["status"] == "error"
    assert "diverged" in result["error"]
    assert Path("model.safetensors").read_bytes() == good


@pytest.mark.parametrize(
    ("arguments", "message"),
    sweep(
        [
            (["infer"], "model.safetensors: there are no trained weights"),
            (["train", "other.ini"], "other.ini: cannot read the model"),
            (["train", "--epochs", "0"], "--epochs"),
            (["train", "--nope"], "No such option"),
            (["train", "--set", "out.unit=2"], "train.npz[y], row 3: the value 2 is not a class"),
            (["train", "--set", "train_set.path=none.npz"], "there is no file none.npz"),
            (["train", "--set", "model.loss="], "has no loss"),
            (["train", "--save", "nowhere/w.bin"], "there is no folder nowhere"),
            (["train", "--save", "train.npz"], "End it in .safetensors"),
            (["train", "--log", "model.yaml"], "would replace another file"),
            (["train", "--set", "model.save_best_path=model.safetensors"], "would replace another"),
            (["train", "--set=model.patience=2", "--set=model.monitor=mae"], "no metric 'mae'"),
            (["train", "--require", "valid_acuracy>=0.9"], "no metric 'valid_acuracy'"),
            (["train", "--require", "train_accuracy>=0.9"], "Choose from: train_loss, valid_loss"),
            (["train", "--require", "valid_accuracy"], "is not a condition"),
            (["train", "--require", "valid_accuracy>=nan"], "is not a condition"),
            (["train", "--require", "valid_accuracy>=90"], "accuracy is from 0 to 1"),
            (["train", "--require", "recall[3]>0"], "there is no class '3'"),
            (["train", "--weights", "model.yaml"], "End it in .safetensors"),
            (["infer", "--input", "x.npy", "--output", "x.npy"], "would replace another file"),
            (
                ["infer", "--set", "test_set.path=x.npy", "--output", "x.npy"],
                "would replace another",
            ),
            (["compile", "--set", "train_set.mean=1,2"], "'mean' has 2 values"),
            (
                ["compile", "--set", "out.engine=gpu"],
                "`engine = gpu` cannot run here. Use `engine = cpu`",
            ),
            (["infer", "--input", "a.npy", "--input", "b.npy"], "2 given, but the model needs 1"),
        ],
        quick=7,
    ),
)
def test_a_mistake_exits_with_2_and_one_json_object(arguments, message):
    result = report(*arguments, status=2)
    assert result["status"] == "error"
    assert message in result["error"]
    assert files_in(".").keys() == {"model.yaml", "test.npz", "train.npz"}


def test_plan_needs_no_data_and_builds_no_kernel(folder):
    for path in folder.glob("*.npz"):
        path.unlink()
    plan = report("plan", NNTCLI_CACHE_DIR="cache")
    live = [
        sum(t["bytes"] for t in plan["tensors"] if t["first"] <= step <= t["last"])
        for step in range(len(plan["steps"]))
    ]
    assert (
        max(live) == plan["lower_bound_bytes"] <= plan["arena_bytes"] < plan["predicted_peak_bytes"]
    )
    assert report("plan", "--mode", "infer")["arena_bytes"] < plan["arena_bytes"]
    assert "calc_derivative" in nntcli("plan").stdout
    assert "optimizer state" in nntcli("plan", "--show-memory").stdout
    assert not Path("cache").exists()


@pytest.mark.slow
def test_after_compile_nothing_is_built_and_numba_is_never_loaded():
    environment = {"NNTCLI_CACHE_DIR": "cache", "PATH": ""}
    compiled = nntcli("compile", **environment)
    assert "Compiling" in compiled.stderr
    assert "momentum=0.9" in compiled.stdout
    for command in ("train", "eval", "infer"):
        log = nntcli(command, PYTHONPROFILEIMPORTTIME="1", **environment).stderr
        assert "numpy" in log
        assert not any(word in log for word in ("Compiling", "numba", "llvmlite", " rich"))


def test_help_imports_nothing_heavy():
    done = nntcli("--help", PYTHONPROFILEIMPORTTIME="1")
    assert "train" in done.stdout
    assert "numpy" not in done.stderr


def parsed(name, *arguments):
    return commands.nntcli.commands[name].make_context(name, list(arguments)).params


def help_of(name):
    return CliRunner().invoke(commands.nntcli, [name, "--help"]).output


@pytest.mark.parametrize("name", commands.nntcli.commands)
def test_help_has_examples_that_parse(name):
    examples = help_of(name).split("Examples:")[1].strip().splitlines()
    assert examples
    for example in examples:
        program, command, *arguments = shlex.split(example.partition(" > ")[0])
        assert (program, command) == ("nntcli", name)
        parsed(name, *arguments)


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("train", "--epochs --seed --threads --batch-size --memory-budget"),
        ("eval", "--threads --batch-size --memory-budget"),
        ("infer", "--seed --threads --batch-size --memory-budget"),
        ("plan", "--threads --batch-size --memory-budget"),
        ("compile", "--batch-size --memory-budget"),
        ("export", "--seed --threads --batch-size --memory-budget"),
    ],
)
def test_help_lists_the_options_that_apply_but_all_are_accepted(name, listed):
    shared = ["--epochs", "--seed", "--threads", "--batch-size", "--memory-budget"]
    assert [option for option in shared if option in help_of(name)] == listed.split()
    required = ["--output=m.onnx"] if name == "export" else []
    assert parsed(name, *required, *(f"{option}=3" for option in shared))["epochs"] == 3


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("--input a.png b.png c.png", None),
        ("m.yaml --input a.png b.png c.png --output p.csv", "m.yaml"),
        ("--input a.png --input b.png c.png -q m.ini", "m.ini"),
        ("--input=a.png b.png --threads 2 --input c.png", None),
        ("--input a.png b.png c.png m.YML", "m.YML"),
        ("--input a.png b.png c.png -- -m.yaml", "-m.yaml"),
    ],
)
def test_one_input_option_takes_several_files(line, model):
    options = parsed("infer", *line.split())
    assert options["inputs"] == (Path("a.png"), Path("b.png"), Path("c.png"))
    assert options["model"] == (model and Path(model))


@pytest.mark.parametrize("number", sweep([signal.SIGINT, signal.SIGTERM], quick=1))
def test_a_signal_stops_the_run_cleanly(folder, number):
    command = [*COMMAND, "train", "--epochs", "1000000", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(number)
        output, _ = process.communicate()
    assert (process.returncode, json.loads(output)["status"]) == (128 + number, "stopped")
    assert not list(folder.glob(".*"))
    assert report("eval")["samples"] == 50


@pytest.mark.slow
def test_a_reader_that_leaves_does_not_stop_training():
    with subprocess.Popen([*COMMAND, "train"], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert "finished its 4 epochs" in nntcli("train", "--resume").stderr


@pytest.mark.slow
def test_the_best_epoch_is_saved_too():
    settings = (
        "--set=model.save_best_path=best.bin",
        "--set=optimizer.learning_rate=3",
        "--epochs=9",
    )
    scores = [
        (epoch["valid_accuracy"], -epoch["valid_loss"])
        for epoch in report("train", *settings)["epochs"]
    ]
    best = report("eval", "--weights", "best.bin")
    assert (best["accuracy"], -best["loss"]) == max(scores) != scores[-1]


@pytest.mark.parametrize("command", sweep(["train", "infer"], quick=1))
def test_a_profile_and_its_trace(command):
    nntcli("train")
    assert "GFLOP/s" in nntcli(command, "--profile").stdout
    result = report(command, "--trace", "trace.json")
    rows, peak = result["profile"], result["peak_gflops"]["float32"]
    for row in rows:
        assert row["type"] == ("float32" if row["gflops"] else None)
        assert row["peak_share"] == (pytest.approx(row["gflops"] / peak) if row["gflops"] else None)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert rows[0]["layer"] == "(data)"
    assert next(row["layer"] for row in rows if row["gflops"]) == "hidden"
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [a["ts"] + a["dur"] for a in spans[:-1]] == pytest.approx([b["ts"] for b in spans[1:]])
    plan = report("plan", "--mode", command)
    assert max(e["args"]["bytes"] for e in events if e["ph"] == "C") == plan["lower_bound_bytes"]


def test_an_inner_layers_output():
    nntcli("train")
    nntcli("infer", "--layer", "hidden", "--output", "h.npy")
    weights = load_file("model.safetensors")
    expected = np.load("test.npz")["x"] * 0.1 @ weights["hidden:weight"] + weights["hidden:bias"]
    np.testing.assert_allclose(np.load("h.npy")[:, 0, 0], expected, atol=1e-5)
    assert "Did you mean 'hidden'" in nntcli("infer", "--layer", "hiden", status=2).stderr


def test_a_pipe_gets_plain_lines_of_any_length():
    trained = nntcli("train", "--no-save", FORCE_COLOR="1", COLUMNS="40")
    assert "\x1b" not in trained.stdout + trained.stderr
    number = r"[\d.,]+"
    assert re.match(
        rf"epoch 1/4  loss {number}  valid loss {number}  accuracy {number}%  {number} s"
        rf"  {number} samples/s\n",
        trained.stdout,
    )
    header = nntcli("compile", COLUMNS="40").stdout.splitlines()[0]
    assert header.split()[:5] == ["Layer", "Type", "Output", "Weights", "Reads"]


@pytest.mark.parametrize(
    ("loss", "text"),
    [
        (0, "0.0000"),
        (0.00314, "0.0031"),
        (1234.5, "1234.5000"),
        (3.1e-8, "3.100e-08"),
        (-2.5e-5, "-2.500e-05"),
        (1e11, "1.000e+11"),
    ],
)
def test_scores_are_readable_at_any_scale(loss, text):
    fields = score_fields(Score(loss, 1, {"mae": 1e11, "rmse": 3.1e-8}, None))
    assert list(map(text_of, fields)) == [f"loss {text}", "mae 1e+11", "rmse 3.1e-08"]


@pytest.mark.slow
def test_quiet_leaves_only_results_and_errors():
    nntcli("train")
    done = nntcli("train", "--quiet")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["test", "The"]
    assert not done.stderr
    for command in ("train", "eval", "infer", "plan", "compile"):
        assert not nntcli(command, "-q", "--json").stderr
    assert "Error: none.ini" in nntcli("train", "none.ini", "-q", status=2).stderr


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("nntcli tr", "plain,train"),
        ("nntcli train --requ", "plain,--require"),
        ("nntcli plan --mode i", "plain,infer"),
        ("nntcli train mo", "file,mo"),
        ("nntcli train --epochs 3 --save w", "file,w"),
    ],
)
def test_shell_completion(line, answer):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert nntcli(_NNTCLI_COMPLETE="bash_complete", **words).stdout.split() == [answer]


def test_names_cannot_steer_the_terminal(capsys):
    Output(as_json=False).table([">>a\nb"], [["\x1b[2J\x9b\r\u202e"]])
    assert capsys.readouterr().out.split("\n")[:3] == ["   >a b", "-------", "?[2J???"]


@pytest.mark.slow
def test_closed_streams_and_odd_paths_give_no_traceback():
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *COMMAND, "train"]).returncode == 0
    Path("loop.bin").symlink_to("loop.bin")
    assert "leads back to itself" in nntcli("train", "--save=loop.bin", status=2).stderr
    assert "name too long" in nntcli("train", f"--save={'w' * 300}.bin", status=2).stderr


@pytest.mark.slow
def test_read_only_folders_and_no_home(folder):
    # Root may write anywhere, unless it gives that up.
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    if unprivileged and subprocess.run(["sh", "-c", '"$@" true', "sh", *unprivileged]).returncode:
        pytest.skip("root cannot give up its privileges here")
    nntcli("train")
    kernels = folder_for(chosen_target())
    shutil.copytree(kernels, Path("cache", kernels.name))
    Path("out").mkdir()
    for path in (folder, *folder.glob("*.*"), Path("cache"), *Path("cache").rglob("*")):
        path.chmod(0o555)

    def run(*arguments):
        command = [*unprivileged, "env", "-u", "HOME", "NNTCLI_CACHE_DIR=cache", *COMMAND]
        return subprocess.run([*command, *arguments], capture_output=True, text=True)

    refused = run("train")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "cannot be written" in refused.stderr
    for arguments in (["eval"], ["train", "--save=out/w.bin", "--set=model.patience=1"]):
        done = run(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
