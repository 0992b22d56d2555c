import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

from nntcli import InputError, Network
from nntcli.api.importing import import_model
from nntcli.config.values import Shape
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.exchange.hub import tensors as rearranging
from nntcli.weights.store import open_weights
from nntcli.weights.values import blocks_of
from tests.exchange.hub.checkpoints import (
    CLASSES,
    POSITIONS,
    WIDTH,
    bert,
    bert_logits,
    llama,
    llama_logits,
    write_checkpoint,
)
from tests.harness import nntcli, report
from tests.project import files_in
from tests.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.usefixtures("folder")

TOKENS = np.array([[7, 200, 31, 5, 7, 99, 18, 64, 150]])


def import_it(source="checkpoint", shape=None):
    import_model(source, Path("model.yaml"), {}, shape, (notices := []).append)
    return notices


def network(**options):
    return Network.from_pretrained("checkpoint", input_shape=TOKENS.shape, threads=1, **options)


def assert_close(found, wanted):
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, atol=2e-5 * abs(wanted).max())


def assert_refused(message, *arguments):
    with pytest.raises(InputError, match=message):
        import_it(*arguments)
    assert {path.name for path in Path().iterdir()} <= {"checkpoint"}


def test_the_command_writes_a_short_model_that_predicts_the_logits():
    config, tensors = llama(tie_word_embeddings=True)
    write_checkpoint(config, tensors)
    write_tokenizer(Path("checkpoint"))
    found = report("import", "checkpoint", "--input-shape", "1:1:9")
    assert found["parameters"] == sum(tensor.size for tensor in tensors.values())
    text = Path("model.yaml").read_text()
    assert "repeat: 2" in text and "tied_to: embed" in text and len(text.splitlines()) < 30
    copied = files_in("checkpoint")
    del copied["model.safetensors"]
    assert files_in("model.tokenizer") == copied
    np.save("x.npy", TOKENS)
    nntcli("infer", "--input", "x.npy", "--output", "y.npy")
    assert_close(np.load("y.npy"), llama_logits(tensors, TOKENS[0]))


def test_a_classifier_with_old_tensor_names_keeps_its_classes():
    config, tensors = bert()
    write_checkpoint(config, tensors)
    imported = network()
    assert imported.classes == CLASSES
    assert_close(imported.predict(TOKENS), bert_logits(tensors, TOKENS[0]))


def test_shards_keep_their_type():
    config, tensors = llama("Qwen2")
    write_checkpoint(config, {})
    Path("checkpoint/model.safetensors").unlink()
    halves = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    shards = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(halves)}
    for shard in set(shards.values()):
        save_file({n: halves[n] for n in halves if shards[n] == shard}, f"checkpoint/{shard}")
    Path("checkpoint/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_close(network().predict(TOKENS), llama_logits(halves, TOKENS[0]))
    assert {tensor.dtype.name for tensor in load_file("model.safetensors").values()} == {"float16"}
    # A model.safetensors in that folder would hide the shards.
    with pytest.raises(InputError, match="would replace another file"):
        import_model("checkpoint", Path("checkpoint/model.yaml"), {}, None, print)


def test_an_imported_model_exports_to_every_format():
    config, tensors = llama()
    write_checkpoint(config, tensors)
    imported, wanted = network(), llama_logits(tensors, TOKENS[0])
    for name in ("flat.yaml", "flat.safetensors", "model.onnx"):
        imported.export(name)
    assert_close(Network("flat.yaml", "flat.safetensors").predict(TOKENS), wanted)
    session = onnxruntime.InferenceSession("model.onnx")
    (found,) = session.run(None, {"tokens": TOKENS.reshape(1, 1, 1, -1).astype(np.float32)})
    assert_close(found, wanted)


@pytest.mark.parametrize("stored", ["both", "head", "different"])
def test_a_tied_table_may_be_stored_under_either_name(stored):
    config, tensors = llama(tie_word_embeddings=True)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (stored == "different")
    left_out = "model.embed_tokens.weight" if stored == "head" else ""
    write_checkpoint(config, {name: each for name, each in tensors.items() if name != left_out})
    assert_close(network().predict(TOKENS), llama_logits(tensors, TOKENS[0]))
    assert ("tied_to" in Path("model.yaml").read_text()) == (stored != "different")


def test_a_head_that_nntcli_lacks_is_left_out_with_a_notice():
    config, tensors = bert()
    write_checkpoint(config | {"architectures": ["BertForMultipleChoice"]}, tensors)
    (notice,) = import_it()
    assert "BertForMultipleChoice is left out (classifier.bias, classifier.weight)" in notice


def test_a_tokenizer_is_made_from_a_list_of_words():
    write_checkpoint(*bert())
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "##s", "Rain"]
    Path("checkpoint/vocab.txt").write_text("\n".join(words))
    Path("checkpoint/tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert import_it() == []
    assert Tokenizer(Path("model.tokenizer")).encode("Rains rain x") == [2, 7, 6, 5, 1, 3]


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "BertJapaneseTokenizer"},
        {"added_tokens_decoder": {"9": {"content": "@"}}},
    ],
)
def test_another_tokenizer_without_its_json_gets_a_notice(settings):
    write_checkpoint(*bert())
    Path("checkpoint/vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]")
    Path("checkpoint/tokenizer_config.json").write_text(json.dumps(settings))
    (notice,) = import_it()
    assert "takes only token numbers" in notice and not Path("model.tokenizer").exists()


def test_masks_that_are_stored_as_tensors_are_left_out():
    config, tensors = bert()
    tensors["bert.embeddings.token_type_ids"] = np.zeros((1, POSITIONS), np.uint8)
    write_checkpoint(config, tensors)
    assert import_it() == []


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (llama, {"model_type": "mamba"}, "'model_type' is \"mamba\".* It supports llama, qwen2"),
        (llama, {"auto_map": {"AutoModel": "own.Model"}}, "'auto_map' .* never runs"),
        (llama, {"quantization_config": {"bits": 4}}, "'quantization_config'"),
        (llama, {"hidden_act": "relu2"}, "'hidden_act' is \"relu2\""),
        (llama, {"rope_scaling": {"type": "yarn"}}, "'rope_scaling.type' is \"yarn\""),
        (llama, {"rope_parameters": {"rope_type": "dynamic"}}, "'rope_parameters.rope_type'"),
        (llama, {"rope_scaling": {"rope_type": "linear"}}, "'rope_scaling.factor' is missing"),
        (llama, {"partial_rotary_factor": 0.5}, "'partial_rotary_factor'"),
        (llama, {"is_causal": False}, "'is_causal'"),
        (llama, {"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "'layer_types'"),
        (
            llama,
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
            "'use_sliding_window'",
        ),
        (llama, {"hidden_size": "32"}, "'hidden_size' is \"32\", but must be a whole number"),
        (llama, {"attention_bias": "false"}, "'attention_bias' .* must be true or false"),
        (llama, {"num_key_value_heads": 3}, "cannot run this model: .*'num_key_value_heads'"),
        (llama, {"num_hidden_layers": 10**9}, "at most 10,000 layers"),
        (llama, {"num_hidden_layers": 1}, "no place for its layers.1.input_layernorm.weight"),
        (llama, {"num_hidden_layers": 3}, "no tensor 'layers.2.input_layernorm.weight'"),
        (llama, {"intermediate_size": 48}, r"has the shape \(64, 32\), but .* \(48, 32\)"),
        (bert, {"position_embedding_type": "relative_key"}, "'position_embedding_type'"),
        (bert, {"add_cross_attention": True}, "'add_cross_attention'"),
        (bert, {"pruned_heads": {"0": [1]}}, "'pruned_heads'"),
        (bert, {"id2label": {"1": "a", "2": "b", "3": "c"}}, "'id2label'"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(family, settings, message):
    config, tensors = family()
    write_checkpoint(config | settings, tensors)
    assert_refused(message)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (np.full(WIDTH, np.nan, np.float32), "'norm.weight' holds NaN"),
        (np.ones(WIDTH), "'model.norm.weight' is stored as F64"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused(tensor, message):
    config, tensors = llama()
    write_checkpoint(config, tensors | {"model.norm.weight": tensor})
    write_tokenizer(Path("checkpoint"))
    assert_refused(message)


def test_wrong_sources_and_shapes_are_explained():
    write_checkpoint(*llama())
    assert_refused("takes 1:1:T, for up to 40 tokens", "checkpoint", Shape(1, 1, 41))
    assert_refused("takes 1:1:T", "checkpoint", Shape(3, 2, 2))
    assert_refused("there is no such folder", "./checkpiont")
    assert_refused("Name the folder that holds config.json", "checkpoint/model.safetensors")
    Path("checkpoint/model.safetensors").rename("checkpoint/pytorch_model.bin")
    assert_refused("loads no pickle")
    Path("checkpoint/config.json").write_text('{\n"model_type": llama}')
    assert_refused("config.json:2: this is not valid JSON")
    Path("checkpoint/config.json").unlink()
    assert_refused("it has no config.json")


def test_no_file_of_the_user_is_lost():
    write_checkpoint(*llama())
    write_tokenizer(Path("checkpoint"))
    before = files_in("checkpoint")
    with pytest.raises(InputError, match="would replace another file"):
        import_model("checkpoint", Path("checkpoint/model.yaml"), {}, None, print)
    assert files_in("checkpoint") == before

    import_it()
    assert "kept as model.earlier-1.safetensors" in import_it()[0]
    with pytest.raises(InputError, match="another model has this name"):
        import_it(shape=Shape(1, 1, 5))
    Path("model.tokenizer/chat_template.jinja").write_text("mine")
    with pytest.raises(InputError, match="not this model's tokenizer"):
        import_it()
    assert not Path("model.earlier-2.safetensors").exists()


@pytest.mark.parametrize("most", [7, 50, 5000])
def test_a_transpose_is_the_same_in_any_blocks(monkeypatch, random, most):
    monkeypatch.setattr(rearranging, "BAND_BYTES", 500)
    monkeypatch.setattr(rearranging, "WINDOW_BYTES", 700)
    matrix = random.normal(size=(23, 41)).astype(np.float32)
    save_file({"matrix": matrix}, "matrix.safetensors")
    values = rearranging.Transposed(open_weights(Path("matrix.safetensors")).tensor("matrix"))
    for block in blocks_of(values.shape, most):
        np.testing.assert_array_equal(values.read(block), matrix.T[block])


def test_a_large_matrix_is_never_in_memory_whole(monkeypatch):
    monkeypatch.setattr(rearranging, "BAND_BYTES", 2**20)
    config, tensors = llama(vocab_size=50_000)
    write_checkpoint(config, tensors)
    import_it()  # so that no module is imported below
    tracemalloc.start()
    import_it()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensors["lm_head.weight"].nbytes / 2
    saved = load_file("model.safetensors")["head:weight"]
    np.testing.assert_array_equal(saved, tensors["lm_head.weight"].T)
