"""Each of nntcli's layers as a PyTorch user would write it, on B:C:H:W tensors."""

from functools import partial, reduce

import torch
from torch import nn
from torch.nn import functional as F

from nntcli.layers.padding import slides

ACTIVATIONS = {
    "none": lambda x: x,
    "softmax": partial(torch.softmax, dim=3),
    "swish": F.silu,
    "relu6": F.relu6,
    "hard_sigmoid": F.hardsigmoid,
    "hard_swish": F.hardswish,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    **{name: getattr(torch, name) for name in ("relu", "sigmoid", "tanh")},
    **{
        name: getattr(F, name) for name in ("leaky_relu", "gelu", "softplus", "elu", "selu", "mish")
    },
}
FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "divide", "matmul")},
    **{name: getattr(torch, name) for name in ("negative", "sqrt", "sin", "cos", "tan")},
    "log_softmax": partial(torch.log_softmax, dim=3),
    "addition": lambda *terms: reduce(torch.add, terms),
}
LOSSES = {
    "mse": F.mse_loss,
    "cross_sigmoid": F.binary_cross_entropy_with_logits,
    "cross_softmax": lambda x, label: F.cross_entropy(x.flatten(0, 2), label.flatten(0, 2)),
    "kld": lambda x, label: F.kl_div(x.log(), label, reduction="batchmean"),
}
CELLS = {"rnncell": nn.RNNCell, "grucell": nn.GRUCell, "lstmcell": nn.LSTMCell}


def torch_layer(node, modules):
    """A function of the node's inputs. Its weights are added to `modules`."""
    keys, kind = node.layer, node.layer.type
    (channels, height, width), out = node.input_shapes[0], node.output_shapes[0]

    def keep(module):
        modules.append(module.requires_grad_(node.keys.trainable))
        return module.train(node.keys.trainable)

    match kind:
        case "input" | "multiout" | "identity" | "cast":
            return lambda x: [x] * len(node.output_shapes)
        case "activation":
            return ACTIVATIONS[keys.activation]
        case "flatten" | "reshape":
            return lambda x: x.reshape(-1, *out)
        case "fully_connected":
            linear = keep(nn.Linear(width, keys.unit))
            return lambda x: linear(x.flatten(0, 2)).view(-1, *out)
        case "conv1d" | "conv2d":
            down, across = keys.slides(node.input_shapes[0])
            return _convolution(keys, channels, down, across, keep)
        case "conv2dtranspose":
            return keep(nn.ConvTranspose2d(channels, keys.filters, keys.kernel_size, keys.stride))
        case "pooling2d" if keys.pooling.startswith("global"):
            return nn.AdaptiveAvgPool2d(1) if "average" in keys.pooling else nn.AdaptiveMaxPool2d(1)
        case "pooling2d":
            down, _ = slides((height, width), keys.pool_size, node.settled["stride"], keys.padding)
            return (nn.MaxPool2d if keys.pooling == "max" else nn.AvgPool2d)(down.taps, down.stride)
        case "upsample2d":
            return nn.Upsample(scale_factor=keys.kernel_size, mode=keys.upsample)
        case "batch_normalization":
            return keep(nn.BatchNorm2d(channels, keys.epsilon))
        case "layer_normalization":
            return keep(nn.LayerNorm(width, keys.epsilon))
        case "dropout":
            return nn.Dropout(keys.dropout_rate)
        case "embedding":
            table = keep(nn.Embedding(keys.in_dim, keys.out_dim))
            return lambda x: table(x[:, 0].long())
        case "rnn" | "gru" | "lstm":
            recurrent = keep(getattr(nn, kind.upper())(width, keys.unit, batch_first=True))
            return lambda x: recurrent(x.squeeze(1))[0][:, None, -out.height :]
        case "rnncell" | "grucell" | "lstmcell" | "zoneout_lstmcell":
            return _cell(keep(CELLS[kind.removeprefix("zoneout_")](width, keys.unit)), keys)
        case "attention":
            scale = None if keys.scaled_dot_product else 1
            return lambda q, v: F.scaled_dot_product_attention(
                q, v, v, is_causal=keys.causal_mask, scale=scale
            )
        case "multi_head_attention":
            attend = keep(nn.MultiheadAttention(width, keys.num_heads, batch_first=True))

            def attention(*inputs):
                # PyTorch is faster when query, key and value are the same object.
                rows = {id(x): x.squeeze(1) for x in inputs}
                return attend(*(rows[id(x)] for x in inputs), need_weights=False)[0].unsqueeze(1)

            return attention
        case "mol_attention":
            return _mol_attention(
                keep(
                    nn.Sequential(
                        nn.Linear(width, keys.unit), nn.Tanh(), nn.Linear(keys.unit, 3 * keys.mol_k)
                    )
                )
            )
        case "positional_encoding":
            return partial(torch.add, torch.rand(height, width))
        case "concat":
            return lambda *parts: torch.cat(parts, node.settled["axis"])
        case "split":
            return lambda x: [part.contiguous() for part in x.chunk(keys.split_number, keys.axis)]
        case "slice":
            return lambda x: x.narrow(
                keys.axis, keys.start_index - 1, out[keys.axis - 1]
            ).contiguous()
        case "permute":
            return lambda x: x.permute(0, *keys.direction).contiguous()
        case "channel_shuffle":
            return lambda x: x.unflatten(1, (keys.split_number, -1)).transpose(1, 2).flatten(1, 2)
        case "gather":
            return lambda x, index: x.gather(keys.axis, index.long())
        case "reduce_sum" | "reduce_mean":
            return partial(
                getattr(torch, kind.removeprefix("reduce_")), dim=keys.axis, keepdim=True
            )
        case "pow":
            return lambda x: x**keys.exponent
        case "preprocess_l2norm":
            return partial(F.normalize, dim=3)
        case "preprocess_flip":
            return lambda x: reduce(
                lambda x, axis: torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(axis), x),
                (2, 3),
                x,
            )
        case "preprocess_translate":
            return partial(_translate, keys.random_translate)
        case "centroid_knn":
            means = torch.rand(keys.num_class, channels * height * width)
            return lambda x: -torch.cdist(x.flatten(1), means)
    return FUNCTIONS[kind]


def _convolution(keys, channels, down, across, keep):
    # Conv2d pads both sides alike, so any other padding takes a step of its own.
    is_symmetric = all(slide.overhang[1] <= slide.padding for slide in (down, across))
    conv = nn.Conv2d(
        channels,
        keys.filters,
        kernel_size=(down.taps, across.taps),
        stride=(down.stride, across.stride),
        padding=(down.padding, across.padding) if is_symmetric else 0,
        dilation=(down.dilation, across.dilation),
        groups=keys.groups,
        bias=not keys.disable_bias,
    )
    keep(conv)
    return conv if is_symmetric else lambda x: conv(F.pad(x, across.overhang + down.overhang))


def _cell(cell, keys):
    def step(x, *states):
        old = [state.flatten(1) for state in states]
        new = cell(x.flatten(1), old if len(old) > 1 else old[0])
        if rate := getattr(keys, "hidden_state_zoneout_rate", 0):
            return [torch.where(torch.rand_like(old[0]) < rate, old[0], new[0]), new[1]]
        return list(new) if len(old) > 1 else new

    return step


def _mol_attention(project):
    def attend(query, values, state):
        step, width, share = project(query).chunk(3, 3)
        places = torch.arange(1, values.shape[2] + 1)[:, None] - state - step.exp()
        spread = width.exp()
        masses = torch.sigmoid((places + 0.5) / spread) - torch.sigmoid((places - 0.5) / spread)
        return (masses * share.softmax(3)).sum(3, keepdim=True).transpose(2, 3) @ values

    return attend


def _translate(most, x):
    moves = torch.cat(
        [torch.eye(2).expand(len(x), 2, 2), (torch.rand(len(x), 2, 1) * 4 - 2) * most], 2
    )
    return F.grid_sample(x, F.affine_grid(moves, x.shape, False), "nearest", "reflection", False)
