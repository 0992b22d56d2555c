"""Starting from other weights: fresh layers, freezing, cached features and adapters."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.graph.features import cut_at_features
from nntcli.graph.lowering import Mode
from tests.harness import build, dense, model_text, nntcli, report, source
from tests.marks import sweep
from tests.random_graphs import random_model

LAYERS = [
    source("2:6:6"),
    {"name": "stem", "type": "conv2d", "filters": 4, "kernel_size": 3},
    {"name": "norm", "type": "batch_normalization", "activation": "relu", "flatten": True},
    dense("stage.0", 8, activation="tanh"),
    dense("stage.1", 8, activation="tanh"),
    dense("head", 3, activation="softmax"),
]
SMALLER_HEAD = "--set=head.unit=2", "--set=train_set.path=two.npz", "--set=train_set.scale="


@pytest.fixture
def base(folder, random):
    x = 50 * random.normal(size=(40, 2, 6, 6))
    np.savez("three.npz", x=x, y=np.arange(40) % 3)
    np.savez("two.npz", x=x, y=np.arange(40) % 2)
    data = {"path": "three.npz", "scale": 0.02}
    Path("model.yaml").write_text(model_text(LAYERS, model={"loss": "cross"}, train_set=data))
    nntcli("train", "--save", "base.safetensors")
    return {n: w for n, w in load_file("base.safetensors").items() if "optimizer" not in n}


def predictions(*arguments):
    return np.array(report("infer", "--input", "three.npz", *arguments)["predictions"])


def test_a_new_head_must_be_named_and_the_rest_is_kept(base):
    arguments = "train", *SMALLER_HEAD, "--weights", "base.safetensors"
    assert "--fresh head" in nntcli(*arguments, status=2).stderr
    assert "Did you mean 'head'" in nntcli(*arguments, "--fresh", "haed", status=2).stderr
    notices = nntcli(*arguments, "--fresh", "head", "--set=model.freeze_before=stage").stderr
    assert "Loaded from base.safetensors: stem:filter, stem:bias, norm:moving_mean" in notices
    assert "Started fresh: head:weight, head:bias.\nNot loaded: head:bias, head:weight." in notices
    tuned = load_file("model.safetensors")
    for name, values in base.items():
        is_same = tuned[name].shape == values.shape and (tuned[name] == values).all()
        assert is_same == name.startswith(("stem", "norm")), name
    assert abs(tuned["stage.0:weight"] - base["stage.0:weight"]).max() < 0.01
    # The scale came with the weights.
    features = predictions("--layer", "norm", "--weights", "base.safetensors")
    assert (predictions(*SMALLER_HEAD, "--layer", "norm") == features).all()


@pytest.mark.slow
def test_a_files_fresh_layers_are_not_reset_once_they_have_learnt(base):
    keys = *SMALLER_HEAD, "--set=model.pretrained=base.safetensors", "--set=model.fresh=head"
    assert "Started fresh" in nntcli("train", *keys, "--save", "first.safetensors").stderr
    assert "fresh" not in nntcli("train", *keys, "--weights", "first.safetensors").stderr
    nntcli("train", *keys, "--save", "base.safetensors", status=2)


def fitted(text, x, y, weights=None, **keys):
    Path("model.yaml").write_text(text)
    settings = {f"model.{key}": value for key, value in keys.items()}
    with Network("model.yaml", weights, settings=settings) as network:
        epochs = network.fit(x, y, validation=(x, y), epochs=2)
        return [(e.train_loss, e.valid.loss) for e in epochs], network.get_weights()


def model_with_a_frozen_front(seed):
    """A random model, and its keys. Some draws have nothing to cache, and are drawn again."""
    optimizer = {"type": "sgd", "learning_rate": 0.01}
    for attempt in range(seed, seed + 10_000, 1000):
        text = random_model(attempt, dropout_rate=0.3, optimizer=optimizer)
        layers = build(text).spec.layers
        first_trained = layers[min(4, len(layers) - 1)].name
        if cut_at_features(build(text, f"model.freeze_before={first_trained}").graph):
            return text, {"batch_size": 4, "freeze_before": first_trained}
    pytest.fail("none of ten models has features to cache")


@pytest.mark.parametrize("seed", sweep(range(6000, 6040), quick=6))
def test_cached_features_change_only_the_rounding(folder, random, seed):
    text, keys = model_with_a_frozen_front(seed)
    ports = build(text).ports
    x, y = (
        tuple(random.dirichlet(np.ones(port.shape.width), (11, *port.shape[:2])) for port in group)
        for group in (ports.inputs, ports.labels)
    )
    losses, weights = fitted(text, x, y, **keys)
    cached_losses, cached = fitted(text, x, y, cache_features=True, **keys)
    np.testing.assert_allclose(cached_losses, losses, rtol=1e-5)
    for name, values in weights.items():
        np.testing.assert_allclose(cached[name], values, atol=1e-6, rtol=1e-5)


def test_only_what_is_frozen_and_steady_is_cached():
    layers = [
        *(source(4), dense("a", 5), source(2, "more"), dense("b", 5) | {"input_layers": "more"}),
        {"name": "drop", "type": "dropout", "dropout_rate": 0.5},
        dense("c", 5),
        dense("left", 5, "a"),
        dense("right", 5, "a"),
        {"type": "addition", "input_layers": "left,right,c"},
    ]
    keys = {"loss": "mse", "freeze_before": "left", "cache_features": True}
    _, back = build(model_text(layers, model=keys)).front_and_back
    assert sorted(map(str, back.graph.part.given)) == ["a", "b"]
    assert {"a", "b"}.isdisjoint(op.site.layer for op in back.step(Mode.TRAIN, 2).ops)
    with pytest.raises(InputError, match="needs frozen layers at the start"):
        _ = build(model_text(layers, model=keys | {"freeze_before": "a"})).front_and_back


@pytest.mark.slow
def test_cached_features_within_a_budget_and_a_resumed_run(base):
    keys = (
        "--set=model.cache_features=true",
        "--set=model.freeze_before=head",
        "--set=model.fsu=true",
    )
    arguments = "train", *keys, "--set=model.pretrained=base.safetensors"
    nntcli(*arguments, "--epochs", 3, "--save", "whole.safetensors")
    nntcli(*arguments)
    nntcli(*arguments, "--epochs", 3, "--resume")
    assert Path("model.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_adapters_alone_and_merged(base, suffix):
    nntcli("export", "--weights", "base.safetensors", "--output", pretrained := f"plain.{suffix}")
    lora = (
        "--set=stage.1.lora_rank=2",
        "--set=stage.1.lora_alpha=6",
        "--set=model.freeze_before=stage.1",
    )
    with_base = *lora, f"--set=model.pretrained={pretrained}"
    nntcli("train", *with_base, "--epochs", 20, "--set=optimizer.learning_rate=0.02")
    expected = predictions(*lora)
    assert abs(expected - predictions("--weights", pretrained)).max() > 0.1

    nntcli("export", *lora, "--lora", "only", "--output", "adapters.safetensors")
    names = {"stage.1:loraA", "stage.1:loraB", "head:weight", "head:bias"}
    assert load_file("adapters.safetensors").keys() == names
    adapters = "--weights", "adapters.safetensors"
    assert (predictions(*with_base, *adapters) == expected).all()
    assert (predictions(*with_base, *adapters, "--set=model.fsu=true") == expected).all()
    assert "only adapters" in nntcli("infer", *lora, *adapters, "--input=two.npz", status=2).stderr

    nntcli(
        "export", *with_base, *adapters, "--lora=merge", "--output", merged := f"merged.{suffix}"
    )
    np.testing.assert_allclose(predictions("--weights", merged), expected, atol=1e-6)
    wrong = nntcli(
        "infer", *lora, *adapters, f"--set=model.pretrained={merged}", "--input=two.npz", status=2
    )
    assert "trained on other weights" in wrong.stderr


def twin(name, **keys):
    return dense(name, 4, shared_from="a", activation="tanh", **keys)


BLOCK = [dense("x", 4, activation="tanh", lora_rank=2)]
SHARING = {
    "the owner is adapted": [dense("a", 4, lora_rank=2), twin("b"), twin("c")],
    "a sharer is adapted": [dense("a", 4), twin("b", lora_rank=2)],
    "the scales differ": [
        *(dense("a", 4, lora_rank=2), twin("b", lora_rank=2, lora_alpha=6)),
        *(twin("c"), twin("d", lora_rank=2, lora_alpha=6)),
    ],
    "all agree": [dense("a", 4, lora_rank=2), dense("between", 4), twin("b", lora_rank=2)],
    "no layer is the owner": [twin("b", lora_rank=2), twin("c")],
    "a layer's name is another's scope": [
        *(dense("a", 4), twin("b", lora_rank=2)),
        *(dense("c", 4, shared_from="b"), dense("d", 4, shared_from="b")),
    ],
    "a prefix is shared": [dense("b", 4, weight_prefix="a", lora_rank=2), twin("c")],
    "blocks": [
        {"name": "one", "backbone": "block.yaml", "shared_from": "both"},
        {"name": "two", "backbone": "block.yaml", "shared_from": "both", "x.lora_alpha": 6},
    ],
}


@pytest.mark.parametrize("layers", SHARING.values(), ids=SHARING)
def test_merging_keeps_what_each_user_of_a_shared_weight_computes(folder, random, layers):
    Path("block.yaml").write_text(model_text([source(4), *BLOCK]))
    Path("model.yaml").write_text(model_text([source(4), *layers]))
    x = np.float32(random.normal(size=(5, 1, 1, 4)))
    with Network("model.yaml") as network:
        shapes = {name: array.shape for name, array in network.get_weights().items()}
        network.set_weights({name: random.normal(0, 0.4, shape) for name, shape in shapes.items()})
        expected = network.predict(x)
        network.export("net.onnx")
        for suffix in ("yaml", "ini", "safetensors", "bin"):
            network.export(f"merged.{suffix}", lora="merge")
    (exported,) = onnxruntime.InferenceSession("net.onnx").run(None, {"in": x})
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    import_onnx(Path("net.onnx"), Path("again.yaml"), {}, None, print)
    for files in (
        ("merged.yaml", "merged.safetensors"),
        ("merged.ini", "merged.bin"),
        ("again.yaml", "again.safetensors"),
    ):
        with Network(*files) as merged:
            assert not any("lora" in name for name in merged.get_weights())
            np.testing.assert_allclose(merged.predict(x), expected, atol=1e-5)


def test_merging_unshares_only_what_it_must_and_says_so(folder):
    Path("model.yaml").write_text(model_text([source(4), *SHARING["the owner is adapted"]]))
    notices = []
    with Network("model.yaml", notice=notices.append) as network:
        network.export("merged.safetensors", lora="merge")
    assert load_file("merged.safetensors").keys() == {"a:weight", "a:bias", "b:weight", "b:bias"}
    assert "a, b, c adapt a shared weight differently" in notices[-1]


def test_a_merged_bin_is_refused_by_the_unmerged_model_of_the_same_size(folder):
    layers = [source(4), dense("a", 4, lora_rank=2, disable_bias=True), twin("b")]
    Path("model.yaml").write_text(model_text(layers))
    with Network("model.yaml") as network:
        network.export("plain.bin")
        network.export("merged.bin", lora="merge")
    assert Path("merged.bin").stat().st_size == Path("plain.bin").stat().st_size
    with pytest.raises(InputError, match="fits only the merged model"):
        Network("model.yaml", "merged.bin")


@pytest.mark.parametrize(
    ("trained", "other"),
    sweep([("last_step", "whole_sequence"), ("whole_sequence", "last_step")], quick=1),
)
def test_weights_are_refused_with_another_reverse_summary(folder, random, trained, other):
    np.savez("t.npz", x=random.normal(size=(4, 3, 2)), y=random.normal(size=(4, 2)))
    lstm = {"name": "a", "type": "lstm", "unit": 1, "bidirectional": True}
    layers = [source("3:2"), lstm | {"reverse_summary": trained}]
    sections = {"model": {"loss": "mse", "epochs": 1}, "train_set": {"path": "t.npz"}}
    Path("model.yaml").write_text(model_text(layers, **sections))
    nntcli("train")
    Network("model.yaml", "model.safetensors").close()
    hint = f"`reverse_summary: {trained}`"
    with pytest.raises(InputError, match=hint):
        Network("model.yaml", "model.safetensors", settings={"a.reverse_summary": other})
    changed = f"--set=a.reverse_summary={other}"
    assert hint in nntcli("infer", "--input=t.npz", changed, status=2).stderr
