"""Write keras-pytorch.md from the names that messages suggest: python docs/make_keras_pytorch.py"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from nntcli.config.foreign_names import FOREIGN_NAMES, Row
from nntcli.config.optimizers import OPTIMIZERS
from nntcli.layers.activation import FUNCTIONS
from nntcli.layers.layer import LAYER_TYPES
from nntcli.wording import letters_and_digits

INTRODUCTION = """# Coming from Keras or PyTorch

<!-- Made by make_keras_pytorch.py from nntcli/config/foreign_names.py. Edit those, not this. -->

This page gives nntcli's name for what Keras or PyTorch calls something else, and for a few other
common names. A [model file](models.md) accepts only nntcli's names, but if you write one of the
others, the error message tells you which to use. To bring over a trained network instead of writing
it again, [import](onnx.md#import) it from ONNX.

## What differs

- **Shapes** are always `C:H:W`, without the batch. Channels come first, as in PyTorch. A vector is
  `1:1:N`, and a sequence of T steps is `1:T:D`. Axes count from 1, and input sizes are never given:
  they follow from the first layer's `input_shape`.
- **`fully_connected` and softmax work along the last axis**, as in both frameworks. Global pooling
  keeps the shape `C:1:1`, so give it `flatten: true` before a dense layer.
- **A classifier ends in its softmax or sigmoid**, as is usual in Keras, and has `loss: cross`. The
  loss is still computed from the logits, as PyTorch's `CrossEntropyLoss` does. Labels may be class
  numbers or one-hot rows with the same loss.
- **Weights start as in Keras**: Glorot's uniform distribution, with biases of zero. That holds for
  embeddings and recurrent matrices too, and an `lstm` has no `unit_forget_bias`.
- **Normalization** has Keras's `epsilon` of 0.001, where PyTorch has 1e-5. Batch norm's `momentum`
  is the share that is kept, so its default of 0.9 is PyTorch's 0.1.
- **Adam** has Keras's formula and `epsilon`. For PyTorch's, set `torch_ref: true` and
  `epsilon: 1e-8`. The `weight_decay` of `adamw` is 0 unless you set it.
- **Schedules** count batches, and not epochs.
"""

# The names that need no translation, because only their letter case or underscores differ.
SAME_LAYERS = """Input Conv1D Conv2D Conv2DTranspose Embedding Dropout BatchNormalization
    LayerNormalization RMSNormalization Attention MultiHeadAttention RNN GRU LSTM RNNCell GRUCell
    LSTMCell Flatten Reshape Permute Add Subtract Multiply Identity Activation LeakyReLU
    LogSoftmax"""
SAME_KEYS = """filters kernel_size stride padding dilation groups output_padding pool_size ceil_mode
    num_heads return_sequences bidirectional recurrent_activation reset_after target_shape epsilon
    bias_initializer"""
SAME_ACTIVATIONS = """ReLU ReLU6 LeakyReLU Sigmoid Tanh Softmax GELU ELU SELU swish Mish Softplus
    Hardsigmoid Hardswish"""


def same(names: str, native: Collection[str]) -> list[Row]:
    """A row for each name. One that nntcli does not have raises a KeyError."""
    spellings = {letters_and_digits(name): name for name in native}
    return [Row(name, spellings[letters_and_digits(name)]) for name in names.split()]


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def translation(row: Row) -> str:
    """The cell that says what to write in nntcli."""
    text = f"`{row.native}`" if row.native else ""
    if row.section:
        text += f" in `{row.section}`"
    if row.settings:
        text += " with " + listed(f"{key}: {value}" for key, value in row.settings.items())
    note = re.sub(r"'([\w.]+)'", r"`\1`", row.note)
    return ". ".join(filter(None, (text, note)))


def section(title: str, what: str, same_rows: Iterable[Row] = ()) -> Iterable[str]:
    """`what` is a key of FOREIGN_NAMES."""
    yield from (f"## {title}\n", "| Keras or PyTorch | nntcli |", "|---|---|")
    lacking = []
    for row in (*same_rows, *FOREIGN_NAMES[what]):
        if not row.native and not row.note:
            lacking += row.foreign.split()
            continue
        place = f" (in {', '.join(row.only_in.split())})" if row.only_in else ""
        yield f"| {listed(row.foreign.split())}{place} | {translation(row)} |"
    yield ""
    if lacking:
        yield f"nntcli does not have {listed(lacking)}.\n"


def pages() -> dict[str, str]:
    layer_keys = {key for kind in LAYER_TYPES.values() for key in kind.declared()}
    same_keys = listed(row.native for row in same(SAME_KEYS, layer_keys))
    lines = [
        INTRODUCTION,
        *section("Layers", "layer type", same(SAME_LAYERS, LAYER_TYPES)),
        *section("Activations", "activation", same(SAME_ACTIVATIONS, [*FUNCTIONS, "softmax"])),
        *section("Losses", "loss"),
        *section("Optimizers", "optimizer", same("SGD Adam AdamW", OPTIMIZERS)),
        *section("Schedules", "schedule"),
        *section("Initializers", "initializer"),
        *section("Keys", "key"),
        f"These keys of layers have the names that you know: {same_keys}.\n",
    ]
    return {"keras-pytorch.md": "\n".join(lines)}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text)
