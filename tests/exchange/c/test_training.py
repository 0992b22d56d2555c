"""A C program must train and predict as nntcli does, bit for bit."""

import re
from pathlib import Path

import numpy as np
import pytest

from nntcli import Network
from nntcli.errors import InputError
from nntcli.executable.status import Status
from nntcli.ops.loss import UNSCORED
from nntcli.training.jobs import Job
from nntcli.training.model import Model
from tests.exchange.c.library import (
    Library,
    check_model,
    check_predictions,
    check_training,
    tensors_of,
    train_as_the_command,
    write_records,
)
from tests.exchange.c.programs import drive, export_object, link, needs
from tests.harness import dense, model_text, nntcli, report, source
from tests.layers.test_plug_ins import installed  # noqa: F401 - it is a fixture

pytestmark = needs("cc")

CLASSIFIER = [
    source(4),
    dense("hidden", 40),
    {"name": "norm", "type": "batch_normalization", "activation": "relu"},
    {"type": "dropout", "dropout_rate": 0.1},
    dense("out", 3, activation="softmax"),
]
REGRESSOR = [source(4), dense("hidden", 40, activation="tanh"), dense("out", 2)]
CONVNET = [
    source("3:9:8"),
    {"type": "preprocess_flip"},
    {"type": "preprocess_translate", "random_translate": 0.3},
    {"name": "conv", "type": "conv2d", "filters": 17, "kernel_size": 3, "padding": "same"},
    {"type": "batch_normalization", "activation": "relu"},
    {"name": "next", "type": "conv2d", "filters": 5, "kernel_size": 2, "flatten": True},
    dense("out", 3, activation="softmax"),
]
SEGMENTER = [source("2:5:4"), {"name": "out", "type": "conv2d", "filters": 3, "kernel_size": 2}]
TWO_HEADS = [
    source(4, "a"),
    source("2:1:3", "b"),
    dense("flat", 2, "b", flatten=True),
    {"name": "both", "type": "concat", "input_layers": "a,flat"},
    dense("left", 3, "both", activation="softmax"),
    dense("right", 3, "both", activation="softmax"),
]
TAGGER = [
    source(7),
    {"name": "table", "type": "embedding", "in_dim": 11, "out_dim": 8},
    {"type": "lstm", "unit": 5, "return_sequences": True, "dropout_rate": 0.2},
    dense("out", 4, activation="softmax"),
]
MIXED = [
    source(3),
    {"name": "index", "type": "slice", "axis": 3, "start_index": 1, "end_index": 2},
    {"name": "table", "type": "embedding", "in_dim": 5, "out_dim": 3},
    {"type": "addition", "input_layers": "table,in"},
    dense("out", 2),
]
UNROLLED = [
    source("1:3:4"),
    {
        "name": "loop",
        "layers": [
            source(4, "x"),
            source(5, "h"),
            {"name": "cell", "type": "grucell", "unit": 5, "input_layers": "x,h"},
        ],
        "input_layers": "in",
        "unroll_for": 3,
        "input_is_sequence": "x",
        "recurrent_input": "h",
        "recurrent_output": "cell",
    },
    dense("out", 2),
]
PASSING_ON = [
    source(4),
    dense("a", 4),
    {"name": "same", "type": "identity", "input_layers": "a"},
    {"name": "again", "type": "identity", "input_layers": "a"},
    {"name": "copy", "type": "identity", "input_layers": "in"},
]
SHARING = [source(4), dense("a", 4, weight_decay=0.1), dense("b", 4, shared_from="a")]
REGULARIZED = [source(4), dense("a", 4, weight_regularizer="l2norm", weight_regularizer_constant=1)]
LORA = {"lora_rank": 2, "lora_targets": "hidden"}


def case(layers, **sections):
    return layers, sections


def schedule(kind, **keys):
    return case(
        REGRESSOR, optimizer={"type": "adam"}, learning_rate_scheduler={"type": kind, **keys}
    )


def typed(layers, types, **keys):
    return case(layers, model={"model_tensor_type": types, **keys})


CASES = {
    "sgd": case(REGRESSOR, optimizer={"type": "sgd", "learning_rate": 0.1}),
    "momentum": case(REGRESSOR, optimizer={"type": "sgd", "learning_rate": 0.1, "momentum": 0.9}),
    "torch's adam": case(REGRESSOR, optimizer={"torch_ref": True}),
    "adamw": case(CLASSIFIER, optimizer={"type": "adamw", "weight_decay": 0.1}),
    "averaging": case(CLASSIFIER, optimizer={"average_decay": 0.9}),
    "exponential": schedule("exponential", learning_rate=0.1, decay_rate=0.5, decay_steps=2),
    "steps": schedule("step", learning_rate=[0.1, 0.01, 0.03], iteration=[1, 3]),
    "linear": schedule("linear", max_learning_rate=0.1, warmup_steps=2),
    "cosine": schedule("cosine", max_learning_rate=0.1, warmup_ratio=0.4),
    "restarts": schedule("cosine", max_learning_rate=0.1, decay_steps=2),
    "clipping": case(CLASSIFIER, model={"clip_grad_by_norm": 0.01}),
    "smoothing": case(CLASSIFIER, model={"label_smoothing": 0.1}),
    "class weights": case(CLASSIFIER, model={"class_weight": "balanced"}),
    "regularizer": case(REGULARIZED),
    "shared weights": case(SHARING),
    "one sample": case(REGRESSOR, model={"batch_size": 1}),
    "no reuse": case(CONVNET, model={"memory_optimization": False}),
    "scaled channels": case(CONVNET, train_set={"scale": 3, "mean": [1, 2, 3], "std": [3, 2, 1]}),
    "augmented": case(CONVNET, model={"augment": True}, train_set={"standardize": True}),
    "standardized": case(REGRESSOR, train_set={"standardize": True}),
    "standardized channels": case(SEGMENTER, train_set={"standardize": True}),
    "two labels": case(TWO_HEADS, train_set={"scale": 0.5}),
    "reordered": case(TWO_HEADS, model={"input_layers": "b,a", "label_layers": "right,left"}),
    "shared label": case(TWO_HEADS, model={"label_layers": "right"}),
    "indices": case(TAGGER),
    "mean over tokens": case(TAGGER, model={"loss_reduction": "token_mean"}),
    "indices among numbers": case(MIXED),
    "unrolled": case(UNROLLED),
    "outputs that are alike": case(PASSING_ON),
    "frozen": case(CONVNET, model={"freeze_before": "next"}),
    "cached features": case(
        CLASSIFIER[:3] + CLASSIFIER[4:], model={"freeze_before": "out", "cache_features": True}
    ),
    "lora": case(CLASSIFIER, model=LORA),
}
ROUNDED = {
    "bfloat16": typed(CONVNET, "BF16-BF16"),
    "frozen bfloat16": typed(CLASSIFIER, "BF16-BF16", **LORA),
    "float16": typed(CLASSIFIER, "FP16-FP16", loss_scale=2**30),
    "qint8": typed(CONVNET, "QINT8-FP32", freeze_before="out"),
    "q4_0": typed(CLASSIFIER, "Q4_0-FP32", **LORA),
    "quantized table": typed(TAGGER, "Q4_0-FP32", freeze_before="out"),
}


def write_model(layers, model=None, train_set=None, **sections):
    loss = "cross" if layers[-1].get("activation") == "softmax" else "mse"
    model = {"loss": loss, "batch_size": 6, "epochs": 2, **(model or {})}
    train_set = {"path": "train.dat", **(train_set or {})}
    Path("model.yaml").write_text(model_text(layers, model=model, train_set=train_set, **sections))


@pytest.mark.parametrize(("layers", "sections"), CASES.values(), ids=CASES)
def test_a_model_gives_the_bits_of_nntcli(folder, random, layers, sections):
    write_model(layers, **sections)
    check_model(*write_records(random, 18), seed=5)


def test_a_program_gives_the_bits_of_the_command(folder, random):
    write_model(CLASSIFIER, train_set={"scale": 0.1})
    write_records(random, 18)
    export_object()
    link()
    drive("open net.safetensors 2 train train.dat 6 save device.safetensors")
    nntcli("train", "model.yaml", "--no-shuffle")
    assert tensors_of("device.safetensors") == tensors_of("model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "sections"), ROUNDED.values(), ids=ROUNDED)
def test_low_precision(folder, random, layers, sections):
    """`infer` also rounds the trained weights, which an object that trains them cannot do."""
    write_model(layers, **sections)
    inputs, labels = write_records(random, 18)
    export_object()
    with Library() as net:
        check_training(net, inputs, labels)
        (while_training,) = net.predict(inputs)
    check_going_on(inputs, labels)
    export_object(weights="device.safetensors", mode="infer")
    with Library() as net:
        check_predictions(net, inputs, "device.safetensors")
        np.testing.assert_allclose(while_training, net.predict(inputs)[0], atol=2**-7)


@pytest.mark.parametrize("layers", [CLASSIFIER, TAGGER], ids=["samples", "positions"])
@pytest.mark.parametrize(
    "keys", [{"label_smoothing": 0.1, "class_weight": "balanced"}, {"loss_reduction": "token_mean"}]
)
def test_one_hot_labels_give_the_bits_of_class_numbers(folder, random, layers, keys):
    write_model(layers, keys, {"path": "train.npz"})
    (x,), (y,) = write_records(random, 18)
    rows = y.reshape(18, -1, layers[-1]["unit"])
    rows[3::5, -1] = 0
    np.savez("train.npz", x=x, y=np.where(rows.any(-1), rows.argmax(-1), UNSCORED))
    check_model([x], [y])
    with Library() as net:
        net.train([x], [y / 2], status=Status.OUT_OF_RANGE)


def check_going_on(inputs, labels):
    """Two epochs must give device.safetensors, also if the model is closed after each batch."""
    with Library() as net:
        for start in [0, 6, 12] * 2:
            net.train(*([array[start : start + 6] for array in each] for each in (inputs, labels)))
            net.save("going_on.safetensors")
            net.open("going_on.safetensors", threads=1 + start // 6)
    assert tensors_of("going_on.safetensors") == tensors_of("device.safetensors")


def test_training_goes_on_from_a_save_of_the_device_or_of_nntcli(folder, random):
    rates = {"type": "cosine", "max_learning_rate": 0.1, "decay_steps": 5}
    write_model(CONVNET, train_set={"standardize": True}, learning_rate_scheduler=rates)
    inputs, labels = write_records(random, 18)
    check_model(inputs, labels)
    check_going_on(inputs, labels)
    write_model(CONVNET, {"epochs": 1}, {"standardize": True}, learning_rate_scheduler=rates)
    train_as_the_command()
    with Library("trained.safetensors") as net:
        net.train(inputs, labels)
        net.save("going_on.safetensors")
    assert tensors_of("going_on.safetensors") == tensors_of("device.safetensors")


@pytest.mark.parametrize("fresh", [{}, {"fresh": "out"}, {"cache_features": True}])
def test_fine_tuning_starts_as_a_run_does(folder, random, fresh):
    layers = [*CLASSIFIER[:3], CLASSIFIER[-1]]
    write_model(layers, train_set={"scale": 0.5})
    inputs, labels = write_records(random, 18)
    train_as_the_command()
    Path("trained.safetensors").rename("base.safetensors")
    keys = {"pretrained": "base.safetensors", "freeze_before": "out", **fresh}
    write_model(layers, keys, {"scale": 2})
    check_model(inputs, labels)


def test_statistics_leave_out_the_validation_set(folder, random):
    write_model(REGRESSOR, {"validation_split": 0.25, "split": "tail"}, {"standardize": True})
    (x,), (y,) = write_records(random, 24)
    check_model([x[:18]], [y[:18]])


def test_an_export_of_trained_weights_starts_a_new_run(folder, random):
    write_model(CLASSIFIER, LORA)
    inputs, labels = write_records(random, 18)
    train_as_the_command()
    Path("trained.safetensors").rename("old.safetensors")
    check_model(inputs, labels, weights="old.safetensors")


def test_merged_adapters_predict_as_the_merged_model(folder, random):
    write_model(CLASSIFIER, LORA, optimizer={"learning_rate": 0.1})
    inputs, labels = write_records(random, 18)
    check_model(inputs, labels)
    export_object(weights="device.safetensors", lora="merge")
    with Library() as net, Network("model.yaml", "device.safetensors", threads=1) as adapted:
        assert "net_train(" not in net.header
        expected = adapted.predict(*inputs).reshape(18, 3)
        np.testing.assert_allclose(net.predict(inputs)[0], expected, atol=1e-5)
        write_model(CLASSIFIER)
        check_predictions(net, inputs, "net.safetensors")


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_a_network_exports_its_own_weights(folder, random, mode):
    write_model(REGRESSOR, train_set={"standardize": True})
    (x,), (y,) = write_records(random, 18)
    with Network("model.yaml", threads=1) as network:
        network.fit(100 + x, 50 * y)
        network.export("net.o", mode=mode)
        expected = np.float32(network.predict(100 + x)).reshape(18, 2)
    with Library() as net:
        assert ("net_train(" in net.header) == (mode == "train")
        np.testing.assert_array_equal(net.predict([100 + x])[0], expected)


def test_any_number_of_samples_is_predicted(folder, random):
    write_model(TWO_HEADS, {"batch_size": 20})
    inputs, _ = write_records(random, 1003)
    export_object()
    with Library() as net:
        assert [each.shape for each in net.predict([x[:0] for x in inputs])] == [(0, 3), (0, 3)]
        for samples in (2, 5, 20, 39, 1003):
            check_predictions(net, [x[:samples] for x in inputs], "net.safetensors")


def test_a_mask_may_hold_negative_infinity(folder, random):
    attention = {"type": "multi_head_attention", "num_heads": 1, "input_layers": "in,in,in,mask"}
    write_model([source("5:4"), source("5:5", "mask"), attention])
    (x, mask), (y,) = write_records(random, 12)
    mask[:, 1::5] = -np.inf
    np.hstack([x, mask, y]).tofile("train.dat")
    check_model([x, mask], [y])
    with Library() as net:
        net.predict([x, -mask], status=Status.NOT_FINITE)


@pytest.mark.parametrize(
    ("layers", "array", "value", "status"),
    [
        (CLASSIFIER, 0, np.nan, Status.NOT_FINITE),
        (CLASSIFIER, 1, 0.5, Status.OUT_OF_RANGE),  # the label no longer adds up to 1
        (REGRESSOR, 1, 1e30, Status.DIVERGED),
        (TAGGER, 0, 11, Status.OUT_OF_RANGE),
        (TAGGER, 0, 1e30, Status.OUT_OF_RANGE),
        (MIXED, 0, 5, Status.OUT_OF_RANGE),
        (MIXED, 0, -1, Status.OUT_OF_RANGE),
        (MIXED, 0, 1e30, Status.OUT_OF_RANGE),
    ],
)
def test_a_refused_batch_changes_nothing(folder, random, layers, array, value, status):
    write_model(layers)
    inputs, labels = write_records(random, 6)
    bad = [inputs[0].copy(), labels[0].copy()]
    bad[array][-1, 0] = value
    export_object()
    with Library() as net:
        net.train(bad[:1], bad[1:], status=status)
        check_training(net, inputs, labels)


@pytest.mark.parametrize("head", [dense("out", 2), CLASSIFIER[-1]], ids=["mse", "cross"])
def test_a_huge_input_is_refused_before_it_overflows_the_optimizer(folder, random, head):
    write_model(
        [source(4), dense("hidden", 40, activation="relu"), head], optimizer={"type": "adam"}
    )
    (x,), (y,) = write_records(random, 6)
    export_object()
    with Library() as net:
        for exponent in range(39):
            x[:, 0] = 10.0**exponent
            net.open("net.safetensors")
            assert net.status_of_step([x], [y]) in (Status.OK, Status.DIVERGED)
            net.save("device.safetensors")  # which would refuse an infinite moment


@pytest.mark.slow
def test_the_commands_take_the_files_of_an_object(folder, random):
    write_model(REGRESSOR, train_set={"standardize": True}, test_set={"path": "train.dat"})
    inputs, labels = write_records(random, 18)
    np.save("x.npy", inputs[0])
    nntcli("export", "--output", "net.o")
    with Library() as net:
        for weights in ("net.safetensors", "device.safetensors"):
            nntcli("infer", "--weights", weights, "--input", "x.npy", "--output", "y.npy")
            (predicted,) = net.predict(inputs)
            np.testing.assert_array_equal(predicted, np.float32(np.load("y.npy")).reshape(18, 2))
            scores = report("eval", "--weights", weights)
            assert scores["mae"] == pytest.approx(abs(predicted - labels[0]).mean(), rel=1e-5)
            net.train(inputs, labels)
            net.save("device.safetensors")
    nntcli("train", "--weights", "device.safetensors")


@pytest.mark.parametrize("layers", [TAGGER, TWO_HEADS, MIXED], ids=["tagger", "heads", "mixed"])
def test_a_split_batch(folder, random, monkeypatch, layers):
    """A budget would not split these models, so the size of a piece is forced on both sides."""
    job_step, model_step = Job.step, Model.step
    monkeypatch.setattr(Job, "step", lambda job, _=0: job_step(job, 4))
    monkeypatch.setattr(Model, "step", lambda *given: model_step(*given[:3], min(given[2], 4)))
    write_model(layers, {"batch_size": 9})
    inputs, labels = write_records(random, 18)
    export_object()
    with Library() as net:
        bad = [array[:9].copy() for array in inputs]
        bad[0][-1, 0] = np.nan if layers is TWO_HEADS else 11
        net.train(
            bad, labels, status=Status.NOT_FINITE if layers is TWO_HEADS else Status.OUT_OF_RANGE
        )
        check_training(net, inputs, labels)
        split = net.predict(inputs)
    monkeypatch.setattr(Job, "step", job_step)
    monkeypatch.setattr(Model, "step", model_step)
    export_object(weights="device.safetensors")
    with Library() as net:
        np.testing.assert_allclose(split, net.predict(inputs), atol=1e-6)


@pytest.mark.slow
def test_the_smallest_budget_splits_the_batch(folder, random):
    wide = {"type": "conv2d", "filters": 64, "kernel_size": 1, "activation": "relu"}
    narrow = {"type": "conv2d", "filters": 1, "kernel_size": 1, "flatten": True}
    layers = [source("3:32:32"), wide, wide, narrow, dense("out", 3, activation="softmax")]
    write_model(layers, {"batch_size": 32}, optimizer={"type": "sgd", "learning_rate": 0.01})
    inputs, labels = write_records(random, 64)
    with pytest.raises(InputError, match="cannot be met") as refusal:
        export_object("model.yaml", "model.memory_budget=1MiB")
    smallest = int(re.search(r"that can is (\d+)MiB", str(refusal.value))[1])
    assert smallest < 8  # which one layer's outputs take for the whole batch
    results = []
    for settings in ([], [f"model.memory_budget={smallest}MiB"]):
        export_object("model.yaml", *settings)
        with Library() as net:
            results.append([*net.train(inputs, labels), *net.predict(inputs)[0].flat])
    np.testing.assert_allclose(*results, rtol=1e-4)


@pytest.mark.slow
def test_a_layer_from_another_package(installed):  # noqa: F811 - it is a fixture
    x, y = installed
    nntcli("export", "--set", "model.batch_size=7", "--output", "net.o")
    nntcli("train", "--set", "model.batch_size=7", "--no-shuffle")
    with Library() as net:
        net.train([x], [y])
        net.save("device.safetensors")
    assert tensors_of("device.safetensors") == tensors_of("model.safetensors")
