"""`init --from`: what it chooses, what it refuses, and that its models learn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from nntcli import InputError, Network, RunError
from nntcli.api import fine_tuning
from nntcli.api.fine_tuning import write_fine_tuner
from nntcli.api.starting import InitRequest
from nntcli.config.load import load_spec
from nntcli.config.optimizers import Sgd
from nntcli.config.overrides import parse_override
from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.executable.target import FAMILIES
from nntcli.graph.network import compile_graph
from tests import pretrained_models as tiny
from tests.exchange.hub.checkpoints import llama, write_checkpoint
from tests.harness import dense, model_text, nntcli, report, source, write_columns
from tests.marks import slow
from tests.tiny_tokenizer import write_tokenizer

FLOAT32 = "model.model_tensor_type=FP32-FP32"
FROM_SCRATCH = "optimizer.learning_rate=0.003"
"""The tiny models' weights are random, so they have much to learn."""


@pytest.fixture(autouse=True)
def project(folder):
    tiny.language_model("llama")
    tiny.encoder("bert")
    tiny.vision_model("vit")
    tiny.chats("chats.jsonl")
    tiny.labelled_texts("texts.csv")
    tiny.coloured_pictures("pictures")


def init(data, model, *settings, label=None, shape=None, notice=lambda message: None):
    overrides = list(map(parse_override, settings))
    request = InitRequest.checked(Path(data), label, None, overrides, Path("model.yaml"))
    return write_fine_tuner(request, model, shape, Listener(notice))


def written():
    spec = load_spec(Path("model.yaml"))
    return spec, compile_graph(spec, may_train=False)


def trained_layers(graph):
    """Those that are trained in full."""
    names = (w.name for w in graph.weights if w.is_trained and "lora" not in w.name)
    return {name.partition(":")[0] for name in names}


def on_cpu(monkeypatch, family):
    monkeypatch.setattr(fine_tuning, "chosen_target", lambda: FAMILIES[family])


@pytest.mark.parametrize(
    ("family", "under_lora", "in_full"),
    [
        ("avx512-bf16", "qint8-bf16", "bf16-bf16"),
        ("neon-dot", "qint8-fp32", "fp32-fp32"),
        ("avx2", "fp32-fp32", "fp32-fp32"),
    ],
)
def test_the_types_follow_the_cpu_and_the_method(monkeypatch, family, under_lora, in_full):
    on_cpu(monkeypatch, family)
    for model, settings, types, rank in [
        ("bert", [], in_full, 0),
        ("bert", ["model.lora_rank=4"], under_lora, 4),
        ("bert", ["model.lora_targets=query"], under_lora, 8),
        ("llama", [], under_lora, 8),
        ("llama", ["model.lora_rank=0"], in_full, 0),
    ]:
        init("texts.csv", model, *settings)
        keys = written()[0].model
        assert (keys.model_tensor_type, keys.lora_rank) == (types, rank)
        Path("model.yaml").unlink()
        shutil.rmtree("model.tokenizer")


def test_another_optimizer_or_warm_up_replaces_the_recipes():
    init("chats.jsonl", "llama", "optimizer.type=sgd", "learning_rate_scheduler.warmup_steps=5")
    spec = written()[0]
    assert isinstance(spec.optimizer, Sgd)
    assert (spec.schedule.warmup_steps, spec.schedule.warmup_ratio) == (5, 0)


def test_a_trained_head_is_never_rounded(monkeypatch):
    on_cpu(monkeypatch, "avx512-bf16")
    init("texts.csv", "llama")
    graph = written()[1]
    assert trained_layers(graph) == {"head"}
    assert graph.nodes["block0/up"].weights["weight"].is_rounded
    assert not graph.nodes["head"].weights["weight"].is_rounded


def test_a_chat_model_learns_and_answers():
    started = report("init", "chats.jsonl", "--from=llama", f"--set={FLOAT32}")
    assert started["files"] == ["model.base.safetensors", "model.tokenizer"]
    shutil.rmtree("llama")
    assert not trained_layers(written()[1])
    epochs = report("train", "--epochs=20", "--set=optimizer.learning_rate=0.02")["epochs"]
    assert epochs[-1]["train_loss"] < epochs[0]["train_loss"] / 10
    assert nntcli("infer", "--prompt=Say owl").stdout.strip() == "owl"


@pytest.mark.parametrize("model", ["bert", "llama"])
def test_a_classifier_of_texts_learns(model):
    task = init("texts.csv", model, FLOAT32, FROM_SCRATCH, "test_set.path=texts.csv").task
    assert (task.samples, task.target.size) == (60, 3)
    with Network("model.yaml") as network:
        network.fit()
        assert network.evaluate().accuracy > 0.9
        assert network.classes == list(tiny.ANIMALS)


def test_a_number_is_predicted_in_its_own_units():
    prices = [1000.5 + 300 * (n % 3) for n in range(60)]
    texts = [f"a {tiny.ANIMALS[n % 3]} for sale" for n in range(60)]
    write_columns("prices.csv", {"text": texts, "price": prices})
    init("prices.csv", "bert", FLOAT32, FROM_SCRATCH, "test_set.path=prices.csv")
    assert report("train")["test"]["mae"] < 50


def test_the_length_follows_the_texts():
    def length_and_cut(lengths, shape=None):
        Path("model.yaml").unlink(missing_ok=True)
        tiny.json_lines("texts.jsonl", ({"text": "x" * length} for length in lengths))
        started = init("texts.jsonl", "llama", shape=shape)
        assert written()[1].inputs[0].input_shapes[0] == started.task.shape
        return started.task.shape.width, started.cut

    assert length_and_cut([10, 20]) == (128, 0)
    assert length_and_cut([10, 200]) == (512, 0)
    assert length_and_cut([10] * 40 + [1500]) == (1024, 1)
    assert length_and_cut([1500, 1600, 3000]) == (2048, 1)
    assert length_and_cut([10, 40, 50], Shape(1, 1, 30)) == (30, 2)


def test_plain_text_is_learnt_in_pieces():
    Path("book.txt").write_text("xyz\n" * 1280)
    notices = []
    task = init("book.txt", "llama", notice=notices.append).task
    assert any("llama is a chat model" in notice for notice in notices)
    assert task.shape.width == 512 and 10 <= task.samples <= 12


def as_the_preprocessor_does(path):
    picture = Image.open(path).resize((16, 10), Image.Resampling.BICUBIC).crop((4, 1, 12, 9))
    keys = tiny.PREPROCESSOR
    scaled = (np.asarray(picture) / 255 - keys["image_mean"]) / keys["image_std"]
    return scaled.transpose(2, 0, 1)[None]


def test_pictures_are_prepared_as_the_checkpoint_expects():
    init("pictures", "vit", FLOAT32, "test_set.path=pictures")
    assert report("train")["test"]["accuracy"] == 1
    photo = "pictures/red/0.png"
    options = f"--input={photo}", "--layer=picture", "--output=pixels.npy"
    expected = as_the_preprocessor_does(photo)
    nntcli("infer", *options)
    np.testing.assert_allclose(np.load("pixels.npy"), expected, atol=0.021)

    # An imported model prepares picture files in the same way, but takes arrays as they are.
    nntcli("import", "vit", "--output=imported.yaml")
    nntcli("infer", "imported.yaml", *options)
    np.testing.assert_allclose(np.load("pixels.npy"), expected, atol=0.021)
    np.save("scaled.npy", expected)
    nntcli("infer", "imported.yaml", "--input=scaled.npy", *options[1:])
    np.testing.assert_allclose(np.load("pixels.npy"), expected, rtol=1e-6)


def test_a_stated_key_replaces_the_preprocessors():
    init("pictures", "vit", "train_set.mean=0.1", "train_set.resize=9")
    data = written()[0].data["train_set"]
    assert (data.scaling.mean, data.scaling.std) == ((0.1,), (0.2, 0.25, 0.3))
    assert (data.keys.resize, data.keys.resize_filter) == ((9,), "bicubic")


def test_a_stated_mode_replaces_the_preprocessors_crop():
    init("pictures", "vit", "train_set.resize_mode=pad")
    keys = written()[0].data["train_set"].keys
    assert (keys.resize, keys.resize_mode, keys.resize_filter) == ((), "pad", "bicubic")


@pytest.mark.parametrize(
    ("model", "settings", "augments", "caches"),
    [
        ("vit", [], True, False),
        ("vit", ["model.augment=false"], False, False),
        ("vit", ["model.cache_features=true"], False, True),
        ("net.onnx", [], False, True),
        ("net.onnx", ["train_set.augment=flip"], True, False),
    ],
)
def test_pictures_are_augmented_unless_features_are_cached(model, settings, augments, caches):
    write_onnx([*STEM, POOL, dense("a", 5)])
    init("pictures", model, *settings)
    keys = written()[0].model
    assert (bool(keys.augment), keys.cache_features) == (augments, caches)


STEM = [source("3:8:8"), {"name": "stem", "type": "conv2d", "filters": 6, "kernel_size": 3}]
POOL = {"name": "mean", "type": "pooling2d", "pooling": "global_average", "flatten": True}


def write_onnx(layers, is_foreign=True):
    import onnx

    Path("net.yaml").write_text(model_text(layers))
    with Network("net.yaml") as network:
        network.export("net.onnx")
    if is_foreign:
        graph = onnx.load("net.onnx")
        del graph.metadata_props[:]
        onnx.save(graph, "net.onnx")


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize(
    ("end", "features"),
    [
        ([POOL, dense("a", 5, activation="relu"), dense("b", 9, activation="softmax")], 5),
        ([POOL, dense("head.a", 5, activation="tanh"), dense("head.b", 9)], 5),
        ([POOL, dense("a", 5, activation="relu")], 5),
        ([], 6),
    ],
    ids=["softmax", "logits", "features", "feature map"],
)
def test_an_onnx_network_gets_a_new_head(end, features, is_foreign):
    write_onnx(STEM + end, is_foreign)
    notices = []
    init("pictures", "net.onnx", notice=notices.append)
    assert "does not say how pictures are scaled" in notices[-1]
    graph = written()[1]
    (head,) = trained_layers(graph)
    assert graph.nodes[head].weights["weight"].view.shape == (features, 3)
    others = {weight.name for weight in graph.weights if not weight.is_trained}
    assert load_file("model.base.safetensors").keys() == others


def test_an_onnx_network_that_is_only_a_head_is_refused():
    write_onnx([source("3:8:8"), {"type": "flatten"}, dense("fc", 9)])
    with pytest.raises(InputError, match="no weights to keep"):
        init("pictures", "net.onnx")


def test_an_onnx_network_learns_with_the_preprocessor_beside_it():
    write_onnx([*STEM, POOL, dense("fc", 9)])
    Path("preprocessor_config.json").write_text(json.dumps(tiny.PREPROCESSOR))
    init("pictures", "net.onnx", FLOAT32, "test_set.path=pictures")
    assert written()[0].data["train_set"].keys.resize == (10,)
    assert report("train")["test"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("data", "model", "settings", "message"),
    [
        ("chats.jsonl", "bert", [], "bert is an encoder"),
        ("pictures", "llama", [], "llama takes text"),
        ("chats.jsonl", "vit", [], "vit takes 3:8:8, and no text"),
        ("texts.csv", "vit", [], "vit takes 3:8:8, and no text"),
        ("absent.jsonl", "llama", [], "no such file"),
        ("chats.jsonl", "./absent", [], "no such folder"),
        ("chats.jsonl", "llama", ["model.lora_targets=nothing"], "names no projection"),
        ("chats.jsonl", "llama", ["model.lora_rank=many"], "not a valid lora_rank"),
        ("chats.jsonl", "llama", ["model.tokenizer=other"], "--from sets 'tokenizer'"),
        ("chats.jsonl", "llama", ["test_set.path=absent.jsonl"], "no file"),
    ],
)
def test_a_refusal_leaves_nothing_behind(data, model, settings, message):
    before = set(Path().iterdir())
    with pytest.raises(InputError, match=message):
        init(data, model, *settings)
    assert set(Path().iterdir()) == before


def test_a_checkpoint_without_a_tokenizer_is_refused():
    Path("llama/tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        init("chats.jsonl", "llama")


def test_a_failure_while_writing_leaves_nothing_behind(monkeypatch):
    def fail(path, text):
        assert Path("model.base.safetensors").exists() and Path("model.tokenizer").exists()
        raise RunError(path, "the disk is full")

    monkeypatch.setattr(fine_tuning, "replace_text", fail)
    before = set(Path().iterdir())
    with pytest.raises(RunError):
        init("chats.jsonl", "llama")
    assert set(Path().iterdir()) == before


@slow
@pytest.mark.parametrize(("data", "model"), [("texts.csv", "llama"), ("pictures", "vit")])
def test_eval_agrees_with_training_in_this_cpus_types(data, model):
    nntcli("init", data, f"--from={model}", f"--set=test_set.path={data}")
    trained = report("train", "--memory-budget=128MiB")["test"]
    assert trained["accuracy"] > 0.9
    assert report("eval")["loss"] == pytest.approx(trained["loss"], rel=0.01)


def test_init_names_the_types_that_it_was_given():
    starter = init("chats.jsonl", "llama", "model.model_tensor_type=Q4_0-FP32")
    assert starter.remarks[0] == "It trains LoRA adapters, in Q4_0-FP32."


def test_the_base_alone_is_refused_with_the_way_to_use_it():
    init("chats.jsonl", "llama")
    options = "infer", "--weights=model.base.safetensors", "--prompt=Hi", "--generate=1"
    assert "set 'lora_rank' to 0" in nntcli(*options, status=2).stderr
    nntcli(*options, "--set=model.lora_rank=0")


def test_a_decoder_without_a_head_cannot_learn_chats():
    config, tensors = llama()
    del tensors["lm_head.weight"]
    write_checkpoint(config | {"architectures": ["LlamaModel"]}, tensors, "body")
    write_tokenizer(Path("body"))
    with pytest.raises(InputError, match="no head that predicts tokens"):
        init("chats.jsonl", "body")
