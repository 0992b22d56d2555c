import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from nntcli import InputError, Network
from tests.exchange.hub.checkpoints import (
    HEADS,
    KEY_HEADS,
    POSITIONS,
    SIZES,
    WIDTH,
    bert,
    llama,
    pretend_to_train,
    write_checkpoint,
)
from tests.tiny_tokenizer import (
    CHAT_TEMPLATE,
    END_OF_TEXT,
    END_OF_TURN,
    MERGES,
    VOCABULARY_SIZE,
    write_tokenizer,
)

pytestmark = pytest.mark.usefixtures("folder")

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LENGTH = 9


def imported(checkpoint, settings=None):
    write_checkpoint(*checkpoint)
    return Network.from_pretrained("checkpoint", input_shape=[LENGTH], settings=settings, threads=1)


def exported(network, **options):
    """The file's settings, its tensors as float32, and their types."""
    network.export("model.gguf", **options)
    reader = gguf.GGUFReader("model.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    return fields, tensors, {each.name: each.tensor_type.name for each in reader.tensors}


def change_tokenizer(**parts):
    path = Path("checkpoint/tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | parts))


def test_a_llama_has_its_settings_its_tokenizer_and_interleaved_rows():
    config, original = llama(rope_scaling=LLAMA3, tie_word_embeddings=True)
    write_tokenizer(Path("checkpoint"), around="<|endoftext|> $A")
    fields, tensors, types = exported(
        imported((config, original), {"block/attention.rotary_base": 500})
    )
    wanted = {
        "general.architecture": "llama",
        "llama.context_length": POSITIONS,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KEY_HEADS,
        "llama.rope.freq_base": 500,
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.merges": [" ".join(pair) for pair in MERGES],
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.bos_token_id": END_OF_TEXT,
        "tokenizer.ggml.eos_token_id": END_OF_TURN,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
    assert {key: fields[key] for key in wanted} == wanted
    kinds = [gguf.TokenType(kind).name for kind in fields["tokenizer.ggml.token_type"]]
    assert len(kinds) == SIZES["vocab_size"] and kinds.index("UNUSED") == VOCABULARY_SIZE
    assert kinds[END_OF_TURN] == "CONTROL"
    assert set(types.values()) == {"F32"} and "output.weight" not in tensors
    keys = original["model.layers.1.self_attn.k_proj.weight"]
    order = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    np.testing.assert_array_equal(tensors["blk.1.attn_k.weight"], keys[order])
    # The four pairs make 5.09, 1.077, 0.23 and 0.05 turns in 32 positions.
    np.testing.assert_allclose(tensors["rope_freqs.weight"], [1, 6.78, 8, 8], atol=0.01)


@pytest.mark.parametrize(
    ("name", "own"), [("Qwen2", "attn_k.bias"), ("Qwen3", "attn_k_norm.weight")]
)
def test_a_qwen_has_its_adapters_merged_and_its_rows_in_order(name, own):
    settings = {"model.lora_rank": 2, "model.lora_alpha": 4, "model.lora_targets": "query,head"}
    network = imported(llama(name, tie_word_embeddings=True), settings)
    pretend_to_train(network)
    fields, tensors, _ = exported(network)
    assert fields["general.architecture"] == name.lower() and f"blk.0.{own}" in tensors
    weights, query = network.get_weights(), "block0/attention:query"
    merged = (
        weights[f"{query}_fc_weight"] + 2 * weights[f"{query}_loraA"] @ weights[f"{query}_loraB"]
    )
    np.testing.assert_allclose(tensors["blk.0.attn_q.weight"], merged.T, atol=1e-6)
    head = weights["embed:Embedding"] + 2 * (weights["head:loraA"] @ weights["head:loraB"]).T
    np.testing.assert_allclose(tensors["output.weight"], head, atol=1e-6)
    np.testing.assert_array_equal(tensors["token_embd.weight"], weights["embed:Embedding"])


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [("BF16", "BF16", 0.004), ("QINT8", "Q8_0", 0.006), ("Q4_0", "Q4_0", 0.16)],
)
def test_weights_get_the_type_of_the_model(ours, theirs, error):
    config, original = llama(head_dim=WIDTH // HEADS + 2)
    network = imported((config, original), {"model.model_tensor_type": f"{ours}-FP32"})
    _, tensors, types = exported(network)
    assert (types["blk.0.ffn_up.weight"], types["output_norm.weight"]) == (theirs, "F32")
    assert types["blk.0.attn_output.weight"] == ("BF16" if ours == "BF16" else "F32")  # 40 inputs
    wanted = original["model.layers.0.mlp.up_proj.weight"]
    assert 0 < abs(tensors["blk.0.ffn_up.weight"] - wanted).max() < error
    np.testing.assert_array_equal(
        exported(network, unrounded=True)[1]["blk.0.ffn_up.weight"], wanted
    )
    assert Path("model.earlier-1.gguf").exists()


@pytest.mark.parametrize(
    ("checkpoint", "settings", "message"),
    [
        (bert(), {}, r"no fully_connected layer \[block0/gate\]"),
        (llama(hidden_act="gelu"), {}, r"\[block0/gate\] has another 'activation'"),
        (
            llama(),
            {"block1/attention.rotary_base": 5},
            r"\[block1/attention\] has another 'rotary_",
        ),
        (llama(), {"block/attention.causal_mask": False}, "'causal_mask'"),
        (llama(), {"block0/mlp_norm.epsilon": 0.1}, "'epsilon'"),
        (llama(), {"block1/out.input_layers": "block1/x,block1/down"}, "has other inputs"),
        (llama(), {"head.activation": "tanh"}, r"the 'activation' of \[head\]"),
        (llama("Qwen2", rope_scaling=LLAMA3), {}, "'rotary_scaling'"),
        (llama("Qwen2", head_dim=4), {}, "'projected_key_dim'"),
    ],
)
def test_a_model_that_llama_cpp_would_run_differently_is_refused(checkpoint, settings, message):
    with pytest.raises(InputError, match=message):
        imported(checkpoint, settings).export("model.gguf")
    assert not list(Path().glob("*gguf*"))


@pytest.mark.parametrize(
    "parts", [{"pre_tokenizer": {"type": "Whitespace"}}, {"normalizer": {"type": "Lowercase"}}]
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(parts):
    write_tokenizer(Path("checkpoint"))
    change_tokenizer(**parts)
    with pytest.raises(InputError, match="not known to split text"):
        imported(llama()).export("model.gguf")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    "checkpoint",
    [
        llama(rope_scaling=LLAMA3, head_dim=16),
        llama(rope_scaling={"type": "linear", "factor": 3}, attention_bias=True, mlp_bias=True),
        llama("Qwen2", tie_word_embeddings=True),
        llama("Qwen3", head_dim=16),
    ],
)
def test_llama_cpp_gives_our_logits(checkpoint):
    write_tokenizer(Path("checkpoint"))
    network = imported(checkpoint)
    network.export("model.gguf")
    command = [
        "llama-debug",
        "-m",
        "model.gguf",
        "-p",
        "there in a 4",
        "--save-logits",
        "-t",
        "1",
    ]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    subprocess.run([*command, *exact], check=True, capture_output=True)
    tokens = np.fromfile("data/llamacpp-model-tokens.bin", np.int32)
    logits = np.fromfile("data/llamacpp-model.bin", np.float32)
    ours = network.predict(np.pad(tokens, (0, LENGTH - len(tokens)))[None])[0, 0, len(tokens) - 1]
    np.testing.assert_allclose(logits, ours, atol=1e-4)
