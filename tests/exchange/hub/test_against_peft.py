from pathlib import Path

import numpy as np
import pytest

from nntcli import InputError, Network
from nntcli.data.preparation import Preparation
from nntcli.exchange.description import Description
from nntcli.exchange.hub.checkpoint import HubCheckpoint
from nntcli.exchange.hub.conversion import convert
from nntcli.exchange.model_files import yaml_text
from tests.exchange.hub import peers
from tests.exchange.hub.checkpoints import pretend_to_train

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("peers"),
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore", "error:Found missing adapter keys"),
]

LORA = {"model.lora_rank": 3, "model.lora_alpha": 5}
TIED = {"tie_word_embeddings": True}


def peft():
    return pytest.importorskip("peft")


def assert_peft_agrees(network, base, x):
    network.export("adapter", format="peft")
    peers.assert_same_outputs(network, peft().PeftModel.from_pretrained(base, "adapter"), x)


@pytest.mark.parametrize(
    ("architecture", "config", "settings", "whole"),
    [
        ("LlamaForCausalLM", TIED, {}, ()),
        (
            "LlamaForCausalLM",
            TIED,
            {"model.lora_targets": "head,block1/attention/query,up"},
            ("norm",),
        ),
        ("LlamaForCausalLM", TIED, {"block1/gate.lora_rank": 2}, ("embed", "block0/down")),
        ("LlamaModel", {}, {}, ()),
        ("Qwen2ForSequenceClassification", {}, {}, ("head",)),
        ("Qwen3ForCausalLM", {}, {}, ("block0/attention:query_gamma",)),
        ("GPT2LMHeadModel", {}, {}, ()),
        ("GPT2LMHeadModel", {}, {"model.lora_targets": "query,value,down"}, ("block1/attention",)),
        ("BertForSequenceClassification", {}, {}, ("head",)),
        ("BertForMaskedLM", {}, {"model.lora_targets": "down"}, ("head",)),
        ("RobertaForSequenceClassification", {}, {}, ()),
        ("XLMRobertaForTokenClassification", {}, {}, ()),
        ("DistilBertForSequenceClassification", {}, {}, ("head",)),
        ("ViTForImageClassification", {}, {}, ("head", "embed")),
        ("Dinov2Model", {"use_swiglu_ffn": True}, {}, ()),
    ],
)
def test_peft_loads_our_adapters(architecture, config, settings, whole):
    base = peers.save_random(architecture, config)
    x, options = peers.random_inputs(base), {"settings": LORA | settings, "threads": 1}
    network = Network.from_pretrained("checkpoint", input_shape=x.shape[1:], **options)
    pretend_to_train(network, whole)
    assert_peft_agrees(network, base, x)
    again = Network("model.yaml", "adapter", **options)
    np.testing.assert_allclose(again.predict(x), network.predict(x), atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "classifier"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification"),
        ("BertForMaskedLM", "BertForSequenceClassification"),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification"),
        ("DistilBertModel", "DistilBertForSequenceClassification"),
        ("Dinov2Model", "Dinov2ForImageClassification"),
    ],
)
def test_peft_loads_a_new_head(architecture, classifier):
    x = peers.random_inputs(peers.save_random(architecture, {}))
    checkpoint = HubCheckpoint("checkpoint")
    converted = convert(
        checkpoint, checkpoint.default_shape._replace(width=x.shape[-1]), new_outputs=3
    )
    converted.save(Path("base.safetensors"), None, Preparation(), print)
    keys = {"origin": "checkpoint", "pretrained": "base.safetensors", "fresh": converted.fresh}
    Path("model.yaml").write_text(yaml_text(Description({"model": keys}, converted.layers), Path()))
    network = Network("model.yaml", settings=LORA, threads=1)
    pretend_to_train(network)
    assert_peft_agrees(network, peers.load(classifier, num_labels=3), x)
    merged = Network.from_pretrained("adapter", "merged.yaml", x.shape[1:], threads=1)
    np.testing.assert_allclose(merged.predict(x), network.predict(x), atol=1e-4)


def save_adapter(base, **keys):
    model = peft().get_peft_model(base, peft().LoraConfig(**{"r": 3, "lora_alpha": 7} | keys))
    peers.disturb(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained("adapter")
    return model


PATTERNS = {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"0\..*v_proj": 20}}


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("LlamaForCausalLM", {"task_type": "CAUSAL_LM", "use_rslora": True, **PATTERNS}),
        ("Qwen2ForCausalLM", {"target_modules": "all-linear", "bias": "all"}),
        ("Qwen3ForCausalLM", {"modules_to_save": ["lm_head"], "layers_to_transform": [1]}),
        ("GPT2LMHeadModel", {"target_modules": ["c_attn", "c_proj"]}),
        ("BertModel", {"target_modules": "all-linear", "task_type": "FEATURE_EXTRACTION"}),
        ("RobertaForSequenceClassification", {"task_type": "SEQ_CLS"}),
        (
            "ViTForImageClassification",
            {"target_modules": ["v_proj"], "modules_to_save": ["classifier"]},
        ),
    ],
)
def test_we_load_the_adapters_of_peft(architecture, keys):
    model = save_adapter(peers.save_random(architecture, {}), **keys)
    x = peers.random_inputs(model)
    merged = Network.from_pretrained("adapter", input_shape=x.shape[1:], threads=1)
    peers.assert_same_outputs(merged, model, x)
    for settings in ({}, LORA):
        network = Network("model.yaml", "adapter", settings=settings, threads=1)
        peers.assert_same_outputs(network, model, x)


@pytest.mark.parametrize(
    "keys", [{"target_modules": ["lm_head", "q_proj"]}, {"modules_to_save": ["embed_tokens"]}]
)
def test_changing_one_of_two_tied_modules_unties_them(keys):
    model = save_adapter(peers.save_random("LlamaForCausalLM", TIED), **keys)
    network = Network.from_pretrained("adapter", input_shape=[peers.LENGTH], threads=1)
    peers.assert_same_outputs(network, model, peers.random_inputs(model))
    Network.from_pretrained("checkpoint", "tied.yaml", [peers.LENGTH], threads=1)
    with pytest.raises(InputError, match="nntcli import"):
        Network("tied.yaml", "adapter")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
def test_variants_of_lora_are_refused_by_name(keys, named):
    save_adapter(peers.save_random("LlamaForCausalLM", {}), **keys)
    with pytest.raises(InputError, match=named):
        Network.from_pretrained("adapter", input_shape=[peers.LENGTH])
