"""Models of Transformers, as PyTorch's two exporters write them."""

import warnings

import pytest

from nntcli.config.values import Shape
from tests.exchange.onnx.graphs import assert_close, imported, layer_types

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]

BLOCK = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT = BLOCK | {"vocab_size": 50, "max_position_embeddings": 32}
GROUPED = TEXT | {"num_key_value_heads": 2}
GPT2 = {"n_embd": 24, "n_layer": 1, "n_head": 4, "vocab_size": 50, "pad_token_id": 0}
PICTURES = BLOCK | {"image_size": 24, "patch_size": 8}
CONVNEXT = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}

# The architecture, its settings, whether to use dynamo, the opset, and the example's batch.
CASES = [
    ("LlamaForCausalLM", GROUPED, True, 20, 2),
    ("Qwen3ForCausalLM", GROUPED | {"head_dim": 8}, True, 23, 1),
    ("Qwen2ForCausalLM", GROUPED, False, 17, 2),
    ("GPT2ForSequenceClassification", GPT2, False, 14, 2),
    ("BertModel", TEXT | {"attn_implementation": "eager"}, False, 14, 1),
    ("RobertaForSequenceClassification", TEXT, False, 17, 2),
    ("ViTForImageClassification", PICTURES, False, 20, 1),
    ("Dinov2Model", PICTURES | {"image_size": 40}, False, 17, 2),
    ("ConvNextForImageClassification", CONVNEXT, False, 14, 2),
]


def test_exports_give_the_outputs_of_transformers():
    """One test for all, so that only one process pays for importing the libraries."""
    torch, transformers, _ = map(pytest.importorskip, ("torch", "transformers", "onnxscript"))

    class FirstOutput(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x, attention_mask=None):
            masks = {} if attention_mask is None else {"attention_mask": attention_mask}
            return self.model(x, **masks)[0]

    torch.manual_seed(0)
    for architecture, keys, is_dynamo, opset, batch in CASES:
        kind = getattr(transformers, architecture)
        model = FirstOutput(kind(kind.config_class(**keys))).eval()
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        if kind.main_input_name == "pixel_values":
            x = torch.randn(3, 3, 24, 24)
            inputs, axes = {"pixel_values": x[:batch]}, {0: "batch"}
        else:
            x = torch.randint(5, 50, (3, 11))
            inputs = {"input_ids": x[:batch], "attention_mask": torch.ones_like(x[:batch])}
            axes = {0: "batch", 1: "length"}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                model,
                tuple(inputs.values()),
                "net.onnx",
                input_names=list(inputs),
                dynamo=is_dynamo,
                opset_version=opset,
                dynamic_axes=dict.fromkeys(inputs, axes) if batch > 1 and not is_dynamo else None,
            )
            expected = model(x).numpy()
        assert_close(imported("net.onnx", x.numpy(), shape=Shape.of(x.shape[1:])), [expected])
        assert layer_types().count("multi_head_attention") == (keys is not CONVNEXT), architecture
        assert not {"matmul", "sqrt"} & set(layer_types()), architecture
