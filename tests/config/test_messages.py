"""Messages about a model file name the true cause, and all of its mistakes at once."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from nntcli.config.backbone import BackboneKeys
from nntcli.config.data_sets import DataKeys
from nntcli.config.foreign_names import FOREIGN_NAMES
from nntcli.config.load import load_spec
from nntcli.config.optimizers import OPTIMIZERS, SCHEDULES, Constant
from nntcli.config.overrides import parse_override
from nntcli.config.source import SUGGESTED_SECTIONS
from nntcli.config.spec import ModelKeys
from nntcli.errors import InputError
from nntcli.exchange.description import describe
from nntcli.exchange.model_files import ini_text, yaml_text
from nntcli.graph.checks import create_nodes
from nntcli.graph.network import compile_graph
from nntcli.graph.node import CommonKeys
from nntcli.layers.layer import LAYER_TYPES
from nntcli.wording import closest, nearest
from tests.harness import dense, model_text, nntcli, source

PICTURE = source("1:8:8")
CONV = {"name": "conv", "type": "conv2d", "filters": 4, "kernel_size": 3}
POOL = {"name": "pool", "type": "pooling2d", "pooling": "global_average"}
FLATTEN = {"name": "flat", "type": "flatten"}
HEAD = dense("out", 3, activation="softmax")
BASE = {"name": "base", "backbone": "base.yaml"}
CROSS = {"loss": "cross"}


@pytest.fixture(autouse=True)
def backbone(folder):
    layers = [source("1:8:8", "image"), CONV, POOL | {"flatten": True}, dense("fc", 5)]
    Path("base.yaml").write_text(model_text(layers))


def load(text, *settings, suffix=".yaml", notice=lambda message: None):
    (path := Path(f"m{suffix}")).write_text(text)
    spec = load_spec(path, map(parse_override, settings), notice, check_layers=create_nodes)
    return compile_graph(spec)


def refusal(text, *settings, **options):
    with pytest.raises(InputError) as caught:
        load(text, *settings, **options)
    return str(caught.value)


def places(message):
    return [line.partition(": ")[0] for line in message.splitlines()]


# Names.


def keys_of(owner):
    """The keys of a layer type or a special section, or else of all of them."""
    owners = {name: [kind, CommonKeys] for name, kind in LAYER_TYPES.items()} | {
        "model": [ModelKeys],
        "optimizer": [*OPTIMIZERS.values(), Constant],
        "learningratescheduler": list(SCHEDULES.values()),
        "train_set": [DataKeys],
        "backbone": [BackboneKeys],
    }
    kinds = owners[owner] if owner else [kind for each in owners.values() for kind in each]
    return [pair for kind in kinds for pair in kind.declared().items()]


@pytest.mark.parametrize("what", FOREIGN_NAMES)
def test_every_translation_exists(what):
    names = {
        "layer type": LAYER_TYPES,
        "optimizer": OPTIMIZERS,
        "schedule": SCHEDULES,
        "section": (*SUGGESTED_SECTIONS, "layers"),
    }
    values = {word for name, key in keys_of("") if name.endswith(what) for word in key.choices}
    for row in (row for row in FOREIGN_NAMES[what] if row.native):
        if what != "key":
            assert row.native in names.get(what, values)
        else:
            for owner in row.section.split() or row.only_in.split() or [""]:
                assert row.native in dict(keys_of(owner))
        for key, text in row.settings.items():
            if key == "type":
                assert row.native in OPTIMIZERS[text].declared()
            else:
                dict(keys_of(row.native))[key].kind.convert(text)


@pytest.mark.parametrize(
    ("layer", "hint"),
    [
        ({"type": "dense", "unit": 1}, "Use 'fully_connected'."),
        ({"type": "nn.Linear"}, "Use 'fully_connected'."),
        ({"type": "MaxPooling2D"}, "Use 'pooling2d' with `pooling: max`."),
        ({"type": "Tanh"}, "Use 'activation' with `activation: tanh`."),
        ({"type": "BatchNormalization"}, "Did you mean 'batch_normalization'?"),
        ({"type": "fuly_conected"}, "Did you mean 'fully_connected'?"),
        ({"type": "conv3d"}, "nntcli has no such layer type. `nntcli schema` lists the types."),
        ({"type": "banana"}, "'banana'. `nntcli schema` lists the types."),
        ({"typ": "flatten"}, "unknown key 'typ'. Did you mean 'type'?"),
        (dense("a", 1, activation="SiLU"), "Use 'swish'."),
        (dense("a", 1, activation="rleu"), "Did you mean 'relu'?"),
        (dense("a", 1, weight_initializer="GlorotUniform"), "Use 'xavier_uniform'."),
        (dense("a", 1, bias=False), "Use 'disable_bias'. Its meaning is the opposite."),
        (dense("a", 1, lr_scale=2), "one learning rate. 'trainable' can freeze a layer."),
        ({"type": "fully_connected", "out_features": 1}, "Use 'unit'."),
        ({"type": "embedding", "in_dim": 2, "output_dim": 1}, "Use 'out_dim'."),
        (POOL | {"kernel_size": 2}, "Use 'pool_size'."),
        (dense("a", 1, activation="hardtanh"), "type clip, with 'min' -1 and 'max' 1."),
        ({"type": "Hardtanh"}, "Use 'clip' with `min: -1` and `max: 1`."),
        ({"type": "clip", "min_val": 0}, "Use 'min'."),
        ({"type": "clip", "max_value": 6}, "Use 'max'."),
        (dense("a", 1, activation="relu", max_value=6), "Use a clip layer, with 'min' and 'max'."),
        ({"type": "leaky_relu", "negative_slope": 0.2}, "Use 'slope'."),
        ({"type": "pad", "padding": 1}, "'height' as top,bottom and 'width' as left,right."),
        ({"type": "pad", "mode": "replicate"}, "Use 'edge'."),
        ({"type": "resize", "method": "linear"}, "Use 'bilinear'."),
        ({"type": "resize", "method": "bilinear", "align_corners": True}, "false is the default."),
        (BASE | {"unit": 2}, "as in 'fc.unit'."),
        ({"backbone": "net.onnx"}, "`nntcli import`, and name the YAML file here."),
    ],
)
def test_a_layers_foreign_or_misspelt_name(layer, hint):
    (line,) = refusal(model_text([PICTURE, layer])).splitlines()
    assert line.startswith("m.yaml:3: ")
    assert line.endswith(hint)


@pytest.mark.parametrize(
    ("sections", "hint"),
    [
        ({"optimizer": {"lr": 1}}, "Use 'learning_rate'."),
        ({"model": {"lr": 1}}, "Use 'learning_rate' in the optimizer section."),
        ({"optimizer": {"weight_decay": 1}}, "with `type: adamw`."),
        ({"optimizer": {"type": "Nadam"}}, "nntcli has no such optimizer."),
        ({"model": {"loss": "CrossEntropyLoss"}}, "Use 'cross'. End the model in a softmax"),
        ({"model": {"loss": "binary_crossentropy"}}, "Use 'cross'. End the model in a sigmoid"),
        ({"model": {"loss": "mae"}}, "nntcli has no such loss."),
        ({"learning_rate_scheduler": {"type": "CosineAnnealingLR"}}, "Use 'cosine'."),
        ({"validation_data": {"path": "v.npz"}}, "Use 'valid_set'."),
        ({"train_set": {"path": "t.npz", "batch_size": 2}}, "in the model section."),
        ({"learning_rate": 1}, "Use 'learning_rate' in the optimizer section."),
        ({"optimizer": "sgd"}, "Write `{type: sgd}`."),
    ],
)
def test_a_sections_foreign_or_misplaced_name(sections, hint):
    (line,) = refusal(model_text([PICTURE], **sections)).splitlines()
    assert hint in line


@pytest.mark.parametrize(
    ("layer", "wrong"),
    [
        (dense("a", 1, activation="prelu"), "Did you mean"),
        (dense("a", 1, los_scale=1), "loss_scale"),
        (dense("a", 1, inplac=1), "inplace"),
        (FLATTEN | {"target_shap": 1}, "target_shape"),
        ({"type": "batch_normalization", "bias": False}, "Did you mean"),
        (BASE | {"preloa": 1}, "preload"),
    ],
)
def test_nothing_with_another_meaning_or_no_effect_is_suggested(layer, wrong):
    assert wrong not in refusal(model_text([PICTURE, layer]))


def test_only_misspellings_and_abbreviations_are_close():
    names = ["head", "weight_dtype", "layer2", "x", "Sepal Length", "reshape", "größe"]
    meant = {"haed": "head", "sepal_length": "Sepal Length", "resh": "reshape", "grösse": "größe"}
    assert {name: closest(name, names) for name in meant} == meant
    for name in ("weight_decay", "layer3", "y", "dense", "", "?"):
        assert closest(name, names) is None
    assert nearest("y", ["x", "z"]) == "Choose from: x, z."


# All at once.

WRONG_YAML = """layers:
  - {name: in, type: input, input_shape: 4}
  - {name: a, type: Dense, units: 3, activation: silu}
  - {name: b, type: fully_connected, unit: many, input_layers: [nobody]}
  - {name: c, type: conv2d, filters: 2, kernel_size: 3,3,3}
  - {name: d, type: addition, input_layers: [a, b, c], trainable: perhaps}
modle: {epochs: 0}
optimizer: {type: adamm, learning_rate: fast}
learning_rate_scheduler: {type: exponential, decay_rate: 0.5, decay_step: 9}
train_set: {path: t.npz, window: 0}
test_set: {pth: t.npz}
"""

WRONG_INI = """[Modle]
epochs = 3
[in]
type = input
input_shape = 4
[a]
type = MaxPool2d
strides = 2
[b]
type = fully_connected
unit: 3
input_layers = aa
[Scheduler]
type = linear
[Optimizer]
lr = 1
"""


def test_all_mistakes_are_reported_in_file_order():
    message = refusal(WRONG_YAML, "b.flatten=2", "e.unit=1")
    lines = [f"m.yaml:{n}" for n in (3, 3, 3, 4, 4, 5, 6, 7, 7, 8, 8, 9, 10, 11)]
    assert places(message)[:-2] == lines
    assert set(places(message)[-2:]) == {"--set b.flatten=2", "--set e.unit=1"}


def test_each_branchs_first_shape_mistake_is_reported():
    layers = [
        PICTURE,
        CONV | {"kernel_size": 9},
        CONV | {"name": "downstream", "kernel_size": 9},
        {"name": "other", "type": "reshape", "target_shape": "1:1:7", "input_layers": "in"},
        dense("huge", 2**30, "in"),
        {"type": "addition", "input_layers": "downstream,other,huge"},
    ]
    assert places(refusal(model_text(layers))) == ["m.yaml:3", "m.yaml:5", "m.yaml:6"]


def test_a_command_reports_the_sections_and_the_layers_together():
    Path("model.yaml").write_text(WRONG_YAML)
    lines = re.findall(r"model.yaml:(\d+)", nntcli("plan", status=2).stderr)
    assert sorted(set(map(int, lines))) == list(range(3, 12))


def test_all_mistakes_of_an_ini_are_reported():
    message = refusal(WRONG_INI, suffix=".ini")
    assert places(message) == [f"m.ini:{n}" for n in (1, 7, 8, 11, 12, 13, 16)]
    assert "Use 'pooling2d' with `pooling = max`." in message
    assert "Did you mean [learningratescheduler]?" in message


def test_several_mistakes_are_one_error_that_can_be_pickled():
    with pytest.raises(InputError) as caught:
        load(WRONG_YAML)
    assert caught.value.exit_status == 2
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_mistake_in_a_repeated_block_is_reported_once():
    Path("block.yaml").write_text(model_text([dense("a", 2, colour="red"), dense("b", 2, "lost")]))
    blocks = [{"backbone": "block.yaml", "unroll_for": 40} for _ in range(3)]
    message = refusal(model_text([source(2), *blocks, dense("z", 0)]))
    assert places(message) == ["m.yaml:6", "block.yaml:2", "block.yaml:3"]


def test_a_missing_backbone_does_not_make_its_layers_unknown():
    layers = [{"backbone": "lost.yaml"}, dense("a", 0, "inner"), {"backbone": "gone.yaml"}]
    message = refusal(model_text(layers, model={"freeze_before": "inner"}), "inner.unit=1")
    assert places(message) == ["m.yaml:2", "m.yaml:3", "m.yaml:4"]


def test_the_report_is_bounded():
    layers = [dense(f"a{n}", 0) for n in range(500)]
    *lines, last = refusal(model_text([source(2), *layers])).splitlines()
    assert places("\n".join(lines)) == [f"m.yaml:{n}" for n in range(3, 33)]
    assert last.startswith("There are more mistakes")


def test_failing_backbones_are_not_expanded_without_end():
    for depth in range(12):
        layers = [{"backbone": f"b{depth + 1}.yaml"}] * 20
        Path(f"b{depth}.yaml").write_text(model_text(layers))
    assert "b12.yaml does not exist" in refusal(model_text([{"backbone": "b0.yaml"}]))


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("- flatten", "Write `{type: flatten}`."),
        ("- {type:flatten}", "with a space after the colon."),
        ("- fully_connected: {unit: 3}", "A layer's keys cannot be nested"),
        ("- {type: flatten\n- {type: flatten}", "the bracket or quote on line 3 is closed."),
    ],
)
def test_yaml_that_is_shaped_wrongly(line, hint):
    (message,) = refusal(f"{model_text([PICTURE])}\n{line}").splitlines()
    assert hint in message


# True causes.


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([PICTURE, CONV, HEAD | {"flatten": True}], ":4: .* belongs before the first fully_conn"),
        ([PICTURE, CONV, HEAD, FLATTEN], ":5: .* belongs before the first fully_connected"),
        ([PICTURE, CONV, POOL | {"activation": "softmax"}], "flatten layer before the softmax"),
        (
            [PICTURE, CONV, dense("a", 9), dense("b", 1), {"type": "cross_softmax"}],
            r"\[a\] works on each row of 4:6:6. Put a flatten layer before it",
        ),
        (
            [
                PICTURE,
                CONV,
                source(4, "more"),
                {"type": "concat", "input_layers": "conv,more"},
                HEAD,
            ],
            r"Flatten \[conv\] first",
        ),
        ([PICTURE, FLATTEN, CONV, HEAD], r"It was flattened at \[flat\]"),
        ([source("28:28:1"), CONV, FLATTEN, HEAD], "'input_shape' should be 1:28:28"),
        ([PICTURE, CONV | {"input_shape": "1:8:8"}, HEAD], ":3: .* Remove 'input_shape'"),
        ([PICTURE, CONV, FLATTEN | {"input_layers": "in"}, HEAD], r"\[conv\] is read by no layer"),
        ([PICTURE, BASE, HEAD], r"^m.yaml:3: .* not connected to \[in\].* `input_layers: in`"),
        ([BASE], "^m.yaml:2: .* Add `activation: softmax` to the backbone"),
        ([BASE, HEAD | {"input_layers": "base"}], "That is a backbone, .* 'image' to 'fc'"),
        ([BASE, HEAD | {"input_layers": "pool"}], "A backbone is used whole"),
        ([BASE | {"scope": True}, HEAD | {"input_layers": "fc"}], "Did you mean 'base/fc'"),
    ],
)
def test_the_true_cause_is_named(layers, message):
    assert re.search(message, refusal(model_text(layers, model=CROSS)))


@pytest.mark.parametrize(
    ("shape", "layer", "result"),
    [
        ("1:9:2", CONV | {"type": "conv1d"}, (4, 1, 7)),
        ("2:1:9", {"type": "gru", "unit": 5}, (1, 1, 5)),
    ],
)
def test_the_permutation_that_is_advised_fits(shape, layer, result):
    (direction,) = re.findall(r"direction: (.*)`", refusal(model_text([source(shape), layer])))
    graph = load(model_text([source(shape), {"type": "permute", "direction": direction}, layer]))
    assert graph.shape_of(graph.outputs[0]) == result


@pytest.mark.parametrize("model", [{"loss": "mse"}, {}])
def test_an_unconnected_backbone_is_refused_whatever_the_loss(model):
    front = [PICTURE, CONV | {"name": "stem", "filters": 1, "padding": "same"}]
    assert "Add `input_layers: stem`" in refusal(model_text([*front, BASE], model=model))
    assert len(load(model_text([*front, BASE | {"input_layers": "stem"}], model=model)).inputs) == 1
    meant = model | {"input_layers": "in,image"}
    assert len(load(model_text([*front, BASE], model=meant)).inputs) == 2
    joined = {"type": "concat", "input_layers": "more,fc"}
    assert len(load(model_text([source(2, "more"), BASE, joined], model=model)).inputs) == 2


@pytest.mark.parametrize("path", ["y.npz", "named.npz", "t.csv", "t.dat"])
@pytest.mark.parametrize(
    ("branch", "name"),
    [(BASE | {"input_layers": "in"}, "the backbone that ends in [fc]"), (CONV, "[conv]")],
)
def test_labels_that_miss_an_unread_branch_name_it(path, branch, name):
    x, y = np.ones((3, 64), np.float32), np.ones((3, 1), np.float32)
    np.savez("y.npz", x=x, y=y)
    np.savez("named.npz", x=x, out=y)
    header = ",".join(f"c{number}" for number in range(65))
    np.savetxt("t.csv", np.hstack([x, y]), delimiter=",", header=header, comments="")
    np.hstack([x, y]).tofile("t.dat")
    layers = [PICTURE, branch, FLATTEN | {"input_layers": "in"}, dense("out", 1)]
    text = model_text(layers, model={"loss": "mse"}, train_set={"path": path})
    Path("model.yaml").write_text(text)
    message = nntcli("train", status=2).stderr
    assert f"No layer reads {name}" in message
    assert "flatten" not in message


def test_an_ini_may_have_a_backbone_beside_another_network():
    text = "[model]\nloss=mse\n[in]\ntype=input\ninput_shape=2\n{}[base]\nbackbone=base.yaml"
    assert len(load(text.format("[a]\ntype=fully_connected\nunit=1\n"), suffix=".ini").inputs) == 2
    assert "Add `input_layers = in`" in refusal(text.format(""), suffix=".ini")


def test_a_backbone_that_reads_another_copys_layer_gets_a_notice():
    block = [dense("a", 2), dense("b", 2), {"type": "addition", "input_layers": "a,b"}]
    Path("block.yaml").write_text(model_text(block))
    notices = []
    load(model_text([source(2), *[{"backbone": "block.yaml"}] * 2]), notice=notices.append)
    (notice,) = notices
    assert notice.startswith("m.yaml:4: the name 'a' is taken")
    assert notice.endswith("`scope: true`.")


# Sharing.


@pytest.mark.parametrize(
    ("layers", "hint"),
    [
        ([dense("second", 2, shared_from="frist")], "Did you mean 'first'?"),
        ([dense("second", 2, shared_from="other")], "write 'weight_prefix' instead."),
        ([dense("second", 2, shared_from="in")], "no other layer has 'in:weight' or 'in:bias'"),
        (
            [dense("b", 2, shared_from="first"), dense("c", 2, shared_from="b")],
            "[b] uses those of 'first', so write that.",
        ),
        (
            [
                {"name": "left", "backbone": "block.yaml", "scope": True},
                {"name": "right", "backbone": "block.yaml", "shared_from": "lfet", "unroll_for": 2},
            ],
            "Did you mean 'left'?",
        ),
        ([{"backbone": "block.yaml", "scope": True, "a.shared_from": "none"}], "m.yaml:4: "),
    ],
)
def test_sharing_with_nobody_is_refused_in_yaml(layers, hint):
    Path("block.yaml").write_text(model_text([dense("a", 2)]))
    (line,) = refusal(model_text([source(2), dense("first", 2), *layers])).splitlines()
    assert "shares its weights with nobody" in line
    assert hint in line


def test_an_ini_may_share_with_nobody_and_converts_with_the_same_weights():
    text = "[a]\ntype=fully_connected|unit=2|input_shape=2|shared_from=own\n"
    text += "[b]\ntype=dropout|shared_from=nobody"
    names = ["own:weight", "own:bias"]
    assert [weight.name for weight in load(text, suffix=".ini").weights] == names
    as_yaml = yaml_text(describe(load_spec(Path("m.ini"))), Path())
    assert [weight.name for weight in load(as_yaml).weights] == names
    assert "shared_from = own" in ini_text(describe(load_spec(Path("m.yaml"))), Path(), print)
