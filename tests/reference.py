"""Plain float64 NumPy versions of the layers' forward passes."""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "softmax": softmax,
}


def margins(padding, size, window, stride, dilation=(1, 1)):
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        return padding[:2], padding[2:]
    sizes = zip(size, window, stride, dilation, strict=True)
    totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in sizes]
    return tuple((total // 2, total - total // 2) for total in totals)


def windows(x, window, stride, padding, dilation=(1, 1), fill=0):
    """[B, C, H', W', window height, window width]"""
    sides = margins(padding, x.shape[2:], window, stride, dilation)
    x = np.pad(x, ((0, 0), (0, 0), *sides), constant_values=fill)
    reach = [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def scatter_windows(values, shape, *geometry):
    """The transpose of `windows`: adds each window's values to the cells that they came from."""
    cells = windows(np.arange(np.prod(shape)).reshape(shape) + 1, *geometry)
    sums = np.bincount(cells.ravel(), values.ravel(), minlength=np.prod(shape) + 1)
    return sums[1:].reshape(shape)


def input_layer(layer, x, **_):
    axes = {"axis": (1, 2, 3), "keepdims": True}
    if layer.normalization:
        x = (x - x.min(**axes)) / np.ptp(x, **axes)
    if layer.standardization:
        x = x - x.mean(**axes)
        x = x / np.sqrt((x * x).sum(**axes)) * x[0].size
    return x


def fully_connected(layer, x, weights, **_):
    return x @ weights["weight"] + weights.get("bias", 0)


def conv2d(layer, x, weights, **_):
    patches = windows(x, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    y = np.einsum("bcyxij,fcij->bfyx", patches, weights["filter"])
    return y + np.reshape(weights.get("bias", 0), (-1, 1, 1))


def pooling2d(layer, x, **_):
    size = x.shape[2:] if layer.pooling.startswith("global") else layer.pool_size
    patches = windows(x, size, layer.stride or size, layer.padding, fill=np.nan)
    return (np.nanmax if layer.pooling.endswith("max") else np.nanmean)(patches, axis=(4, 5))


def batch_normalization(layer, x, weights, training, node, **_):
    axis = layer.axis or (1 if x.shape[1] > 1 else 3)
    others = tuple(other for other in range(4) if other != axis)
    mean, variance, gamma, beta = (np.expand_dims(value, others) for value in weights.values())
    if training and node.keys.trainable and x.size > gamma.size:
        mean, variance = x.mean(others, keepdims=True), x.var(others, keepdims=True)
    return gamma * (x - mean) / np.sqrt(variance + layer.epsilon) + beta


def reshaped(layer, x, node, **_):
    return x.reshape(len(x), *node.output_shapes[0])


FORWARD = {
    "input": input_layer,
    "fully_connected": fully_connected,
    "conv2d": conv2d,
    "pooling2d": pooling2d,
    "batch_normalization": batch_normalization,
    "flatten": reshaped,
    "reshape": reshaped,
    "activation": lambda layer, x, **_: ACTIVATIONS[layer.activation](x),
    "dropout": lambda layer, x, **_: x,
    "addition": lambda layer, *inputs, **_: sum(inputs),
    "concat": lambda layer, *inputs, node, **_: np.concatenate(inputs, node.settled["axis"]),
    "multiout": lambda layer, x, node, **_: [x] * len(node.output_shapes),
    "mse": lambda layer, x, **_: x,
    "cross_sigmoid": lambda layer, x, **_: sigmoid(x),
    "cross_softmax": lambda layer, x, **_: softmax(x),
}

LOSSES = {
    "mse": lambda x, t: np.mean((x - t) ** 2),
    "cross_sigmoid": lambda x, t: np.mean(np.logaddexp(0, x) - x * t),
    "cross_softmax": lambda x, t: -np.sum(t * np.log(softmax(x) + 1e-20)) / len(x),
}


def run_graph(graph, weights, inputs, labels=(), training=False):
    """The loss and the outputs. Only the wiring is taken from the graph."""
    given, values, loss = iter(inputs), {}, 0.0
    sources = {node: [next(given) for _ in node.input_shapes] for node in graph.inputs}
    targets = dict(zip(graph.losses, labels, strict=False))
    for node in graph.nodes.values():
        arguments = sources.get(node) or [values[name][index] for name, index in node.inputs]
        own = {name: weights[weight.name] for name, weight in node.weights.items()}
        context = {"weights": own, "training": training, "node": node}
        result = FORWARD[node.layer.type](node.layer, *arguments, **context)
        values[node.name] = result if isinstance(result, list) else [result]
        assert [y.shape[1:] for y in values[node.name]] == list(node.output_shapes), node.name
        if node in targets:
            loss += LOSSES[node.layer.type](*arguments, targets[node])
        for name, weight in node.trained_weights.items():
            loss += weight.regularizer / 2 * np.sum(own[name] ** 2)
    return loss, [values[name][index] for name, index in graph.outputs]
