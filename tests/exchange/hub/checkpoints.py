"""Tiny random checkpoints that need no PyTorch, and what Llama and BERT compute, in NumPy."""

import json
from math import erf
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tiny_tokenizer import VOCABULARY_SIZE

WIDTH, INNER, HEADS, KEY_HEADS, BLOCKS, POSITIONS = 32, 64, 4, 2, 2, 40
SIZES = {
    "vocab_size": VOCABULARY_SIZE + 4,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": POSITIONS,
}
CLASSES = ["no", "yes", "a, b"]


def write_checkpoint(config, tensors, folder="checkpoint"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, Path(folder, "model.safetensors"))


def _random(shapes):
    random = np.random.default_rng(0)
    return {
        name: (0.3 * random.normal(size=shape) + ("norm" in name.lower())).astype(np.float32)
        for name, shape in shapes.items()
    }


def llama(name="Llama", **settings):
    """The config and the tensors of a Llama, Qwen2 or Qwen3 language model."""
    config = SIZES | {"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"]}
    config |= {"num_key_value_heads": KEY_HEADS, "head_dim": WIDTH // HEADS, **settings}
    head, tokens = config["head_dim"], config["vocab_size"]
    matrices = {
        "self_attn.q_proj": (HEADS * head, WIDTH),
        "self_attn.k_proj": (KEY_HEADS * head, WIDTH),
        "self_attn.v_proj": (KEY_HEADS * head, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * head),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    block = {f"{module}.weight": shape for module, shape in matrices.items()}
    block |= dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), WIDTH)
    biased = 7 if settings.get("mlp_bias") else 3 if name == "Qwen2" else 0
    block |= {f"{module}.bias": matrices[module][0] for module in list(matrices)[:biased]}
    if name == "Qwen3":
        block |= dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), head)
    shapes = {"model.embed_tokens.weight": (tokens, WIDTH), "model.norm.weight": WIDTH}
    shapes |= {
        f"model.layers.{n}.{key}": size for n in range(BLOCKS) for key, size in block.items()
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (tokens, WIDTH)
    return config, _random(shapes)


def bert():
    """A classifier, with the names that the first checkpoints gave to a norm's tensors."""
    config = SIZES | {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    config["id2label"] = dict(enumerate(CLASSES))
    block = {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (WIDTH, WIDTH), "intermediate.dense": (INNER, WIDTH)}
    block |= {"output.dense": (WIDTH, INNER)}
    matrices = {"bert.pooler.dense": (WIDTH, WIDTH), "classifier": (len(CLASSES), WIDTH)}
    norms = ["bert.embeddings"]
    for number in range(BLOCKS):
        prefix = f"bert.encoder.layer.{number}"
        matrices |= {f"{prefix}.{module}": shape for module, shape in block.items()}
        norms += [f"{prefix}.attention.output", f"{prefix}.output"]
    tables = {"word": config["vocab_size"], "position": POSITIONS, "token_type": 2}
    shapes = {f"bert.embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    shapes |= {f"{module}.weight": shape for module, shape in matrices.items()}
    shapes |= {f"{module}.bias": shape[0] for module, shape in matrices.items()}
    shapes |= {f"{norm}.LayerNorm.{key}": WIDTH for norm in norms for key in ("gamma", "beta")}
    return config, _random(shapes) | {"bert.embeddings.position_ids": np.arange(POSITIONS)[None]}


def pretend_to_train(network, whole=()):
    """Changes the adapters, and the weights whose names start with one of `whole`."""
    random = np.random.default_rng(1)
    network.set_weights(
        {
            name: weight + 0.2 * random.normal(size=weight.shape).astype(np.float32)
            for name, weight in network.get_weights().items()
            if "lora" in name or name.startswith(whole)
        }
    )


def _linear(tensors, module, x):
    return x @ tensors[f"{module}.weight"].T + tensors.get(f"{module}.bias", 0)


def _attend(query, key, value, is_causal):
    """Each is [T, heads, width]."""
    scores = np.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[2])
    weights = np.exp(scores - scores.max(2, keepdims=True))
    weights = np.tril(weights) if is_causal else weights
    weights /= weights.sum(2, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, value).reshape(len(query), -1)


def llama_logits(tensors, tokens):
    def norm(name, x):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def rotated(heads):
        half = heads.shape[2] // 2
        angles = np.arange(len(heads))[:, None, None] / 10000 ** (np.arange(half) / half)
        turned = (heads[..., :half] + 1j * heads[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], 2)

    table = tensors["model.embed_tokens.weight"]
    x = table[tokens].astype(float)
    for block in (f"model.layers.{number}" for number in range(BLOCKS)):
        y = norm(f"{block}.input_layernorm", x)
        projected = (_linear(tensors, f"{block}.self_attn.{letter}_proj", y) for letter in "qkv")
        query, key, value = (each.reshape(len(x), -1, WIDTH // HEADS) for each in projected)
        key, value = (each.repeat(HEADS // KEY_HEADS, axis=1) for each in (key, value))
        attended = _attend(rotated(query), rotated(key), value, is_causal=True)
        x += _linear(tensors, f"{block}.self_attn.o_proj", attended)
        y = norm(f"{block}.post_attention_layernorm", x)
        gate, up = (_linear(tensors, f"{block}.mlp.{name}_proj", y) for name in ("gate", "up"))
        x += _linear(tensors, f"{block}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return norm("model.norm", x) @ tensors.get("lm_head.weight", table).T


def bert_logits(tensors, tokens):
    def norm(name, x):
        standardized = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        gamma, beta = (tensors[f"{name}.LayerNorm.{key}"] for key in ("gamma", "beta"))
        return standardized * gamma + beta

    rows = {"word": tokens, "position": np.arange(len(tokens)), "token_type": 0}
    embedded = (tensors[f"bert.embeddings.{name}_embeddings.weight"][n] for name, n in rows.items())
    x = norm("bert.embeddings", sum(embedded).astype(float))
    for block in (f"bert.encoder.layer.{number}" for number in range(BLOCKS)):
        modules = (f"{block}.attention.self.{name}" for name in ("query", "key", "value"))
        heads = (_linear(tensors, module, x).reshape(len(x), HEADS, -1) for module in modules)
        y = _linear(tensors, f"{block}.attention.output.dense", _attend(*heads, is_causal=False))
        x = norm(f"{block}.attention.output", x + y)
        y = _linear(tensors, f"{block}.intermediate.dense", x)
        y *= (1 + np.vectorize(erf)(y / np.sqrt(2))) / 2
        x = norm(f"{block}.output", x + _linear(tensors, f"{block}.output.dense", y))
    return _linear(tensors, "classifier", np.tanh(_linear(tensors, "bert.pooler.dense", x[0])))
