"""An unknown name gets the hint that was meant, and never a misleading one."""

import pytest

from nntcli.config.backbone import BackboneKeys
from nntcli.config.data_sets import DataKeys
from nntcli.config.foreign_names import FOREIGN_NAMES
from nntcli.config.optimizers import OPTIMIZERS, SCHEDULES, Constant
from nntcli.config.source import SUGGESTED_SECTIONS
from nntcli.config.spec import ModelKeys
from nntcli.graph.node import CommonKeys
from nntcli.layers.layer import LAYER_TYPES
from nntcli.wording import closest, nearest
from tests.config.messages import BASE, FLATTEN, PICTURE, POOL, refusal
from tests.harness import dense, model_text

pytestmark = pytest.mark.usefixtures("backbone")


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
        (dense("a", 1, lr_scale=2), "'learning_rate_factor'."),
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
