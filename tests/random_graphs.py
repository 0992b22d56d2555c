"""Seeded random models, grown one layer at a time from any earlier layers."""

from random import Random

from nntcli.errors import InputError
from tests.harness import build, model_text


def _conv2d(random):
    return {
        "type": "conv2d",
        "filters": random.choice([1, 2, 3, 9, 17]),
        "kernel_size": [random.randint(1, 3), random.randint(1, 3)],
        "stride": [random.choice([1, 1, 2]), random.choice([1, 1, 3])],
        "dilation": random.choice([1, 1, 2]),
        "padding": random.choice(["valid", "same", "same", "1", "0,2,1,0"]),
        **_weight_keys(random),
    }


def _weight_keys(random):
    return {
        "disable_bias": random.random() < 0.2,
        "weight_regularizer": random.choice(["none", "none", "l2norm"]),
        "weight_regularizer_constant": 0.05,
    }


def _pooling2d(random):
    return {
        "type": "pooling2d",
        "pooling": random.choice(
            ["max", "max", "average", "average", "global_max", "global_average"]
        ),
        "pool_size": random.randint(2, 3),
        "stride": random.randint(1, 2),
        "padding": random.choice(["valid", "same"]),
    }


# Each proposal, with the numbers of inputs that it may get.
PROPOSALS = [
    (_conv2d, [1]),
    (_conv2d, [1]),
    (_pooling2d, [1]),
    (
        lambda r: {"type": "fully_connected", "unit": r.choice([1, 4, 5, 18]), **_weight_keys(r)},
        [1],
    ),
    (
        lambda r: {"type": "batch_normalization", "axis": r.choice([1, 1, 2, 3]), "epsilon": 0.1},
        [1],
    ),
    (lambda r: {"type": "activation", "activation": r.choice(["relu", "tanh", "softmax"])}, [1]),
    (lambda r: {"type": "dropout", "dropout_rate": 0}, [1]),
    (lambda r: {"type": "flatten", "start_dimension": r.randint(1, 2)}, [1]),
    (lambda r: {"type": "reshape", "target_shape": r.choice(["2:-1:1", "1:3:-1", "-1:2:2"])}, [1]),
    (lambda r: {"type": "addition"}, [2, 2, 3]),
    (lambda r: {"type": "concat", "axis": r.randint(1, 3)}, [2, 3]),
]


def _recurrence(random, *kinds):
    kind = random.choice(kinds)
    keys = {
        "unit": random.choice([1, 5, 16]),
        "integrate_bias": random.random() < 0.4,
        "hidden_state_activation": random.choice(["tanh", "tanh", "sigmoid", "swish"]),
        **_weight_keys(random),
    }
    keys |= {"reset_after": random.random() < 0.5} if "gru" in kind else {}
    keys |= {"bidirectional": random.random() < 0.4} if kind == "lstm" else {}
    keys |= {} if "cell" in kind else {"return_sequences": random.random() < 0.7}
    return {"type": kind, **keys}


def _attention(random):
    return {
        "type": "multi_head_attention",
        "num_heads": random.randint(1, 3),
        "projected_key_dim": random.randint(1, 4),
        "causal_mask": random.random() < 0.4,
        "return_attention_weight": random.choice(["none", "before"]),
        "average_attention_weight": random.random() < 0.5,
    }


def _with(kind, **choices):
    """Proposes one of the kinds, with one of each key's choices."""
    options = {"type": kind.split(), **choices}
    return lambda random: {key: random.choice(values) for key, values in options.items()}


AXES = [1, 2, 3]
SMOOTH = [
    "swish",
    "gelu",
    "tanh_gelu",
    "sigmoid_gelu",
    "softplus",
    "elu",
    "selu",
    "mish",
    "leaky_relu",
]

MORE_PROPOSALS = [
    (_with("activation", activation=SMOOTH), [1]),
    (_with("add subtract multiply matmul"), [2]),
    (_with("sin cos negative cast preprocess_l2norm"), [1]),
    (_with("pow", exponent=[2, 3]), [1]),
    (_with("reduce_sum reduce_mean", axis=AXES), [1]),
    (_with("split", axis=AXES, split_number=[2, 3]), [1]),
    (_with("slice", axis=AXES, start_index=[1, 2], end_index=[3, 4]), [1]),
    (_with("permute", direction=["1,3,2", "2,1,3", "3,1,2", "2,3,1"]), [1]),
    (_with("identity"), [2]),
    (_with("channel_shuffle", split_number=[3]), [1]),
    (_with("upsample2d", upsample=["nearest", "bilinear"], kernel_size=["2,3", "1,2"]), [1]),
    (_with("layer_normalization", axis=["3", "3", "1", "2,3", "3,1"], epsilon=[0.1]), [1]),
    (_with("conv2d", filters=[3, 9], groups=[3, 9], kernel_size=[3], padding=["same"]), [1]),
    (
        _with(
            "conv1d", filters=[4], kernel_size=[2, 3], dilation=[1, 2], padding=["causal", "2,1"]
        ),
        [1],
    ),
    (
        _with(
            "conv2dtranspose",
            filters=[1, 3],
            kernel_size=[1, 3],
            stride=[1, 2],
            padding=[0, "same"],
        ),
        [1],
    ),
    (_with("fully_connected", unit=[5], lora_rank=[2], lora_alpha=[3]), [1]),
    (_with("fully_connected", unit=[5], weight_prefix=["twin"], trainable=[True]), [1]),
    (_with("fully_connected", unit=[5], distribute=[True]), [1]),
    (_with("positional_encoding", max_timestep=[99]), [1]),
    (_with("attention", causal_mask=[True, False], scaled_dot_product=[True, False]), [2, 3]),
    (_attention, [3, 3, 4]),
    (lambda random: _recurrence(random, "rnn", "gru", "lstm"), [1]),
    (lambda random: _recurrence(random, "rnn", "gru", "lstm"), [1]),
    (lambda random: _recurrence(random, "rnncell", "grucell", "lstmcell"), [2, 3]),
]


def random_model(seed, dropout_rate=0, **sections):
    """Odd seeds draw from every kind of layer, and even ones from those of a convnet."""
    random = Random(seed)
    shape = random.choice(["1:6:5", "3:7:6", "9:4:4", "1:1:12", *["1:4:5", "1:1:5"] * (seed % 2)])
    layers = [{"name": "n0", "type": "input", "input_shape": shape, "normalization": seed % 5 == 0}]
    outputs, length = ["n0"], random.randint(4, 11)
    while len(layers) < length:
        propose, counts = random.choice(PROPOSALS + MORE_PROPOSALS * (seed % 2))
        for _ in range(5):  # so that choosy layers appear as often as the others
            sources = [
                random.choice(outputs[-2:]),
                *random.choices(outputs, k=random.choice(counts) - 1),
            ]
            layer = {
                "name": f"n{len(layers)}",
                "input_layers": random.sample(sources, len(sources)),
                "activation": random.choice(["none", "none", "none", "relu", "sigmoid", "tanh"]),
                "trainable": random.random() > 0.15,
                **propose(random),
            }
            layer |= {"dropout_rate": dropout_rate} if layer["type"] in ("dropout", "gru") else {}
            if count := _count_outputs([*layers, layer]):
                layers.append(layer)
                outputs += [f"{layer['name']}({n})" for n in range(count)]
                break

    loss = random.choice(["mse", "cross", *["kld"] * (seed % 2)])
    used = {source.split("(")[0] for layer in layers for source in layer.get("input_layers", ())}
    for end in [layer["name"] for layer in layers if layer["name"] not in used]:
        head = {"type": "fully_connected", "unit": 3, "input_layers": end}
        layers.append(head | {"activation": random.choice(["softmax", "sigmoid"])})
    smoothing = random.choice([0, 0.1]) * (loss == "cross")
    return model_text(layers, model={"loss": loss, "label_smoothing": smoothing}, **sections)


def _count_outputs(layers):
    """Of the last layer; none if the model is invalid or large."""
    try:
        graph = build(model_text(layers)).graph
    except InputError:
        return 0
    is_small = all(
        shape.size <= 1500 for node in graph.nodes.values() for shape in node.output_shapes
    )
    return is_small * len(graph.ending_at(layers[-1]["name"]).outputs)
