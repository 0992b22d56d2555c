"""Small models whose objects together call every kernel that an object can hold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.tiny_tokenizer import VOCABULARY_SIZE

PICTURES = """
model: {loss: cross, batch_size: 8, augment: true}
optimizer: {type: adam, learning_rate: 0.003, epsilon: 0.001}
layers:
  - {type: input, input_shape: "3:25:25", normalization: true}
  - {type: preprocess_flip}
  - {type: conv2d, filters: 3, kernel_size: 3, stride: 2, padding: 1, activation: tanh}
  - {type: pooling2d, pooling: max, pool_size: 2, stride: 1}
  - {type: conv2d, filters: 48, kernel_size: 1}
  - {type: conv2d, filters: 48, kernel_size: 3, padding: same, disable_bias: true}
  - {type: batch_normalization, activation: swish}
  - {type: conv2d, filters: 48, groups: 48, kernel_size: 3, padding: same}
  - {type: pooling2d, pooling: average, pool_size: 2, stride: 2}
  - {type: pooling2d, pooling: global_max}
  - {type: flatten}
  - {type: dropout, dropout_rate: 0.1}
  - {type: fully_connected, unit: 5, activation: softmax}
"""

SERIES = """
model: {loss: mse, batch_size: 4}
optimizer: {type: sgd, learning_rate: 0.1}
layers:
  - {type: lstm, input_shape: "1:6:5", unit: 20, return_sequences: true}
  - {type: multi_head_attention, num_heads: 2, disable_bias: true}
  - {type: flatten}
  - {type: fully_connected, unit: 3}
"""

# Its training set has class numbers, so the object turns one-hot labels into those.
NUMBERED = """
model: {loss: cross, batch_size: 8}
optimizer: {type: sgd, learning_rate: 0.1}
train_set: {path: numbered.npz}
layers:
  - {type: fully_connected, input_shape: 7, unit: 19, activation: softmax}
"""

CENTROIDS = """
model: {batch_size: 8}
layers:
  - {type: preprocess_l2norm, input_shape: 21}
  - {type: centroid_knn, num_class: 2}
"""

TEXT_CLASSIFIER = f"""
model: {{loss: cross, batch_size: 4, tokenizer: tokenizer}}
optimizer: {{type: sgd, learning_rate: 0.1}}
layers:
  - {{type: embedding, input_shape: 20, in_dim: {VOCABULARY_SIZE}, out_dim: 24}}
  - {{type: layer_normalization, axis: 3}}
  - {{type: multi_head_attention, num_heads: 2, disable_bias: true}}
  - {{type: sequence_pooling, pooling: mean}}
  - {{type: fully_connected, unit: 3, activation: softmax}}
"""

LANGUAGE_MODEL = f"""
model: {{loss: cross, loss_reduction: token_mean, batch_size: 2, tokenizer: tokenizer}}
optimizer: {{type: sgd, learning_rate: 0.1}}
layers:
  - {{type: embedding, input_shape: 24, in_dim: {VOCABULARY_SIZE}, out_dim: 32}}
  - {{type: rms_normalization}}
  - {{type: multi_head_attention, num_heads: 2, causal_mask: true, rotary_base: 100, lora_rank: 4}}
  - {{type: fully_connected, unit: {VOCABULARY_SIZE}, activation: softmax}}
"""

SWAPPED = """
model: {loss: mse, batch_size: 2, memory_budget: 11M}
optimizer: {type: sgd, learning_rate: 0.01}
layers:
  - {type: embedding, input_shape: 2, in_dim: 8000, out_dim: 256, trainable: false}
  - {type: fully_connected, unit: 1024, activation: tanh}
  - {type: fully_connected, unit: 1024, activation: tanh}
  - {type: fully_connected, unit: 1024, activation: tanh}
  - {type: fully_connected, unit: 3}
"""

QUANTIZED = """
model: {loss: mse, batch_size: 8, model_tensor_type: QINT8-FP32}
optimizer: {type: sgd, learning_rate: 0.3}
layers:
  - {type: embedding, input_shape: 5, in_dim: 50, out_dim: 64, trainable: false}
  - {type: fully_connected, unit: 96, lora_rank: 4, activation: tanh}
  - {type: fully_connected, unit: 64, trainable: false, weight_dtype: Q4_0}
  - {type: fully_connected, unit: 40, trainable: false}
  - {type: fully_connected, unit: 3}
"""

# It is shallow. A sum's last bit can decide how it is rounded for the next product, so in a deep
# model any two kinds of CPU come to differ by bfloat16's own error, which is over the tolerance.
BFLOAT16 = """
model: {loss: mse, batch_size: 64, model_tensor_type: BF16-FP32}
optimizer: {type: sgd, learning_rate: 0.05}
layers:
  - {type: rnn, input_shape: "1:2:128", unit: 128}
  - {type: fully_connected, unit: 3}
"""

FLOAT16 = """
model: {loss: mse, batch_size: 8, model_tensor_type: FP16-FP32}
optimizer: {type: sgd, learning_rate: 0.3}
layers:
  - {type: fully_connected, input_shape: 37, unit: 19}
"""


def normal(size):
    return lambda random, count: random.normal(size=(count, size))


def indices(size, limit):
    return lambda random, count: random.integers(limit, size=(count, size))


def one_hot(classes):
    return lambda random, count: np.eye(classes)[np.arange(count) % classes]


def padded_texts(random, count):
    lengths = random.integers(1, 21, size=(count, 1))
    return np.where(np.arange(20) < lengths, indices(20, VOCABULARY_SIZE)(random, count), -1)


class Case(NamedTuple):
    model: str
    inputs: Callable  # from a random generator and a number of samples, a row for each
    labels: Callable


TOKENS = indices(24, VOCABULARY_SIZE)
CASES = {
    "pictures": Case(PICTURES, normal(3 * 25 * 25), one_hot(5)),
    "series": Case(SERIES, normal(6 * 5), normal(3)),
    "numbered": Case(NUMBERED, normal(7), one_hot(19)),
    "centroids": Case(CENTROIDS, normal(21), one_hot(2)),
    "text classifier": Case(TEXT_CLASSIFIER, padded_texts, one_hot(3)),
    "language model": Case(LANGUAGE_MODEL, TOKENS, TOKENS),
    "swapped": Case(SWAPPED, indices(2, 8000), normal(2 * 3)),
    "quantized": Case(QUANTIZED, indices(5, 50), normal(5 * 3)),
    "bfloat16": Case(BFLOAT16, normal(2 * 128), normal(3)),
    "float16": Case(FLOAT16, normal(37), normal(19)),
}
