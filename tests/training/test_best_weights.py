"""The test score, the gate and the default weights of `eval` and `infer` are one epoch's."""

from pathlib import Path

import pytest

from tests.harness import nntcli, report
from tests.marks import sweep
from tests.project import ERRATIC, files_in, write_project

BEST = "--set=model.save_best_path=best.safetensors"


@pytest.fixture(autouse=True)
def project(folder):
    write_project(distance=20)


def by_accuracy(epoch):
    return -epoch["valid_accuracy"], epoch["valid_loss"]


@pytest.mark.parametrize(
    ("options", "file", "rank"),
    sweep(
        [
            ([BEST], "best.safetensors", by_accuracy),
            (["--set=model.save_best_path=best.bin"], "best.bin", by_accuracy),
            (["--set=model.patience=99"], "model.safetensors", by_accuracy),
            (["--set=model.monitor=valid_loss"], "model.safetensors", lambda e: e["valid_loss"]),
            ([BEST, "--no-save"], None, by_accuracy),
            ([BEST, "--no-save", "--set=model.fsu=true"], None, by_accuracy),
        ],
        quick=1,
    ),
)
def test_all_use_the_best_epoch(options, file, rank):
    trained = report(
        "train", *ERRATIC, *options, "--require=valid_loss>0", "--require=train_loss>0"
    )
    best = min(trained["epochs"], key=rank)
    assert trained["weights_epoch"] == best["epoch"] < 9
    assert trained["test"]["loss"] == best["valid_loss"]
    values = [each["value"] for each in trained["requirements"]]
    assert values == [best["valid_loss"], best["train_loss"]]
    assert trained["weights"] == file
    if file:
        assert report("eval").items() >= trained["test"].items()
        assert report("infer")["predictions"] == report("infer", "--weights", file)["predictions"]
    else:
        assert files_in(".").keys() == {"model.yaml", "test.npz", "train.npz"}


def test_patience_ends_the_run_until_it_is_raised():
    arguments = "train", *ERRATIC, "--epochs=99", "--resume"
    whole = report(*arguments, "--set=model.patience=6", "--no-save")
    first = report(*arguments, "--set=model.patience=2")
    assert first["stopped_early"]
    assert len(first["epochs"]) == min(first["epochs"], key=by_accuracy)["epoch"] + 2
    assert "it stopped early" in nntcli(*arguments, "--set=model.patience=2").stderr
    rest = report(*arguments, "--set=model.patience=6")
    assert len(first["epochs"] + rest["epochs"]) == len(whole["epochs"])
    assert rest["test"] == whole["test"]


@pytest.mark.slow
def test_another_runs_best_file_is_never_used():
    nntcli("train", *ERRATIC, BEST)
    stale = Path("best.safetensors").read_bytes()
    nntcli("train", "--seed=1")
    assert report("eval", BEST)["weights"] == "model.safetensors"
    assert "kept as best.earlier-1.safetensors" in nntcli("train", BEST).stderr
    assert report("eval", BEST)["weights"] == "best.safetensors"
    Path("best.safetensors").write_bytes(stale)
    assert "no longer has this run's best" in nntcli("eval", BEST).stderr
    assert report("eval", BEST)["weights"] == "model.safetensors"


def test_an_unmet_requirement_exits_with_3_and_keeps_the_run():
    conditions = "--require=valid_accuracy>=60%", "--require", "test_loss < 1e-9"
    for command in (["train"], ["train", "--resume"], ["eval"], ["train", "--no-save"]):
        result = report(*command, *conditions, status=3)
        assert result["status"] == "unmet"
        assert [each["met"] for each in result["requirements"]] == [True, False]
        assert "Not met: test_loss < 1e-9" in result["error"]
    done = nntcli("train", "--resume", conditions[0])
    assert "has finished its 4 epochs" in done.stderr
    assert "Met: valid_accuracy>=60%" in done.stdout


def test_nan_meets_no_requirement():
    nntcli("train", "--set=out.unit=4")  # no sample has the last class
    conditions = "--require=recall[3]>=0", "--require=recall[3]<=1"
    result = report("eval", "--set=out.unit=4", *conditions, status=3)
    assert [(each["value"], each["met"]) for each in result["requirements"]] == [(None, False)] * 2


def test_what_needs_validation_is_refused_without_it():
    model = Path("model.yaml")
    model.write_text(model.read_text().replace("valid_set:", "#"))
    assert "needs a validation set" in nntcli("train", "--set=model.patience=1", status=2).stderr
    assert "needs a valid_set" in nntcli("train", "--require=valid_loss<1", status=2).stderr
    assert "is not written" in nntcli("train", BEST).stderr


def test_divergence_keeps_the_last_good_checkpoint():
    rates = {"type": "step", "learning_rate": "0.03,1e37", "iteration": 30}
    model = Path("model.yaml")
    model.write_text(model.read_text().replace("optimizer: {", f"learningratescheduler: {rates} #"))
    failed = report("train", status=1)
    assert "model.safetensors has the last good weights" in failed["error"]
    assert report("eval")["loss"] == failed["epochs"][1]["valid_loss"]
