"""The model's `lora_` keys."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli import InputError, Network
from tests.harness import build, dense, model_text, nntcli, source

LENGTH, WIDTH, TOKENS = 5, 8, 7
ATTENTION = ("query", "key", "value", "output")


def block(name):
    attention = {"name": f"{name}/attention", "type": "multi_head_attention", "num_heads": 2}
    return [
        {"name": f"{name}/norm", "type": "layer_normalization", "axis": 3},
        attention | {"input_layers": [f"{name}/norm"] * 3},
        dense(f"{name}/up", 12, activation="relu"),
        dense(f"{name}/down", WIDTH),
    ]


LAYERS = [
    source(LENGTH),
    {"name": "embed", "type": "embedding", "in_dim": TOKENS, "out_dim": WIDTH},
    *block("a"),
    *block("b"),
    dense("head", TOKENS),
    {"name": "probabilities", "type": "activation", "activation": "softmax"},
]
TEXT = model_text(LAYERS, model={"loss": "cross", "lora_rank": 2, "lora_alpha": 6})


def trained(*settings):
    """The trained weights' names, with an adapter's two factors as one."""
    weights = build(TEXT, *settings).graph.weights
    return {w.name.removesuffix("A").removesuffix("B") for w in weights if w.is_trained}


def adapters(block, attention=ATTENTION, layers=("up", "down")):
    names = {f"{block}/attention:{name}_lora" for name in attention}
    return names | {f"{block}/{name}:lora" for name in layers}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], adapters("a") | adapters("b")),
        (["model.freeze_before=b"], adapters("b")),
        (["model.lora_targets=b"], adapters("b")),
        (["model.lora_targets=a/attention"], adapters("a", layers=())),
        (["model.lora_targets=a/attention/key,head"], {"a/attention:key_lora", "head:lora"}),
        (
            ["model.lora_targets=value,query,down"],
            adapters("a", ("query", "value"), ["down"])
            | adapters("b", ("query", "value"), ["down"]),
        ),
        (["model.lora_targets=output"], {"a/attention:output_lora", "b/attention:output_lora"}),
        (
            ["model.fresh=head,b/down", "model.lora_targets=down"],
            {"a/down:lora", "b/down:weight", "b/down:bias", "head:weight", "head:bias"},
        ),
        (
            ["model.lora_targets=a/up", "embed.trainable=true", "b/up.lora_rank=1"],
            {"a/up:lora", "b/up:lora", "embed:Embedding"},
        ),
    ],
)
def test_what_is_trained(settings, expected):
    assert trained(*settings) == expected


def test_a_rank_of_0_trains_everything():
    weights = build(TEXT, "model.lora_rank=0").graph.weights
    assert all(weight.is_trained and "lora" not in weight.name for weight in weights)


def test_a_layers_own_keys_take_precedence():
    nodes = build(TEXT, "a/up.lora_rank=3").graph.nodes
    (own,), (usual,) = nodes["a/up"].projections, nodes["b/up"].projections
    assert (own.adapter.rank, own.adapter.scale) == (3, 2)
    assert (usual.adapter.rank, usual.adapter.scale) == (2, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.lora_targets=query,dwn"], "'dwn' names no projection.*'down'"),
        (["model.lora_targets=norm"], "'norm' names no projection"),
        (["model.lora_targets=head", "model.fresh=head"], "'head' names no projection"),
        (["model.freeze_before=head"], "finds no projection to adapt"),
    ],
)
def test_targets_that_match_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        build(TEXT, *settings)


def test_adapters_start_as_in_peft_and_export(folder, random):
    Path("model.yaml").write_text(TEXT)
    x, y = random.integers(TOKENS, size=(2, 16, LENGTH))
    np.savez("data.npz", x=x, y=y)
    data = "--set=train_set.path=data.npz"
    nntcli("train", data, "--set=model.lora_rank=0", "--save=base.safetensors")
    options = data, "--set=model.pretrained=base.safetensors"
    nntcli("train", *options, "--set=optimizer.learning_rate=0", "--save=start.safetensors")
    start = load_file("start.safetensors")
    assert not start["a/down:loraB"].any()
    assert 0.8 < abs(start["a/down:loraA"]).max() * 12**0.5 <= 1

    nntcli("train", *options, "--set=optimizer.learning_rate=0.1")
    nntcli("export", *options, "--lora=only", "--output=only.safetensors")
    assert all("lora" in name for name in load_file("only.safetensors"))
    nntcli("export", "--lora=merge", "--output=merged.yaml", "--output=merged.safetensors")
    assert "lora" not in Path("merged.yaml").read_text()

    def predicted(model, weights):
        with Network(model, weights=weights) as network:
            return network.predict(x)

    adapted = predicted("model.yaml", "model.safetensors")
    np.testing.assert_allclose(predicted("merged.yaml", "merged.safetensors"), adapted, atol=1e-5)
    assert abs(predicted("merged.yaml", "base.safetensors") - adapted).max() > 1e-3


def test_a_network_goes_on_training_its_fresh_layers(folder, random):
    Path("model.yaml").write_text(TEXT)
    with Network("model.yaml", settings={"model.lora_rank": 0}) as base:
        base.export("base.safetensors")
    settings = {"model.pretrained": "base.safetensors", "model.fresh": "head,b/down"}
    with Network("model.yaml", settings=settings) as network:
        network.set_weights({"head:bias": np.full(TOKENS, 5.0)})
        before = network.get_weights()
        network.fit(*random.integers(TOKENS, size=(2, 8, LENGTH)), epochs=2)
        after = network.get_weights()
    changed = {name for name in after if (after[name] != before[name]).any()}
    assert {name.partition(":")[0] for name in changed if "lora" not in name} == {"head", "b/down"}
    assert after["head:bias"] == pytest.approx(5, abs=0.1)
