import json
from pathlib import Path

import pytest

from nntcli import Network
from nntcli.exchange.hub.families import FAMILIES
from nntcli.exchange.hub.families.family import ACTIVATIONS
from tests.exchange.hub import peers

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("peers"), pytest.mark.usefixtures("folder")]

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 16,
}
ARCHITECTURES = [
    name for family in FAMILIES.values() for name in family.architectures if "LLaMA" not in name
]
SETTINGS = [
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    ("LlamaForCausalLM", {"rope_parameters": LLAMA3, "head_dim": 16, "rms_norm_eps": 0.1}),
    ("LlamaModel", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 99.0}}),
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "num_hidden_layers": 1}),
    ("Qwen2ForCausalLM", {"use_sliding_window": True, "sliding_window": 4, "head_dim": 8}),
    ("Qwen3ForCausalLM", {"attention_bias": True, "rms_norm_eps": 0.1}),
    ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 20}),
    ("GPT2LMHeadModel", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    (
        "BertForMaskedLM",
        {"tie_word_embeddings": False, "layer_norm_eps": 0.1, "hidden_act": "relu"},
    ),
    ("RobertaForMaskedLM", {"pad_token_id": 3, "type_vocab_size": 1, "hidden_act": "relu"}),
    ("DistilBertForMaskedLM", {"sinusoidal_pos_embds": True, "activation": "relu"}),
    ("ViTModel", {"qkv_bias": False, "image_size": (12, 12), "patch_size": (4, 6), "head_dim": 8}),
    ("Dinov2ForImageClassification", {"use_swiglu_ffn": True, "drop_path_rate": 0.5}),
    ("Dinov2Model", {"mlp_ratio": 3, "use_mask_token": False, "qkv_bias": False}),
]


def assert_imports(model, picture=(12, 12), **options):
    x = peers.random_inputs(model, picture)
    with Network.from_pretrained("checkpoint", input_shape=x.shape[1:], threads=1) as network:
        peers.assert_same_outputs(network, model, x, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_gives_the_same_outputs(architecture):
    is_bert_decoder = architecture.endswith(("BertLMHeadModel", "RobertaForCausalLM"))
    assert_imports(peers.save_random(architecture, {"is_decoder": True} if is_bert_decoder else {}))


@pytest.mark.parametrize(("architecture", "settings"), SETTINGS)
def test_settings_are_honoured(architecture, settings):
    assert_imports(peers.save_random(architecture, settings))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_mean_the_same(activation):
    assert_imports(
        peers.save_random("ViTModel", {"hidden_act": activation, "num_hidden_layers": 1})
    )


@pytest.mark.parametrize("model_type", FAMILIES)
def test_defaults_are_the_same(model_type):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type).to_dict()
    config |= config.get("rope_parameters", {}) | {"token_classification_bias": True}
    if model_type.startswith("qwen"):
        config["sliding_window"] = 4096  # the class hides it while it is not in use
    defaults = dict(FAMILIES[model_type].defaults)
    if model_type == "dinov2":
        del defaults["intermediate_size"]  # `mlp_ratio` replaces it
    assert defaults == {key: config[key] for key in defaults}


@pytest.mark.parametrize("picture", [(20, 28), (8, 9)])
def test_positions_are_interpolated_for_other_pictures(picture):
    assert_imports(peers.save_random("Dinov2Model", {}), picture)
    Path("model.yaml").unlink()
    assert_imports(peers.save_random("ViTModel", {}), picture, interpolate_pos_encoding=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("architecture", ["Qwen2ForCausalLM", "GPT2Model", "RobertaModel"])
def test_narrow_shards_are_read(architecture, dtype):
    assert_imports(peers.save_random(architecture, {}, dtype, max_shard_size="4KB"))


@pytest.mark.parametrize("architecture", ["ViTModel", "Dinov2Model"])
def test_todays_tensor_names_are_read(architecture):
    settings = {"use_swiglu_ffn": True}
    assert_imports(peers.save_random(architecture, settings, save_original_format=False))


def test_the_older_spelling_of_rotary_settings_means_the_same():
    peers.save_random("LlamaForCausalLM", {"head_dim": 16})
    path = Path("checkpoint/config.json")
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    scaling["type"] = scaling.pop("rope_type")
    path.write_text(json.dumps(config | {"rope_theta": 700, "rope_scaling": scaling}))
    assert_imports(peers.load("LlamaForCausalLM"))


@pytest.mark.parametrize("name", ["Bert", "DistilBert", "GPT2", "Llama"])
def test_another_head_is_left_out_with_a_notice(name):
    model, notices = peers.save_random(f"{name}ForQuestionAnswering", {}), []
    network = Network.from_pretrained(
        "checkpoint", input_shape=[peers.LENGTH], notice=notices.append
    )
    assert "left out (qa_outputs.bias, qa_outputs.weight)" in notices[0]
    peers.assert_same_outputs(network, model.base_model, peers.random_inputs(model))
