"""Tiny pretrained models of each kind, and data to fine-tune them on."""

import json
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from tests.exchange.hub.checkpoints import SIZES, WIDTH, bert, llama, write_checkpoint
from tests.harness import write_columns
from tests.tiny_tokenizer import write_encoder_tokenizer, write_tokenizer

PREPROCESSOR = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 10},
    "crop_size": {"height": 8, "width": 8},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.25, 0.3],
}
ANIMALS = "cat", "dog", "owl"


def language_model(folder):
    write_checkpoint(*llama(tie_word_embeddings=True, max_position_embeddings=2048), folder)
    write_tokenizer(Path(folder))


def encoder(folder):
    config, tensors = bert()
    # With larger matrices, every text would end up with the same states.
    write_checkpoint(
        config,
        {
            name: each / 3 if each.ndim == 2 else each
            for name, each in tensors.items()
            if "position_ids" not in name
        },
        folder,
    )
    write_encoder_tokenizer(Path(folder))


def vision_model(folder, preprocessor=PREPROCESSOR):
    """A ViT without a head, for pictures of 8 x 8."""
    config = SIZES | {"model_type": "vit", "architectures": ["ViTModel"], "num_hidden_layers": 1}
    config |= {"image_size": 8, "patch_size": 4, "intermediate_size": WIDTH}
    dense = [*(f"attention.{letter}_proj" for letter in "qkvo"), "mlp.fc1", "mlp.fc2"]
    shapes = {f"layers.0.{module}": (WIDTH, WIDTH) for module in dense}
    shapes["embeddings.patch_embeddings.projection"] = WIDTH, 3, 4, 4
    norms = "layernorm", "layers.0.layernorm_before", "layers.0.layernorm_after"
    random = np.random.default_rng(0)
    tensors = {f"{module}.weight": random.normal(0, 0.2, shape) for module, shape in shapes.items()}
    tensors |= {f"{norm}.weight": np.ones(WIDTH) for norm in norms}
    tensors |= {f"{module}.bias": np.zeros(WIDTH) for module in (*shapes, *norms)}
    tensors["embeddings.cls_token"] = random.normal(size=(1, 1, WIDTH))
    tensors["embeddings.position_embeddings"] = random.normal(size=(1, 5, WIDTH))
    write_checkpoint(config, {name: np.float32(each) for name, each in tensors.items()}, folder)
    if preprocessor:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessor))


def json_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def chats(path, count=24):
    turns = ((f"Say {ANIMALS[n % 3]}{'!' * (n % 4)}", ANIMALS[n % 3]) for n in range(count))
    roles = "user", "assistant"
    messages = (
        [{"role": role, "content": text} for role, text in zip(roles, turn, strict=True)]
        for turn in turns
    )
    json_lines(path, ({"messages": each} for each in messages))


def labelled_texts(path, count=60, label="animal"):
    animals = [ANIMALS[n % 3] for n in range(count)]
    texts = [f"{n}: a {animal}, {animal} {animal}" for n, animal in enumerate(animals)]
    write_columns(path, {"text": texts, label: animals})


def coloured_pictures(folder):
    random = np.random.default_rng(0)
    for channel, number in product(range(3), range(8)):
        pixels = random.integers(100, size=(12 + number, 20, 3), dtype=np.uint8)
        pixels[..., channel] += 150
        path = Path(folder, ("red", "green", "blue")[channel], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
