"""Tiny random models of Transformers, for the tests that hold nntcli against it."""

import numpy as np
import pytest

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"intermediate_size": 40, "vocab_size": 50, "max_position_embeddings": 32}
DECODER = TEXT | {"num_key_value_heads": 2, "pad_token_id": 0}
PICTURES = SIZES | {"intermediate_size": 40, "image_size": 12, "patch_size": 4}
CONFIGS = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"head_dim": 8},
    "gpt2": SIZES | {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1},
    "distilbert": SIZES | {"hidden_dim": 40, "vocab_size": 50},
    "vit": PICTURES,
    "dinov2": PICTURES,
}
LENGTH = 11


def torch():
    return pytest.importorskip("torch")


def model_class(architecture):
    return getattr(pytest.importorskip("transformers"), architecture)


def save_random(architecture, settings, dtype="float32", **saving):
    """Writes the folder `checkpoint`, and returns the model as Transformers loads it from there."""
    torch().manual_seed(0)
    kind = model_class(architecture)
    config = kind.config_class(**CONFIGS.get(kind.config_class.model_type, TEXT) | settings)
    model = kind(config)
    disturb(model.parameters())
    model.to(getattr(torch(), dtype)).save_pretrained("checkpoint", **saving)
    return load(architecture)


def load(architecture, **settings):
    kind = model_class(architecture)
    return kind.from_pretrained("checkpoint", dtype=torch().float32, **settings).eval()


def disturb(parameters):
    """Norms and biases start from constants, which would hide a mix-up."""
    for parameter in parameters:
        parameter.data += 0.2 * torch().randn_like(parameter)


def random_inputs(model, picture=(12, 12)):
    random = np.random.default_rng(0)
    if model.main_input_name == "pixel_values":
        return random.normal(size=(2, 3, *picture)).astype(np.float32)
    return random.integers(5, 50, (2, LENGTH))


def assert_same_outputs(network, model, x, **options):
    with torch().no_grad():
        wanted = model.eval()(**{model.main_input_name: torch().from_numpy(x)}, **options)[
            0
        ].numpy()
    found = network.predict(x).reshape(wanted.shape)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())
