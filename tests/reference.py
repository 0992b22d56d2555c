"""Plain float64 NumPy versions of the layers' forward passes."""

import math

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


ACTIVATIONS = {
    "none": lambda x: x,
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "softmax": softmax,
    "leaky_relu": lambda x: np.where(x >= 0, x, 0.01 * x),
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "tanh_gelu": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "sigmoid_gelu": lambda x: x * sigmoid(1.702 * x),
    "softplus": lambda x: np.logaddexp(0, x),
    "elu": lambda x: np.where(x >= 0, x, np.expm1(np.minimum(x, 0))),
    "selu": lambda x: 1.05070098 * np.where(x > 0, x, 1.67326324 * np.expm1(np.minimum(x, 0))),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}


def margins(padding, size, window, stride, dilation=(1, 1)):
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding not in ("same", "causal"):
        return padding[:2], padding[2:]
    sizes = zip(size, window, stride, dilation, strict=True)
    totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in sizes]
    if padding == "causal":
        return tuple((total, 0) for total in totals)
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


def adapted(layer, weight, weights, prefix=""):
    if f"{prefix}loraA" not in weights:
        return weight
    scale = (layer.lora_alpha or layer.lora_rank) / layer.lora_rank
    return weight + scale * weights[f"{prefix}loraA"] @ weights[f"{prefix}loraB"]


def fully_connected(layer, x, weights, **_):
    weight = weights["weight"].T if layer.tied_to else weights["weight"]
    return x @ adapted(layer, weight, weights) + weights.get("bias", 0)


def ungrouped(filters, channels):
    """With zeros for the channels of the other groups."""
    width, full = filters.shape[1], np.zeros((len(filters), channels, *filters.shape[2:]))
    for f, own in enumerate(filters):
        first = f // (len(filters) * width // channels) * width
        full[f, first : first + width] = own
    return full


def convolution(layer, x, weights, **_):
    sizes = [
        (1, n) if isinstance(n, int) else n
        for n in (layer.kernel_size, layer.stride, layer.dilation)
    ]
    if layer.type == "conv1d" and x.shape[2] > 1:  # a window of rows
        x = x.transpose(0, 3, 1, 2)
    patches = windows(x, *sizes[:2], layer.padding, sizes[2])
    y = np.einsum("bcyxij,fcij->bfyx", patches, ungrouped(weights["filter"], x.shape[1]))
    return y + np.reshape(weights.get("bias", 0), (-1, 1, 1))


def conv2dtranspose(layer, x, weights, **_):
    kernel, stride, dilation = layer.kernel_size, layer.stride, layer.dilation
    size = [
        (n - 1) * s + (k - 1) * d + 1
        for n, k, s, d in zip(x.shape[2:], kernel, stride, dilation, strict=True)
    ]
    shares = np.einsum("bcyx,fcij->bfyxij", x, weights["filter"])
    y = scatter_windows(shares, (len(x), layer.filters, *size), kernel, stride, "valid", dilation)
    (top, bottom), (left, right) = margins(layer.padding, x.shape[2:], kernel, stride, dilation)
    y = np.pad(y, ((0, 0), (0, 0), *((0, extra) for extra in layer.output_padding)))
    y = y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]
    return y + np.reshape(weights.get("bias", 0), (-1, 1, 1))


def pad(layer, x, **_):
    fill = {"constant_values": layer.value} if layer.mode == "constant" else {}
    return np.pad(x, ((0, 0), layer.channels, layer.height, layer.width), layer.mode, **fill)


def resize(layer, x, **_):
    for axis in (2, 3):
        old = x.shape[axis]
        new = layer.size[axis - 2] if layer.size else int(old * layer.scale[axis - 2])
        scale = new / old if layer.size else layer.scale[axis - 2]
        centres = (np.arange(new) + 0.5) / scale - 0.5
        at = {
            "half_pixel": centres,
            "pytorch_half_pixel": centres if new > 1 else [0],
            "asymmetric": np.arange(new) / scale,
            "align_corners": np.linspace(0, old - 1, new),
        }[layer.coordinates]
        if layer.method == "nearest":
            at = {
                "floor": np.floor(at),
                "ceil": np.ceil(at),
                "round_prefer_floor": np.ceil(np.subtract(at, 0.5)),
                "round_prefer_ceil": np.floor(np.add(at, 0.5)),
            }[layer.rounding]
        x = interpolated(x, axis, at)
    return x


def interpolated(x, axis, at):
    return np.apply_along_axis(lambda line: np.interp(at, range(len(line)), line), axis, x)


def sliced(layer, x, **_):
    start, end = (n - 1 if n and n > 0 else n for n in (layer.start_index, layer.end_index))
    return x.take(np.arange(x.shape[layer.axis])[start:end][:: layer.step], layer.axis)


def upsample2d(layer, x, **_):
    for axis, factor in zip((2, 3), layer.kernel_size, strict=True):
        size = x.shape[axis]
        sources = (np.arange(size * factor) + 0.5) / factor - 0.5
        is_nearest = layer.upsample == "nearest"
        x = x.repeat(factor, axis) if is_nearest else interpolated(x, axis, sources)
    return x


def layer_normalization(layer, x, weights, **_):
    axes = {"axis": tuple(set(layer.axis)), "keepdims": True}
    gamma, beta = (np.expand_dims(w, tuple({0, 1, 2, 3} - {*layer.axis})) for w in weights.values())
    return gamma * (x - x.mean(**axes)) / np.sqrt(x.var(**axes) + layer.epsilon) + beta


def cell(layer, weights, x, h, c=None, prefix=""):
    def weight(name):
        if name.startswith("weight_"):
            return adapted(layer, weights[prefix + name], weights, f"{prefix}{name[-2:]}_")
        return weights.get(prefix + name, 0)

    squash = ACTIVATIONS[layer.hidden_state_activation]
    given = x @ weight("weight_ih") + weight("bias_ih") + weight("bias_h")
    own = h @ weight("weight_hh") + weight("bias_hh")
    if "rnn" in layer.type:
        return [squash(given + own)]
    gate, unit = ACTIVATIONS[layer.recurrent_activation], layer.unit
    if "lstm" in layer.type:
        i, f, g, o = np.split(given + own, 4, -1)
        c = gate(f) * c + gate(i) * squash(g)
        return [gate(o) * squash(c), c]
    z, r, _ = np.split(gate(given + own), 3, -1)
    own = (
        r * own[..., -unit:]
        if layer.reset_after
        else ((r * h) @ weight("weight_hh") + weight("bias_hh"))[..., -unit:]
    )
    return [z * h + (1 - z) * squash(given[..., -unit:] + own)]


def recurrent(layer, x, weights, **_):
    def run(rows, prefix):
        states, outputs = [np.zeros((len(x), 1, layer.unit))] * 2, []
        for t in range(rows.shape[2]):
            states = cell(layer, weights, rows[:, :, t], *states, prefix=prefix)
            outputs.append(states[0])
        return np.stack(outputs, 2)

    halves = [run(x, "")]
    if layer.bidirectional:
        reverse = run(x[:, :, ::-1], "reverse_")
        is_aligned = layer.return_sequences or getattr(layer, "reverse_summary", "") == "last_step"
        halves.append(reverse[:, :, ::-1] if is_aligned else reverse)
    y = np.concatenate(halves, 3)
    return y if layer.return_sequences else y[:, :, -1:]


def attend(layer, scores):
    return softmax(
        np.where(np.triu(np.ones(scores.shape[2:]), 1) * layer.causal_mask, -np.inf, scores)
    )


def attention(layer, query, value, key=None, **_):
    scores = query @ (value if key is None else key).swapaxes(2, 3)
    return (
        attend(layer, scores / (query.shape[3] ** 0.5 if layer.scaled_dot_product else 1)) @ value
    )


def rms_normalized(x, gamma, epsilon):
    return gamma * x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def rotated(layer, x):
    """Each pair of columns is a complex number."""
    rates = layer.rotary_base ** -np.linspace(0, 1, x.shape[3] // 2, endpoint=False)
    if layer.rotary_scaling == "linear":
        rates /= layer.rotary_factor
    if layer.rotary_scaling == "llama3":
        bounds = layer.rotary_low_frequency_factor, layer.rotary_high_frequency_factor
        turns = layer.rotary_original_length * rates / (2 * np.pi)
        rates *= np.interp(turns, bounds, (1 / layer.rotary_factor, 1))
    real, imaginary = np.split(x, 2, 3)
    turned = (real + 1j * imaginary) * np.exp(1j * np.outer(range(x.shape[2]), rates))
    return np.concatenate([turned.real, turned.imag], 3)


def multi_head_attention(layer, *inputs, weights, **_):
    def project(x, name):
        weight = adapted(layer, weights[f"{name}fc_weight"], weights, name or "output_")
        return x @ weight + weights.get(f"{name}fc_bias", 0)

    def heads(x, name):
        count = layer.num_heads if name == "query" else layer.num_key_value_heads or layer.num_heads
        x = np.concatenate(np.split(project(x, f"{name}_"), count, 3), 1)
        if layer.query_key_norm and name != "value":
            x = rms_normalized(x, weights[f"{name}_gamma"], layer.epsilon)
        if layer.rotary_base and name != "value":
            x = rotated(layer, x)
        return x.repeat(layer.num_heads // count, 1)

    query, key, value = map(heads, inputs * 3, ("query", "key", "value"))
    scale = layer.score_scale or query.shape[3] ** -0.5
    shares = attend(layer, query @ key.swapaxes(2, 3) * scale + sum(inputs[3:]))
    y = project(np.concatenate(np.split(shares @ value, layer.num_heads, 1), 3), "")
    shares = shares.mean(1, keepdims=True) if layer.average_attention_weight else shares
    return [y] if layer.return_attention_weight == "none" else [y, shares]


def positional_encoding(layer, x, **_):
    t, j = np.indices(x.shape[2:])
    return x + np.sin(t / 10000 ** (j // 2 * 2 / x.shape[3]) + j % 2 * np.pi / 2)


def sequence_pooling(layer, x, **_):
    rows = {"first": x[:, :, :1], "mean": x, "last": x[:, :, -1:]}[layer.pooling]
    return rows.mean(2, keepdims=True)


def log_mel(layer, x, node, **_):
    size, hop, top = (node.settled[key] for key in ("frame_length", "hop_length", "max_frequency"))
    frames = np.lib.stride_tricks.sliding_window_view(x[:, 0], size, -1)[:, :, ::hop]
    power = abs(np.fft.rfft(frames * np.hanning(size + 1)[:-1])) ** 2
    low, high = (2595 * np.log10(1 + hertz / 700) for hertz in (layer.min_frequency, top))
    edges = 700 * (10 ** (np.linspace(low, high, layer.bands + 2) / 2595) - 1)
    hertz = np.fft.rfftfreq(size, 1 / layer.sample_rate)
    filters = [np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(layer.bands)]
    mel = power @ np.transpose(filters)
    if not layer.dynamic_range:
        return np.log(mel + layer.epsilon)
    return np.log1p(mel / mel.max((1, 2, 3), keepdims=True) * 10 ** (layer.dynamic_range / 10))


def pooling2d(layer, x, **_):
    size = x.shape[2:] if layer.pooling.startswith("global") else layer.pool_size
    stride, padding = layer.stride or size, layer.padding
    if layer.ceil_mode:  # room for one more window, which must start before the image's end
        (top, bottom), (left, right) = margins(padding, x.shape[2:], size, stride)
        padding = top, bottom + stride[0] - 1, left, right + stride[1] - 1
    patches = windows(x, size, stride, padding, fill=np.nan)
    if layer.ceil_mode:
        rows, columns = -(-(x.shape[2] + top) // stride[0]), -(-(x.shape[3] + left) // stride[1])
        patches = patches[:, :, :rows, :columns]
    return (np.nanmax if layer.pooling.endswith("max") else np.nanmean)(patches, axis=(4, 5))


def batch_normalization(layer, x, weights, training, node, **_):
    axis = layer.axis or (1 if x.shape[1] > 1 else 3)
    others = tuple(other for other in range(4) if other != axis)
    mean, variance, gamma, beta = (np.expand_dims(value, others) for value in weights.values())
    if training and node.keys.trainable and x.size > gamma.size:
        mean, variance = x.mean(others, keepdims=True), x.var(others, keepdims=True)
    return gamma * (x - mean) / np.sqrt(variance + layer.epsilon) + beta


def mol_attention(layer, query, values, state, length=np.inf, *, weights, node, **_):
    w, b, projection = weights.values()
    step, width, share = np.split(np.tanh(query @ w + b) @ projection, 3, 3)
    t, centre = np.arange(1, values.shape[2] + 1)[:, None], state + np.exp(step)
    upper, lower = (sigmoid((t + half - centre) / np.exp(width)) for half in (0.5, -0.5))
    scores = ((upper - lower) * softmax(share)).sum(3, keepdims=True) * (t <= length)
    return [(scores * values).sum(2, keepdims=True), centre][: len(node.output_shapes)]


def reshaped(layer, x, node, **_):
    return x.reshape(len(x), *node.output_shapes[0])


ARITHMETIC = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "matmul")},
    **{name: getattr(np, name) for name in ("negative", "sqrt", "sin", "cos", "tan")},
    "cast": np.copy,
    "log_softmax": log_softmax,
}


def ensemble_dense(layer, x, weights, **_):
    matrices = weights["weight"]
    if matrices.ndim == 2:
        matrices = np.hsplit(matrices, layer.members or 1)
    members = len(matrices)
    biases = weights.get("bias", np.zeros(members * layer.unit)).reshape(members, -1)
    own_inputs = (x[:, member % x.shape[1]] for member in range(members))
    parts = zip(own_inputs, matrices, biases, strict=True)
    return np.stack([rows @ matrix + bias for rows, matrix, bias in parts], 1)


def number_embedding(layer, x, weights, **_):
    frequencies = np.geomspace(layer.min_frequency, layer.max_frequency, layer.waves)
    parts = [x]
    for number, matrix in enumerate(weights["weight"]):
        turns = x[..., number, None] * frequencies + np.arange(layer.waves) / 4
        parts.append(np.sin(2 * np.pi * turns) / np.sqrt(frequencies) @ matrix)
    return np.concatenate(parts, -1)


FORWARD = {
    "ensemble_dense": ensemble_dense,
    "ensemble_mean": lambda layer, x, **_: x.mean(1, keepdims=True),
    "feature_scale": lambda layer, x, weights, **_: x * weights["scale"],
    "number_embedding": number_embedding,
    "smooth_clip": lambda layer, x, **_: x / np.sqrt(1 + (x / layer.limit) ** 2),
    "input": input_layer,
    "fully_connected": fully_connected,
    "rescale": lambda layer, x, **_: x * layer.scale + layer.offset,
    "conv1d": convolution,
    "conv2d": convolution,
    "conv2dtranspose": conv2dtranspose,
    "upsample2d": upsample2d,
    "layer_normalization": layer_normalization,
    "attention": attention,
    "multi_head_attention": multi_head_attention,
    "mol_attention": mol_attention,
    "gather": lambda layer, x, index, **_: np.take_along_axis(x, index.astype(int), layer.axis),
    "positional_encoding": positional_encoding,
    "positional_embedding": lambda layer, x, weights, **_: x + weights["positions"][: x.shape[2]],
    "sequence_pooling": sequence_pooling,
    "rms_normalization": lambda layer, x, weights, **_: rms_normalized(
        x, weights["gamma"], layer.epsilon
    ),
    **dict.fromkeys(("rnn", "gru", "lstm"), recurrent),
    **dict.fromkeys(
        ("rnncell", "grucell", "lstmcell"),
        lambda layer, *inputs, weights, **_: cell(layer, weights, *inputs),
    ),
    **{name: lambda layer, *inputs, f=f, **_: f(*inputs) for name, f in ARITHMETIC.items()},
    "pow": lambda layer, x, **_: x**layer.exponent,
    "embedding": lambda layer, x, weights, **_: weights["Embedding"][x[:, :, 0].astype(int)],
    "weight": lambda layer, weights, batch, **_: np.broadcast_to(
        weights["weight"], (batch, *layer.dim)
    ),
    "reduce_sum": lambda layer, x, **_: x.sum(layer.axis, keepdims=True),
    "reduce_mean": lambda layer, x, **_: x.mean(layer.axis, keepdims=True),
    "permute": lambda layer, x, **_: x.transpose(0, *layer.direction),
    "slice": sliced,
    "pad": pad,
    "resize": resize,
    "clip": lambda layer, x, **_: np.clip(x, layer.min, layer.max),
    "leaky_relu": lambda layer, x, **_: np.where(x >= 0, x, layer.slope * x),
    "split": lambda layer, x, node, **_: np.split(x, node.settled["split_number"], layer.axis),
    "identity": lambda layer, *inputs, **_: list(inputs),
    "channel_shuffle": lambda layer, x, **_: np.stack(
        np.split(x, layer.split_number, 1), 2
    ).reshape(x.shape),
    "preprocess_l2norm": lambda layer, x, **_: (
        x / (np.sqrt((x * x).sum((1, 2, 3), keepdims=True)) + layer.epsilon)
    ),
    "kld": lambda layer, x, **_: x,
    "kld_softmax": lambda layer, x, **_: softmax(x),
    "log_mel": log_mel,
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
    "kld": lambda x, t: np.sum(t * np.log(t / x)) / len(x),
    "kld_softmax": lambda x, t: np.sum(t * (np.log(t) - log_softmax(x))) / len(x),
    "mse": lambda x, t: np.mean((x - t) ** 2),
    "cross_sigmoid": lambda x, t: np.mean(np.logaddexp(0, x) - x * t),
    "cross_softmax": lambda x, t: -np.sum(t * log_softmax(x)) / len(x),
}


def run_graph(graph, weights, inputs, labels=(), training=False):
    """The loss and the outputs. Only the wiring is taken from the graph."""
    given, values, loss = iter(inputs), {}, 0.0
    sources = {node: [next(given) for _ in node.input_shapes] for node in graph.inputs}
    targets = dict(zip(graph.losses, labels, strict=False))
    for node in graph.nodes.values():
        arguments = sources.get(node) or [values[name][index] for name, index in node.inputs]
        own = {name: weights[weight.name] for name, weight in node.weights.items()}
        context = {"weights": own, "training": training, "node": node, "batch": len(inputs[0])}
        if node.keys.distribute and node not in graph.losses:
            rows = np.split(*arguments, arguments[0].shape[2], 2)
            result = np.concatenate(
                [FORWARD[node.layer.type](node.layer, x, **context) for x in rows], 2
            )
        else:
            result = FORWARD[node.layer.type](node.layer, *arguments, **context)
        values[node.name] = result if isinstance(result, list) else [result]
        assert [y.shape[1:] for y in values[node.name]] == list(node.output_shapes), node.name
        if node in targets:
            smoothing = getattr(node.layer, "label_smoothing", 0)
            target, uniform = targets[node], 1 / 2
            if "sigmoid" not in node.layer.type:  # a row of zeros is not scored
                uniform = target.any(-1, keepdims=True) / target.shape[3]
            term = LOSSES[node.layer.type](*arguments, target + smoothing * (uniform - target))
            if getattr(node.layer, "loss_reduction", "") == "token_mean":
                term *= len(target) / max(target.any(-1).sum(), 1)
            loss += term
    loss += sum(
        w.regularizer / 2 * np.sum(weights[w.name] ** 2) for w in graph.weights if w.is_trained
    )
    return loss, [values[name][index] for name, index in graph.outputs]


def warped(picture, matrix):
    """Pixel (column, row) is read at matrix @ (column, row, 1), by a tent over every pixel."""
    _, height, width = picture.shape
    rows, columns = np.mgrid[:height, :width]
    places = np.tensordot(matrix, [columns, rows, np.ones_like(rows)], 1)
    across, down = (
        np.maximum(1 - abs(place.clip(0, size - 1)[..., None] - np.arange(size)), 0)
        for place, size in zip(places, (width, height), strict=True)
    )
    return np.einsum("cij,hwi,hwj->chw", picture, down, across, optimize=True)
