"""A run on `pretrained` weights saves only what it changed, and names its base."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli import InputError, Network, RunError
from nntcli.api.runs import load_model, start_training
from nntcli.config.overrides import parse_override
from nntcli.data.listener import Listener
from nntcli.training.planning import Planning, usual_jobs
from nntcli.training.start import TrainOptions
from nntcli.weights import store
from tests.harness import dense, model_text, nntcli, report, source

LAYERS = [
    source(200),
    dense("a", 200, activation="tanh"),
    dense("b", 8),
    {"name": "norm", "type": "batch_normalization"},
    dense("head", 2),
]
TUNING = "model.pretrained=base.safetensors", "model.freeze_before=b", "b.lora_rank=2"
FROZEN = {"a:weight", "a:bias", "b:weight", "b:bias"}


@pytest.fixture(autouse=True)
def project(folder, random):
    np.savez("data.npz", x=random.normal(size=(16, 200)), y=random.normal(size=(16, 2)))
    data = {"path": "data.npz"}
    model = {"loss": "mse", "epochs": 2, "batch_size": 8}
    Path("model.yaml").write_text(model_text(LAYERS, model=model, train_set=data, valid_set=data))
    train("base.safetensors")


def load(*settings):
    return load_model(Path("model.yaml"), map(parse_override, settings), "train", 1, print)


def train(path, *settings, on_epoch=lambda: None, **options):
    """Returns the weights that the run ends with."""
    options = TrainOptions(save_path=Path(path), **options)
    with ExitStack() as stack:
        run = start_training(load(*settings), options, Listener(), stack, lambda: False)
        for _ in run.trainer.epochs():
            on_epoch()
        run.trainer.load_result()
        return run.session.checkpoint(with_state=False).arrays()


def opened(path, **settings):
    with Network("model.yaml", path, settings={"b.lora_rank": 2} | settings) as network:
        return network.get_weights()


def held_by(path):
    return {name for name in load_file(path) if not name.startswith("optimizer:")}


@pytest.mark.parametrize("settings", [[], ["model.fsu=true"], ["model.cache_features=true"]])
def test_a_save_has_what_changed_and_opens_whole(settings):
    weights, base = train("tuned.safetensors", *TUNING, *settings), load_file("base.safetensors")
    assert held_by("tuned.safetensors") == weights.keys() - FROZEN
    assert (weights["norm:moving_mean"] != base["norm:moving_mean"]).all()
    assert all((weights[name] == base[name]).all() for name in FROZEN)
    np.testing.assert_equal(opened("tuned.safetensors"), weights)


@pytest.mark.slow
def test_the_commands_open_it_and_export_writes_it_whole():
    keys = [f"--set={setting}" for setting in (*TUNING, "model.patience=9")]
    trained = report("train", *keys)
    assert FROZEN.isdisjoint(held_by("model.safetensors") | held_by("model.last.safetensors"))
    assert report("eval", keys[2])["loss"] == trained["valid"]["loss"]
    refused = nntcli("export", keys[2], "--output=base.safetensors", status=2)
    assert "would replace another file" in refused.stderr
    nntcli("export", keys[2], "--output=whole.safetensors")
    expected = opened("model.safetensors")
    Path("base.safetensors").unlink()
    np.testing.assert_equal(load_file("whole.safetensors"), expected)


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin"])
def test_resuming_and_streaming_change_no_byte(name):
    train(f"whole-{name}", *TUNING, "model.epochs=3")
    train(name, *TUNING, "model.fsu=true")
    train(name, *TUNING, "model.fsu=true", "model.epochs=3", resume_from=Path(name))
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


def test_frozen_weights_are_not_copied_to_the_swap_file():
    model = load(*TUNING, "model.fsu=true")
    planned = Planning(usual_jobs(model, 8)).choose().run
    assert "a:weight" in {tensor.name for tensor, stream in planned.absent.items() if stream}
    assert FROZEN.isdisjoint(tensor.name for tensor in planned.in_swap_file)
    with ExitStack() as stack:
        run = start_training(model, TrainOptions(), Listener(), stack, lambda: False)
        assert run.session.manager.layout.swap_file.size == planned.swap_file_bytes


def test_a_streamed_weight_is_still_checked_for_nan():
    stored = store.open_weights(Path("base.safetensors")).tensor("a:weight")
    with Path("base.safetensors").open("r+b") as file:
        file.seek(stored.offset + 40)
        file.write(np.float32("nan").tobytes())
    with pytest.raises(InputError, match="'a:weight' holds NaN"):
        train("tuned.safetensors", *TUNING, "model.fsu=true")


def test_a_base_is_read_for_its_checksum_once(monkeypatch):
    train("w.safetensors", *TUNING, "model.patience=9")
    summed, checksum_of = [], store.checksum_of
    monkeypatch.setattr(store, "checksum_of", lambda files: summed.append(1) or checksum_of(files))
    more = "model.patience=9", "model.epochs=5"
    train("w.safetensors", *TUNING, *more, resume_from=Path("w.safetensors"))
    assert len(summed) == 1


@pytest.mark.parametrize(
    ("path", "settings", "options"),
    [
        ("w.safetensors", [TUNING[0], "head.trainable=false"], {}),
        ("w.safetensors", TUNING[1:], {"weights": Path("base.safetensors")}),
        ("w.bin", TUNING, {}),
    ],
    ids=["nearly all is trained", "no pretrained", "a .bin"],
)
def test_some_saves_are_whole(path, settings, options):
    weights = train(path, *settings, **options)
    assert held_by(path.replace(".bin", ".bin.safetensors")) == weights.keys()


def test_a_missing_or_changed_base_is_refused_until_it_is_named():
    weights = train("tuned.safetensors", *TUNING)
    Path("base.safetensors").rename("moved.safetensors")
    with pytest.raises(InputError, match=r"base\.safetensors is missing.*pretrained=FILE"):
        opened("tuned.safetensors")
    train("other.safetensors", seed=1)
    shutil.copy("other.safetensors", "base.safetensors")
    with pytest.raises(InputError, match=r"base\.safetensors has changed"):
        opened("tuned.safetensors", **{"model.pretrained": "other.safetensors"})
    found = opened("tuned.safetensors", **{"model.pretrained": "moved.safetensors"})
    np.testing.assert_equal(found, weights)


def test_a_save_and_its_base_can_move_together():
    Path("old/runs").mkdir(parents=True)
    Path("base.safetensors").rename("old/base.safetensors")
    weights = train("old/runs/w.safetensors", *TUNING, "model.pretrained=old/base.safetensors")
    Path("old").rename("new")
    np.testing.assert_equal(opened("new/runs/w.safetensors"), weights)


def test_a_run_on_such_a_save_needs_only_the_first_base():
    first = train("first.safetensors", *TUNING)
    keys = "model.pretrained=first.safetensors", "model.freeze_before=head", "b.lora_rank=2"
    second = train("second.safetensors", *keys)
    assert (second["b:loraB"] == first["b:loraB"]).all()
    Path("first.safetensors").unlink()
    assert FROZEN.isdisjoint(held_by("second.safetensors"))
    np.testing.assert_equal(opened("second.safetensors"), second)


def test_a_run_cannot_overwrite_its_base():
    train("tuned.safetensors", *TUNING)
    with pytest.raises(InputError, match="would replace another file"):
        train("base.safetensors", *TUNING[1:], weights=Path("tuned.safetensors"))


def test_a_backup_still_opens():
    weights = train("w.safetensors", *TUNING)
    train("w.safetensors", *TUNING, seed=1)
    np.testing.assert_equal(opened("w.earlier-1.safetensors"), weights)


@pytest.mark.parametrize("base", ["base.safetensors", "base.earlier-1.safetensors"])
@pytest.mark.parametrize("resume_from", [None, Path("base.safetensors")])
def test_later_runs_never_lose_a_base(base, resume_from):
    train("base.safetensors", "model.epochs=1")
    weights = train("tuned.safetensors", *TUNING, f"model.pretrained={base}")
    for epochs in range(3, 8):
        train("base.safetensors", f"model.epochs={epochs}", resume_from=resume_from)
    np.testing.assert_equal(opened("tuned.safetensors"), weights)
    assert len(list(Path().glob("*.base-*"))) <= 1


@pytest.mark.parametrize("replaced_by", ["resuming", "exporting"])
def test_a_base_is_kept_even_if_its_hidden_mark_was_not_copied(replaced_by):
    weights = train("tuned.safetensors", *TUNING)
    Path(".base.safetensors.is-base").unlink()
    Path("damaged.safetensors").write_bytes(Path("tuned.safetensors").read_bytes()[:99])
    for number in (3, 4):
        if replaced_by == "resuming":
            path = Path("base.safetensors")
            train(path, f"model.epochs={number}", resume_from=path)
        else:
            with Network("model.yaml", seed=number) as network:
                network.export("base.safetensors")
    np.testing.assert_equal(opened("tuned.safetensors"), weights)
    assert len(list(Path().glob("*.base-*"))) == 1


@pytest.mark.parametrize("settings", [[], ["model.fsu=true"]])
def test_a_run_whose_base_disappears_saves_whole_files(settings):
    def remove_base():
        Path("base.safetensors").unlink(missing_ok=True)

    weights = train("tuned.safetensors", *TUNING, *settings, on_epoch=remove_base)
    np.testing.assert_equal(opened("tuned.safetensors"), weights)


@pytest.mark.parametrize("settings", [[], ["model.fsu=true"]])
def test_a_best_epoch_that_was_saved_before_its_base_disappeared_still_opens(settings):
    # Training makes the loss on the opposite labels worse, so the first epoch stays the best.
    data = np.load("data.npz")
    np.savez("opposite.npz", x=data["x"], y=-100 * data["y"])
    keys = *TUNING, *settings, "valid_set.path=opposite.npz", "model.patience=9"
    train("usual.safetensors", *keys)
    base = Path("base.safetensors")
    weights = train("tuned.safetensors", *keys, on_epoch=lambda: base.unlink(missing_ok=True))
    assert store.open_weights(Path("tuned.safetensors")).progress.epoch == 1
    np.testing.assert_equal(opened("tuned.safetensors"), weights)
    whole = load_file("tuned.safetensors")
    np.testing.assert_equal(
        {n: whole[n] for n in whole.keys() - FROZEN}, load_file("usual.safetensors")
    )


def test_a_run_stops_if_the_file_that_it_streams_from_is_written():
    def append_to_base():
        with Path("base.safetensors").open("ab") as file:
            file.write(b" ")

    with pytest.raises(RunError, match="changed while its weights were in use"):
        train("tuned.safetensors", *TUNING, "model.fsu=true", on_epoch=append_to_base)


def test_a_network_trains_on_streamed_weights():
    settings = dict(setting.split("=") for setting in TUNING) | {"model.fsu": True}
    with Network("model.yaml", settings=settings) as network:
        network.fit()
        np.testing.assert_equal(network.get_weights(), train("w.safetensors", *TUNING))
