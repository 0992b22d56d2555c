"""The benchmarks' models. Each is the number of batches in an epoch, and a model file as a dict."""

from itertools import count

NAMES = (f"n{number}" for number in count())


def model(shape, layers, batch, batches, loss="cross"):
    optimizer = {"type": "adam"} if loss == "cross" else {"type": "sgd", "learning_rate": 1e-5}
    return batches, {
        "model": {"loss": loss, "batch_size": batch},
        "optimizer": optimizer,
        "layers": [{"type": "input", "input_shape": shape}, *layers],
    }


def layer(kind, **keys):
    return {"type": kind, "name": next(NAMES), **keys}


def conv(filters, kernel=3, stride=1, **keys):
    return layer(
        "conv2d",
        filters=filters,
        kernel_size=kernel,
        stride=stride,
        **{"padding": kernel // 2, **keys},
    )


def normed(filters, kernel=3, stride=1, activation="relu", **keys):
    """A convolution and its batch norm."""
    return [
        conv(filters, kernel, stride, disable_bias=True, **keys),
        layer("batch_normalization", activation=activation),
    ]


def pool(kind="max"):
    return layer("pooling2d", pooling=kind, pool_size=2)


def dense(*units, activation="relu"):
    return [layer("fully_connected", unit=unit, activation=activation) for unit in units]


def head(classes, *hidden):
    return [layer("flatten"), *dense(*hidden), *dense(classes, activation="softmax")]


def resnet(widths, classes, blocks=2, frozen_stages=0):
    layers, width = normed(widths[0]), widths[0]
    for stage, wanted in enumerate(widths):
        if frozen_stages and stage == frozen_stages:
            for each in layers:
                each["trainable"] = False
        for _ in range(blocks):
            skip, stride = layers[-1]["name"], 1 if wanted == width else 2
            layers += normed(wanted, 3, stride) + normed(wanted, activation="none")
            main, width = layers[-1]["name"], wanted
            if stride > 1:
                layers += normed(wanted, 1, 2, "none", input_layers=skip)
                skip = layers[-1]["name"]
            layers.append(layer("addition", input_layers=[main, skip], activation="relu"))
    return [*layers, pool("global_average"), *head(classes)]


def vgg(stages, classes, *hidden, kernel=3):
    layers = []
    for width, repeats in stages:
        layers += [*(conv(width, kernel, activation="relu") for _ in range(repeats)), pool()]
    return layers + head(classes, *hidden)


def separable(widths, kernel=3, group=1):
    """As in MobileNet: a convolution in groups of `group` channels, and then a 1x1 one."""
    layers, width = normed(widths[0]), widths[0]
    for wanted in widths[1:]:
        layers += normed(width, kernel, 1 if wanted == width else 2, groups=width // group)
        layers += normed(wanted, 1)
        width = wanted
    return [*layers, pool("global_average"), *head(10)]


def transformer(vocabulary, width, heads, blocks):
    layers = [layer("embedding", in_dim=vocabulary, out_dim=width)]
    for _ in range(blocks):
        source, norm = layers[-1]["name"], layer("layer_normalization", axis=3)
        attend = layer("multi_head_attention", input_layers=[norm["name"]] * 3, num_heads=heads)
        mixed = layer("addition", input_layers=[attend["name"], source])
        layers += [norm, attend, mixed, layer("layer_normalization", axis=3)]
        layers += dense(4 * width, activation="gelu") + dense(width, activation="none")
        layers.append(layer("addition", input_layers=[layers[-1]["name"], mixed["name"]]))
    return [*layers, layer("reduce_mean", axis=2), *head(4)]


def lenet():
    stages = [(conv(n, 5, padding=0, activation="sigmoid"), pool("average")) for n in (6, 12)]
    return [*stages[0], *stages[1], *head(10)]


RESNET, VGG = (64, 128, 256, 512), ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))

MAIN = {
    "lenet": model("1:28:28", lenet(), 32, 100),
    "mlp": model(784, head(10, 256, 128), 64, 200),
    "cnn": model("1:28:28", [*normed(32), pool(), *normed(64), pool(), *head(10, 128)], 64, 12),
    "lstm": model("64:32", [layer("lstm", unit=128), *head(10)], 32, 12),
    "transformer": model(64, transformer(2000, 128, 4, 2), 16, 12),
    "thin_conv": model(
        "3:224:224", [conv(3, 3, 2, padding="same") for _ in range(3)], 64, 3, "mse"
    ),
    "wide_linear": model(150528, dense(300, activation="none"), 64, 3, "mse"),
    "big_mlp": model(784, dense(4096, 2048, 100, activation="none"), 2048, 1, "mse"),
    "resnet18_finetune": model("3:32:32", resnet(RESNET, 10, frozen_stages=3), 16, 3),
    "vgg16": model("3:32:32", vgg(VGG, 100, 256, 256), 32, 2),
    "resnet18": model("3:32:32", resnet(RESNET, 100), 32, 2),
}

# Channel counts, kernel sizes, batches and lengths that are not multiples of any tile size.
ODD = {
    "resnet_20_40_72": model("3:30:30", resnet((20, 40, 72), 10), 50, 3),
    "resnet_batch_1": model("3:45:45", resnet((40, 72, 136), 10), 1, 30),
    "five_by_five": model("3:36:36", vgg(((20, 1), (40, 2), (72, 1)), 10, 100, kernel=5), 50, 3),
    "pointwise_batch_3": model(
        "20:28:28", [*normed(72, 1), *normed(40, 1), *normed(72, 1), pool(), *head(7)], 3, 40
    ),
    "depthwise": model("3:48:48", separable((20, 40, 40, 72, 72, 136)), 50, 3),
    "mlp_batch_1": model(300, head(7, 500, 200), 1, 300),
    "mlp_batch_50": model(1000, head(30, 700, 350), 50, 40),
    "lstm_batch_3": model("150:20", [layer("lstm", unit=72), *head(5)], 3, 20),
    "lstm_stacked": model(
        "23:40",
        [layer("lstm", unit=200, return_sequences=True), layer("lstm", unit=100), *head(5)],
        50,
        10,
    ),
    "transformer_long": model(400, transformer(500, 72, 3, 2), 3, 6),
    "transformer_short": model(13, transformer(5000, 200, 5, 3), 50, 5),
    "resnet_batch_3": model("1:61:61", resnet((24, 56, 104, 184), 21, blocks=1), 3, 20),
    "five_by_five_batch_1": model("3:70:50", vgg(((40, 2), (72, 1)), 13, kernel=5), 1, 30),
    "depthwise_batch_3": model("3:96:96", separable((24, 72, 72, 120, 200, 200)), 3, 20),
    "pointwise_batch_50": model(
        "40:19:19", [*normed(20, 1), *normed(136, 1), pool("global_average"), *head(3)], 50, 6
    ),
    "gru_batch_50": model("37:11", [layer("gru", unit=90), *head(4)], 50, 10),
    "lstm_batch_1": model("85:40", [layer("lstm", unit=136), *head(9)], 1, 30),
    "transformer_batch_1": model(111, transformer(900, 120, 6, 2), 1, 20),
    "transformer_900": model(900, transformer(700, 80, 4, 1), 3, 4),
    "mlp_batch_3": model(1300, head(12, 420, 420, 90), 3, 100),
    "rnn_batch_50": model("71:20", [layer("rnn", unit=150), *head(6)], 50, 10),
    "lstm_batch_50": model("90:13", [layer("lstm", unit=72), *head(3)], 50, 8),
    "gru_batch_3": model("210:40", [layer("gru", unit=110), *head(8)], 3, 12),
    "vgg_batch_3": model("3:52:44", vgg(((20, 2), (40, 2), (72, 2)), 17, 150), 3, 20),
    "separable_batch_1": model("3:120:90", separable((20, 40, 72, 72, 104)), 1, 30),
    "groups_of_4": model("3:40:40", separable((20, 40, 40, 72, 72), group=4), 3, 20),
    "depthwise_5x5": model("3:34:34", separable((20, 40, 40, 72, 72), kernel=5), 50, 3),
    "few_channels": model("1:50:50", vgg(((6, 1), (10, 1), (20, 1)), 11, 72, kernel=5), 50, 6),
}

MODELS = MAIN | ODD


def chosen(names):
    """The models' names, with `main` and `odd` replaced by their members."""
    sets = {"main": MAIN, "odd": ODD}
    return [name for each in names or ["main"] for name in sets.get(each, [each])]


def for_inference(name, batch):
    """The model at another batch size. It gets four epochs' samples, but 8 to 400 batches."""
    batches, description = MODELS[name]
    batches = min(max(4 * batches * description["model"]["batch_size"] // batch, 8), 400)
    return batches, description | {"model": description["model"] | {"batch_size": batch}}
