import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntcli import InputError, Network
from nntcli.config.load import load_spec
from tests import pretrained_models as tiny
from tests.exchange.hub.checkpoints import (
    CLASSES,
    WIDTH,
    bert,
    llama,
    llama_logits,
    pretend_to_train,
    write_checkpoint,
)
from tests.harness import nntcli, report
from tests.project import files_in
from tests.tiny_tokenizer import write_encoder_tokenizer, write_tokenizer

pytestmark = pytest.mark.usefixtures("folder")

TOKENS = np.array([[7, 200, 31, 5, 7, 99, 18, 64, 150]])
LORA = {"model.lora_rank": 2, "model.lora_alpha": 6}
QUERY = "model.layers.1.self_attn.q_proj"


def adapted(settings=(), whole=()):
    options = {"settings": LORA | dict(settings), "threads": 1}
    network = Network.from_pretrained("checkpoint", input_shape=TOKENS.shape, **options)
    pretend_to_train(network, whole)
    return network


def write_adapter(random, **settings):
    """Adapts one projection, and returns B @ A."""
    a, b = (random.normal(0, 0.2, shape).astype(np.float32) for shape in ((2, WIDTH), (WIDTH, 2)))
    Path("adapter").mkdir()
    tensors = {f"base_model.model.{QUERY}.lora_{n}.weight": t for n, t in (("A", a), ("B", b))}
    save_file(tensors, "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": "checkpoint", "r": 2, "lora_alpha": 3}
    Path("adapter/adapter_config.json").write_text(json.dumps(config | settings))
    return b @ a


def assert_predicts(network, wanted):
    np.testing.assert_allclose(network.predict(TOKENS).reshape(wanted.shape), wanted, atol=2e-4)


def test_an_export_means_what_peft_takes_it_to():
    config, tensors = llama()
    write_checkpoint(config, tensors)
    network = adapted(whole=("norm",))
    network.export("adapter", format="peft")
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (settings["task_type"], settings["r"], settings["lora_alpha"]) == ("CAUSAL_LM", 2, 6)
    assert len(settings["target_modules"]) == 7 and settings["modules_to_save"] == ["model.norm"]
    saved = load_file("adapter/adapter_model.safetensors")
    for name in tensors:
        key = f"base_model.model.{name}"
        if (a := saved.get(key.replace(".weight", ".lora_A.weight"))) is not None:
            tensors[name] += 3 * saved[key.replace(".weight", ".lora_B.weight")] @ a
        tensors[name] = saved.get(key, tensors[name])
    assert_predicts(network, llama_logits(tensors, TOKENS[0]))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [({}, 1.5), ({"use_rslora": True}, 3 / 2**0.5), ({"alpha_pattern": {"1.*q_proj": 8}}, 4)],
)
def test_an_adapter_is_imported_or_loaded_into_any_rank(random, settings, scale):
    config, tensors = llama()
    write_checkpoint(config, tensors)
    tensors[f"{QUERY}.weight"] += scale * write_adapter(random, **settings)
    wanted = llama_logits(tensors, TOKENS[0])
    assert_predicts(Network.from_pretrained("adapter", input_shape=TOKENS.shape), wanted)
    for rank in (0, 2, 3):
        notices = []
        options = {"settings": {"model.lora_rank": rank}, "notice": notices.append}
        assert_predicts(Network("model.yaml", "adapter", **options), wanted)
        assert any("merged into their weights" in notice for notice in notices) == (rank == 3)


@pytest.mark.parametrize("rank", [0, 2])
def test_an_adapter_applies_to_the_pretrained_weights(random, rank):
    config, tensors = llama()
    write_checkpoint(config, tensors)
    tensors = {name: 0.9 * tensor for name, tensor in tensors.items()}
    write_checkpoint(config, tensors, "tuned")
    Network.from_pretrained("tuned", "tuned.yaml", TOKENS.shape)
    tensors[f"{QUERY}.weight"] += 1.5 * write_adapter(random)
    settings = {"origin": "checkpoint", "pretrained": "tuned.safetensors", "lora_rank": rank}
    settings = {f"model.{key}": value for key, value in settings.items()}
    network = Network("tuned.yaml", "adapter", settings=settings)
    assert_predicts(network, llama_logits(tensors, TOKENS[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "'use_dora' is true"),
        ({"a_later_variant": {"on": 1}}, "'a_later_variant'"),
        ({"peft_type": "IA3"}, "'peft_type'"),
        ({"init_lora_weights": "olora"}, "changes the base's weights"),
        ({"alpha_pattern": {"(": 2}}, "regular expressions"),
        ({"base_model_name_or_path": None}, "'base_model_name_or_path' is null"),
    ],
)
def test_other_kinds_of_adapter_are_refused(random, settings, message):
    write_checkpoint(*llama())
    write_adapter(random, **settings)
    with pytest.raises(InputError, match=message):
        Network.from_pretrained("adapter")


@pytest.mark.parametrize(
    ("base", "message"), [(bert(), "no place for"), (llama(head_dim=4), "does not fit")]
)
def test_the_adapter_of_another_model_is_refused(random, base, message):
    write_checkpoint(*base)
    write_adapter(random)
    Network.from_pretrained("checkpoint", input_shape=[4])
    with pytest.raises(InputError, match=message):
        Network("model.yaml", "adapter")


@pytest.mark.parametrize(
    ("settings", "whole", "message"),
    [
        ({"model.lora_rank": 0, "model.lora_alpha": ""}, (), "has no adapters"),
        ({"model.origin": ""}, (), "names none"),
        ({"model.origin": "./moved"}, (), "cannot open its 'origin'"),
        ({"pool.pooling": "mean"}, (), r"\[pool\] has another 'pooling'"),
        ({"block1/down.activation": "relu"}, (), r"the 'activation' of \[block1/down\]"),
        ({}, ("positions",), "'positions:positions' has changed"),
        ({}, ("block", "pooler"), "every adapted weight differs"),
    ],
)
def test_what_peft_cannot_express_is_refused(settings, whole, message):
    write_checkpoint(*bert())
    with pytest.raises(InputError, match=message):
        adapted(settings, whole).export("adapter", format="peft")
    assert not Path("adapter").exists()


def test_rounded_types_and_earlier_files_lose_nothing():
    write_checkpoint(*bert())
    adapted().export("adapter", format="peft")
    earlier = files_in("adapter")["adapter_model.safetensors"]
    Path("adapter/README.md").write_text("mine")
    adapted({"model.model_tensor_type": "FP16-FP32"}).export("adapter", format="peft")
    files = files_in("adapter")
    assert (files["README.md"], files["adapter_model.earlier-1.safetensors"]) == (b"mine", earlier)
    assert json.loads(files["adapter_config.json"])["modules_to_save"] == ["classifier"]
    assert Network("model.yaml", "adapter").classes == CLASSES


@pytest.mark.slow
def test_the_commands_export_an_adapter_and_train_it_further():
    write_checkpoint(*llama(tie_word_embeddings=True))
    write_tokenizer(Path("checkpoint"))
    lines = (json.dumps({"text": f"the rain in {number}"}) + "\n" for number in range(12))
    Path("texts.jsonl").write_text("".join(lines))
    nntcli("init", "texts.jsonl", "--from", "checkpoint", "--set", "model.lora_rank=2")
    scored = "--set", "test_set.path=texts.jsonl"
    nntcli("train", "--epochs", 1)
    loss = report("eval", *scored)["loss"]
    nntcli("export", "--output", "adapter", "--format", "peft")
    assert report("eval", "--weights", "adapter", *scored)["loss"] == pytest.approx(loss, rel=1e-5)
    nntcli("train", "--weights", "adapter", "--epochs", 3)
    assert all("lora" in name for name in load_file("model.safetensors"))
    shutil.rmtree("adapter")
    assert report("eval", *scored)["loss"] < loss


@pytest.mark.slow
def test_the_head_of_a_regressor_is_exported_in_the_units_of_its_labels():
    write_checkpoint(*bert())
    write_encoder_tokenizer(Path("checkpoint"))
    rows = (f"it is there for {number} in the rain,{1000 + 7.5 * number}" for number in range(30))
    Path("prices.csv").write_text("\n".join(["text,price", *rows]))
    settings = "--set", "model.lora_rank=2", "--set", "model.model_tensor_type=FP32-FP32"
    nntcli("init", "prices.csv", "--from", "checkpoint", "--task", "regression", *settings)
    nntcli("train", "--epochs", 1)
    nntcli("export", "--output", "adapter", "--format", "peft")
    assert load_file("adapter/adapter_model.safetensors")["base_model.model.classifier.bias"] > 900
    trained = Network("model.yaml", "model.safetensors").predict(["the rain"])
    merged = Network.from_pretrained("adapter", "merged.yaml").predict(["the rain"])
    np.testing.assert_allclose(merged, trained, rtol=1e-5)


def test_a_project_finds_its_checkpoint_after_a_move():
    Path("before").mkdir()
    write_checkpoint(*llama(), "before/checkpoint")
    nntcli("import", "before/checkpoint", "--output=before/model.yaml")
    Path("before").rename("after")
    network = Network("after/model.yaml", "after/model.safetensors")
    network.export("copy.yaml")
    for model in ("after/model.yaml", "copy.yaml"):
        assert Path(load_spec(Path(model)).origin) == Path("after/checkpoint").resolve()


def test_a_sentence_encoder_is_exported_without_its_head():
    tiny.encoder("checkpoint")
    Path("checkpoint/modules.json").write_text("[]")
    tiny.labelled_texts("texts.csv")
    settings = "--set=model.lora_rank=2", "--set=model.model_tensor_type=FP32-FP32"
    nntcli("init", "texts.csv", "--from=checkpoint", *settings)
    nntcli("train", "--epochs=1")
    assert "lacks [head]" in nntcli("export", "--format=peft", "--output=adapter").stderr
    assert "FEATURE_EXTRACTION" in Path("adapter/adapter_config.json").read_text()
    np.save("tokens.npy", TOKENS)
    nntcli("infer", "--input=tokens.npy", "--layer=block", "--output=states.npy")
    nntcli("import", "adapter", "--input-shape=1:1:9", "--output=encoder.yaml")
    assert_predicts(Network("encoder.yaml", "encoder.safetensors"), np.load("states.npy"))
