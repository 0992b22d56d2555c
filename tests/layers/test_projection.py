"""LoRA in attention and recurrent layers, and output layers that are tied to an embedding."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.config.load import load_spec
from nntcli.graph.network import compile_graph
from tests.harness import (
    ROOT,
    build,
    check_against_reference,
    dense,
    model_text,
    runner_for,
    source,
)

TOKENS, WIDTH, LENGTH = 7, 4, 5
LORA = {"lora_rank": 2, "lora_alpha": 3}
FROZEN = {"trainable": False}


def language_model(embed=None, attend=None, head=None):
    embedding = {"name": "embed", "type": "embedding", "in_dim": TOKENS, "out_dim": WIDTH}
    attention = {"name": "attend", "type": "multi_head_attention", "num_heads": 2}
    attention |= {"input_layers": "embed,embed,embed", "causal_mask": True}
    return [
        source(LENGTH),
        embedding | (embed or {}),
        attention | (attend or {}),
        dense("head", TOKENS, tied_to="embed", activation="softmax") | (head or {}),
    ]


MODELS = {
    "tied": language_model(),
    "frozen table": language_model(FROZEN, LORA),
    "adapters on a frozen table": language_model(FROZEN, LORA, LORA),
    "some adapters, trained table": language_model(
        attend=LORA | {"lora_targets": ["value", "query"]}, head=LORA
    ),
}
each_model = pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)


def weights_of(layers):
    return build(model_text(layers)).graph.weights


@each_model
def test_gradients(engine, layers):
    check_against_reference(runner_for(engine, *layers, loss="cross"))


RECURRENT = {"name": "r", "unit": 3, "bidirectional": True, "return_sequences": True} | LORA


@pytest.mark.parametrize(
    "keys", [{"type": "lstm"}, {"type": "gru"}, {"type": "gru", "reset_after": False}], ids=str
)
def test_gradients_of_recurrent_adapters(engine, keys):
    runner = runner_for(engine, source(f"1:{LENGTH}:2"), dense("a", WIDTH), RECURRENT | keys)
    trained = [w.name for w in runner.model.graph.nodes["r"].trained_weights.values()]
    assert len(trained) == 8 and all("lora" in name for name in trained)
    check_against_reference(runner)


def test_lora_trains_only_the_adapters_of_its_targets():
    weights = weights_of(language_model(FROZEN, LORA | {"lora_targets": "key,output"}, FROZEN))
    assert [weight.name for weight in weights if weight.is_trained] == [
        *("attend:key_loraA", "attend:key_loraB", "attend:output_loraA", "attend:output_loraB")
    ]


@pytest.mark.parametrize("embed", [{}, FROZEN])
def test_a_tied_table_is_stored_once_and_in_the_embeddings_place(embed):
    weights = weights_of(language_model(embed))
    assert (weights[0].name, weights[0].is_trained) == ("embed:Embedding", not embed)
    assert [weight.name for weight in weights if weight.name.startswith("head")] == ["head:bias"]


def test_a_tie_inside_a_block_names_the_blocks_own_embedding(folder):
    Path("block.yaml").write_text(model_text(language_model()))
    layers = [source(LENGTH), {"name": "net", "backbone": "block.yaml", "scope": True}]
    Path("model.yaml").write_text(model_text(layers))
    graph = compile_graph(load_spec(Path("model.yaml")))
    assert graph.nodes["net/head"].weights["weight"].name == "net/embed:Embedding"


ADAPTED_GRU = [*MODELS["tied"][:2], RECURRENT | {"type": "gru", "unit": 2}, MODELS["tied"][3]]


@pytest.mark.parametrize("layers", [*MODELS.values(), ADAPTED_GRU], ids=[*MODELS, "gru"])
def test_every_export_predicts_the_same(folder, random, layers):
    Path("model.yaml").write_text(model_text(layers))
    x = np.float32(random.integers(TOKENS, size=(3, 1, 1, LENGTH)))
    with Network("model.yaml") as network:
        shapes = {name: array.shape for name, array in network.get_weights().items()}
        network.set_weights({name: random.normal(0, 0.4, shape) for name, shape in shapes.items()})
        expected = network.predict(x)
        network.export("net.onnx")
        for suffix in ("yaml", "ini", "safetensors", "bin"):
            network.export(f"keep.{suffix}")
            network.export(f"merge.{suffix}", lora="merge")
    (exported,) = onnxruntime.InferenceSession("net.onnx").run(None, {"in": x})
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    import_onnx(Path("net.onnx"), Path("imported.yaml"), {}, None, print)
    for files in (
        *((f"{name}.yaml", f"{name}.safetensors") for name in ("keep", "merge", "imported")),
        *((f"{name}.ini", f"{name}.bin") for name in ("keep", "merge")),
    ):
        with Network(*files) as loaded:
            np.testing.assert_allclose(loaded.predict(x), expected, atol=1e-5)
    merged = load_file("merge.safetensors")
    assert not any("lora" in name for name in merged)
    assert ("head:weight" in merged) == ("lora_rank" in layers[-1])


def test_adapters_start_fresh_on_a_base_and_load_on_top_of_it(folder, random):
    x = np.float32(random.integers(TOKENS, size=(4, 1, 1, LENGTH)))
    labels = np.float32(np.eye(TOKENS)[x[:, :, 0].astype(int)])
    Path("base.yaml").write_text(model_text(MODELS["tied"]))
    with Network("base.yaml") as base:
        base.export("base.safetensors")
        before = base.predict(x)
    model = {"loss": "cross", "batch_size": 4, "pretrained": "base.safetensors"}
    Path("model.yaml").write_text(model_text(MODELS["frozen table"], model=model))
    with Network("model.yaml") as network:
        np.testing.assert_allclose(network.predict(x), before, atol=1e-6)
        network.fit(x, labels, epochs=3)
        after = network.predict(x)
        network.export("adapters.safetensors", lora="only")
    assert abs(after - before).max() > 1e-4
    assert [name for name in load_file("adapters.safetensors") if "lora" not in name] == [
        "head:bias"
    ]
    with Network("model.yaml", "adapters.safetensors") as network:
        np.testing.assert_array_equal(network.predict(x), after)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (language_model(head={"tied_to": "embd"}), "not an embedding layer.*Did you mean 'embed'"),
        (language_model(head={"tied_to": "attend"}), "'attend' is not an embedding layer"),
        (language_model(head={"unit": 3}), "Set 'unit' to 7"),
        (language_model(attend={"output_shape": 6}), "its input is 6 wide"),
        (language_model(attend={"lora_targets": "query,keys"}), "query, key, value and output"),
        ([*language_model()[:3], dense("head", 7, shared_from="embed")], "write 'tied_to'"),
    ],
)
def test_mistakes_are_refused(layers, message):
    with pytest.raises(InputError, match=message):
        build(model_text(layers))


def test_the_gpt2_config_has_gpt2s_parameters():
    weights = compile_graph(load_spec(ROOT / "configs" / "gpt2_lora.yaml")).weights
    frozen = sum(weight.view.size for weight in weights if not weight.is_trained)
    assert frozen == 124_439_808 - 512 * 768  # GPT-2 has 1,024 positions
    assert all("lora" in weight.name for weight in weights if weight.is_trained)
