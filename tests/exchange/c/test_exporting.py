"""An export for C must not lose weights, and must say what would surprise on the device."""

from pathlib import Path

import pytest

from nntcli.errors import InputError
from tests.exchange.c.library import Library, tensors_of, train_as_the_command, write_records
from tests.exchange.c.programs import export_object, needs
from tests.harness import dense, model_text, source

pytestmark = needs("cc")


@pytest.fixture(autouse=True)
def samples(folder, random):
    sections = {
        "model": {"loss": "mse", "batch_size": 4, "epochs": 5},
        "optimizer": {"type": "adam", "learning_rate": 0.01},
        "train_set": {"path": "train.dat"},
    }
    Path("model.yaml").write_text(model_text([source(4), dense("out", 2)], **sections))
    return write_records(random, 12)


@pytest.fixture
def device_save(samples):
    export_object()
    with Library() as net:
        net.train(*samples)
        net.save("net.safetensors")
    return Path("net.safetensors").read_bytes()


@pytest.mark.parametrize("output", ["model.o", "best.o"])
def test_an_object_does_not_replace_what_train_saved(output):
    train_as_the_command()
    saved = Path("trained.safetensors").rename(Path(output).with_suffix(".safetensors"))
    content = saved.read_bytes()
    with pytest.raises(InputError, match="which `train` saved"):
        export_object("model.yaml", "model.save_best_path=best.safetensors", output=output)
    assert saved.read_bytes() == content


def test_an_object_may_have_the_name_of_an_untrained_model():
    export_object(output="model.o")
    first = tensors_of("model.safetensors")
    export_object(output="model.o")
    assert tensors_of("model.safetensors") == first


def test_repeated_exports_keep_a_devices_save(device_save):
    notices = " ".join(export_object())
    assert "for 3 step(s)" in notices
    assert "--weights net.earlier-1.safetensors" in notices
    assert "earlier" not in " ".join(export_object())
    assert Path("net.earlier-1.safetensors").read_bytes() == device_save


def test_a_devices_save_is_exported_in_its_own_place(device_save):
    learnt = tensors_of("net.safetensors")
    assert "step(s)" not in " ".join(export_object(weights="net.safetensors"))
    assert tensors_of("net.safetensors") == {n: learnt[n] for n in ("out:weight", "out:bias")}
    assert Path("net.earlier-1.safetensors").read_bytes() == device_save


def test_the_save_of_a_run_is_not_replaced_by_its_own_export():
    train_as_the_command()
    with pytest.raises(InputError, match="would replace another file"):
        export_object(weights="trained.safetensors", output="trained.o")


@pytest.mark.slow
@pytest.mark.parametrize("types", ["QINT8-FP32", "Q4_0-FP32", "BF16-BF16"])
def test_adapters_from_a_rounded_device_load_on_their_own_base(types):
    export_object(output="base.o")
    export_object(output="other.o", seed=1)

    def export_on(base, **options):
        keys = "lora_rank=2", "lora_targets=out", f"model_tensor_type={types}", f"pretrained={base}"
        export_object("model.yaml", *(f"model.{key}" for key in keys), **options)

    def pass_through_adapters(base):
        export_on(base, weights="net.safetensors", lora="only", output="adapters.safetensors")
        export_on(base, weights="adapters.safetensors", output="whole.safetensors")

    export_on("base.safetensors")
    pass_through_adapters("base.safetensors")
    with pytest.raises(InputError, match="trained on other weights"):
        pass_through_adapters("other.safetensors")


@pytest.mark.parametrize(
    ("keys", "calls"),
    [
        (["type=cosine"], 15),
        (["type=linear", "decay_steps=7"], 7),
        (["type=cosine", "decay_steps=7"], None),  # it restarts
        (["type=linear", "min_learning_rate=1e-4"], None),
    ],
)
def test_a_schedule_that_ends_all_learning_is_pointed_out(keys, calls):
    notices = export_object("model.yaml", *(f"learning_rate_scheduler.{key}" for key in keys))
    found = [notice for notice in notices if "learns no more" in notice]
    assert [f"over {calls} calls" in notice for notice in found] == ([True] if calls else [])
