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


def random_model(seed, dropout_rate=0, **sections):
    random = Random(seed)
    shape = random.choice(["1:6:5", "3:7:6", "9:4:4", "1:1:12"])
    layers = [{"name": "n0", "type": "input", "input_shape": shape, "normalization": seed % 5 == 0}]
    length = random.randint(4, 11)
    while len(layers) < length:
        propose, counts = random.choice(PROPOSALS)
        names = [layer["name"] for layer in layers]
        sources = [random.choice(names[-2:]), *random.choices(names, k=random.choice(counts) - 1)]
        layer = {
            "name": f"n{len(layers)}",
            "input_layers": random.sample(sources, len(sources)),
            "activation": random.choice(["none", "none", "relu", "sigmoid", "tanh"]),
            "trainable": random.random() > 0.15,
            **propose(random),
        }
        if layer["type"] == "dropout":
            layer["dropout_rate"] = dropout_rate
        if _is_small_and_valid([*layers, layer]):
            layers.append(layer)

    loss = random.choice(["mse", "cross"])
    used = {source for layer in layers for source in layer.get("input_layers", ())}
    for end in [layer["name"] for layer in layers if layer["name"] not in used]:
        head = {"type": "fully_connected", "unit": 3, "input_layers": end}
        layers.append(head | {"activation": random.choice(["softmax", "sigmoid"])})
    return model_text(layers, model={"loss": loss}, **sections)


def _is_small_and_valid(layers):
    try:
        nodes = build(model_text(layers)).graph.nodes.values()
    except InputError:
        return False
    return all(shape.size <= 1500 for node in nodes for shape in node.output_shapes)
