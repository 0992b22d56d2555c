"""The benchmark models' layers in JAX. Pictures are channels-last, as XLA prefers."""

import jax.numpy as jnp
from jax import lax, nn


def jax_layer(node, weights, x, *others):
    keys = node.layer
    match keys.type:
        case "input":
            return x.transpose(0, 2, 3, 1) if x.shape[1] > 1 or x.shape[2] == x.shape[3] else x
        case "multiout":
            return [x] * len(node.output_shapes)
        case "activation":
            return getattr(nn, keys.activation)(x)
        case "flatten":
            return x.reshape(len(x), 1, 1, -1)
        case "addition":
            return x + others[0]
        case "fully_connected":
            return x @ weights["weight"] + weights["bias"]
        case "conv2d":
            margins = [slide.overhang for slide in keys.slides(node.input_shapes[0])]
            layouts = {
                "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
                "feature_group_count": keys.groups,
            }
            filters = weights["filter"].reshape(*keys.kernel_size, -1, keys.filters)
            result = lax.conv_general_dilated(x, filters, keys.stride, margins, **layouts)
            return result + weights.get("bias", 0)
        case "pooling2d" if keys.pooling == "global_average":
            return x.mean((1, 2), keepdims=True)
        case "pooling2d":
            channels, height, width = node.output_shapes[0]
            windows = x[:, : 2 * height, : 2 * width].reshape(-1, height, 2, width, 2, channels)
            return windows.max((2, 4)) if keys.pooling == "max" else windows.mean((2, 4))
        case "batch_normalization" if not node.keys.trainable:
            return _normalize(x, weights["moving_mean"], weights["moving_variance"] ** 2, weights)
        case "batch_normalization":
            return _normalize(x, x.mean((0, 1, 2)), x.var((0, 1, 2)), weights)
        case "layer_normalization":
            return _normalize(x, x.mean(3, keepdims=True), x.var(3, keepdims=True), weights)
        case "embedding":
            return weights["Embedding"][x[:, 0].astype(int)]
        case "reduce_mean":
            return x.mean(keys.axis, keepdims=True)
        case "multi_head_attention":
            parts = (
                x @ weights[f"{n}_fc_weight"] + weights[f"{n}_fc_bias"]
                for n in ("query", "key", "value")
            )
            heads = nn.dot_product_attention(
                *(p.reshape(len(x), x.shape[2], keys.num_heads, -1) for p in parts)
            )
            return heads.reshape(x.shape) @ weights["fc_weight"] + weights["fc_bias"]
        case "lstm":
            return _lstm(x[:, 0], weights)[:, None, -node.output_shapes[0].height :]
        case "gru":
            return _gru(x[:, 0], weights)[:, None, None]
        case "rnn":
            return _rnn(x[:, 0], weights)[:, None, None]
    raise NotImplementedError(keys.type)


def _normalize(x, mean, variance, weights):
    return (x - mean) * (weights["gamma"] * lax.rsqrt(variance + 1e-3)) + weights["beta"]


def _lstm(x, weights):
    def step(state, gates):
        i, f, g, o = jnp.split(gates + state[0] @ weights["weight_hh"], 4, 1)
        cell = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
        hidden = nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    gates = x.swapaxes(0, 1) @ weights["weight_ih"] + weights["bias_ih"] + weights["bias_hh"]
    return lax.scan(step, (jnp.zeros((len(x), len(weights["weight_hh"]))),) * 2, gates)[1].swapaxes(
        0, 1
    )


def _gru(x, weights):
    def step(hidden, gates):
        z, r, g = jnp.split(gates, 3, 1)
        hz, hr, hg = jnp.split(hidden @ weights["weight_hh"] + weights["bias_hh"], 3, 1)
        kept, new = nn.sigmoid(z + hz), jnp.tanh(g + nn.sigmoid(r + hr) * hg)
        return kept * hidden + (1 - kept) * new, None

    gates = x.swapaxes(0, 1) @ weights["weight_ih"] + weights["bias_ih"]
    return lax.scan(step, jnp.zeros((len(x), len(weights["weight_hh"]))), gates)[0]


def _rnn(x, weights):
    def step(hidden, gates):
        return jnp.tanh(gates + hidden @ weights["weight_hh"]), None

    gates = x.swapaxes(0, 1) @ weights["weight_ih"] + weights["bias_ih"] + weights["bias_hh"]
    return lax.scan(step, jnp.zeros((len(x), len(weights["weight_hh"]))), gates)[0]
