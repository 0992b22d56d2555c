import pytest

from nntcli.config.load import load_spec
from nntcli.config.overrides import parse_override
from nntcli.errors import InputError
from tests.harness import ROOT, build

INI = """[Model]
loss = cross
batch_size = 4

[in]
type = input
input_shape = 2:6:6

[conv]
type = conv2d
filters = 3
kernel_size = 3,2
flatten = true

[out]
type = fully_connected
unit = 5
activation = softmax
"""

YAML = """model: {loss: cross, batch_size: 4}
layers:
  - {name: in, type: input, input_shape: 2:6:6}
  - name: conv
    type: conv2d
    filters: 3
    kernel_size: [3, 2]
    flatten: yes
  - {name: out, type: fully_connected, unit: 5, activation: softmax}
"""


def summary(model):
    nodes = model.graph.nodes.values()
    keys = [
        node.layer.values() | node.settled | {"weight_regularizer_constant": 0} for node in nodes
    ]
    wiring = [(node.name, node.inputs, node.output_shapes) for node in nodes]
    return keys, wiring, model.spec.model.values(), model.spec.schedule.values()


def refusal(text, *settings, **options):
    with pytest.raises(InputError) as caught:
        build(text, *settings, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + INI,
        INI.replace("\n", "\r\n"),
        INI.upper(),
        INI.replace("[conv]", "  [ conv ] # first").replace("= 3\n", '= "3" ; three\n'),
        INI.replace("3,2", "[3, 2]").replace("unit = 5\n", "unit = 0.5e1 | "),
        INI.replace("3,2", "3, \\\n  2").replace("2:6:6", "9:2:6:6"),
        INI.replace("filters = 3\n", "") + "[conv]\nfilters = 3",
    ],
)
def test_ways_to_write_one_ini(text):
    assert summary(build(text, suffix=".ini")) == summary(build(YAML))


@pytest.mark.parametrize(
    "text",
    [
        YAML.replace("  ", "\xa0\xa0").replace("filters: ", "filters:\xa0"),
        YAML.replace("batch_size: 4", "batch_size: 4, save_path: null, patience: null"),
        YAML + "optimizer:\n",
    ],
)
def test_ways_to_write_one_yaml(text):
    assert summary(build(text)) == summary(build(YAML))


def test_a_name_is_the_same_however_its_accents_are_encoded():
    text = YAML.replace("name: conv", "name: cafe\u0301")
    model = build(text.replace("unit: 5", "unit: 5, input_layers: caf\u00e9"))
    assert model.graph.weights[0].name == "caf\u00e9:filter"


def test_the_two_example_files_are_one_model():
    ini, yaml = (ROOT / "configs" / f"fashion.{suffix}" for suffix in ("ini", "yaml"))
    assert summary(build(ini.read_text(), suffix=".ini")) == summary(build(yaml.read_text()))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filters", "filter", "model.ini:11: [conv] unknown key 'filter'. Did you mean 'filters'?"),
        (
            "conv2d",
            "conv2",
            "model.ini:10: [conv] unknown layer type 'conv2'. Did you mean 'conv2d'?",
        ),
        (
            "softmax",
            "softmx",
            "model.ini:18: [out] 'softmx' is not a valid activation. Did you mean",
        ),
        ("= 5", "= 2.5", "model.ini:17: [out] '2.5' is not a valid unit. Give a whole number"),
        ("= 5", "= -1", "'-1' is not a valid unit"),
        ("= 5", "= nan", "'nan' is not a valid unit"),
        ("unit = 5", "", "model.ini:15: [out] needs 'unit'"),
        ("unit = 5", "unit: 5", "model.ini:17: cannot understand 'unit: 5'"),
        (
            "unit = 5",
            "unit=5\ninput_layers=con",
            ":18: [out] there is no layer 'con'. Did you mean 'conv'?",
        ),
        (
            "flatten = true",
            "input_layers = out",
            ":13: [conv] is part of a cycle: conv -> out -> conv",
        ),
        ("3,2", "7,2", "model.ini:12: [conv] the kernel is larger than the padded input 2:6:6"),
        ("input_shape = 2:6:6", "", "model.ini:5: [in] is an input of the model, so it needs"),
        (
            "unit = 5",
            "unit = 1",
            "model.ini:18: [out] softmax works along W, and over the one value",
        ),
        (
            "activation = softmax",
            "",
            "model.ini:15: [out] is an output of the model, and `loss = cross`",
        ),
        (
            "softmax\n",
            "softmax\n[loss]\ntype=cross_softmax",
            ":20: [loss] cross_softmax applies softmax",
        ),
        (
            "[Model]",
            "[Modle]",
            "model.ini:1: [modle] is neither a layer nor a special section. Did",
        ),
        ("unit = 5", "unit = 2e9", "[out] needs a tensor of 120,000,000,000 values"),
        ("unit = 5", "unit=5\ninput_layers=in,conv", "has 2 inputs, but fully_connected takes 1"),
        ("unit = 5", "unit=5\ninput_layers=conv(1)", ":18: [out] 'conv' has no output 1"),
        (
            "unit = 5",
            "unit=5\ninput_layers=conv\ninput_shape=7",
            ":19: [out] receives 1:1:60, not 1:1:7",
        ),
        (
            "[out]",
            "[sum]\ntype=addition\ninput_layers=in,conv\n[out]",
            ":17: [sum] cannot add the shapes",
        ),
        (
            "[out]",
            "[all]\ntype=concat\ninput_layers=in,conv\n[out]",
            "[all] cannot join the shapes",
        ),
        ("[out]", "[r]\ntype=reshape\ntarget_shape=7:-1\n[out]", ":17: [r] cannot reshape 1:1:60"),
        ("[out]", "[p]\ntype=pooling2d\npooling=max\n[out]", "[p] max pooling needs 'pool_size'"),
    ],
)
def test_a_mistake_is_refused_with_its_line(old, new, message):
    assert message in refusal(INI.replace(old, new), suffix=".ini")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filters", "filter", "model.yaml:6: [conv] unknown key 'filter'"),
        ("layers:", "---\nlayers:", "model.yaml:2: a second YAML document starts here"),
        (YAML, "- {type: input}", "Put the line `layers:` before it"),
        ("layers", "layer", "model.yaml:2: unknown section 'layer'. Did you mean 'layers'?"),
        ("    filters", "\tfilters", "model.yaml:6: not valid YAML"),
        ("flatten: yes", "filters: 4", "model.yaml:8: 'filters' is given twice"),
        ("name: out", "name: conv", "model.yaml:9: the name 'conv' is taken"),
        ("filters: 3", "filters: !!python/name:os.getcwd ''", "model.yaml:6: the tag"),
        ("[3, 2]", "&self [*self]", "model.yaml:7: expected a value or a list of values"),
        ("[3, 2]", "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("2:6:6", "2:6:6, standardization: true", "Give `mean` and `std`"),
        ("flatten: yes", "weight_regularizer: l2norm", "needs 'weight_regularizer_constant'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_yaml_mistake_is_refused_with_its_line(old, new, message):
    assert message in refusal(YAML.replace(old, new))


def test_yaml_in_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "model.yaml").write_text(f"# Café\n{YAML}", encoding="latin-1")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_spec(path)


def test_yaml_aliases_cannot_blow_up():
    levels = [f"- &l{n + 1} {{<<: [{', '.join([f'*l{n}'] * 9)}]}}" for n in range(12)]
    assert "aliases expand" in refusal("\n".join(["layers:", "- &l0 {type: input}", *levels]))


def test_ini_keeps_nntrainers_defaults_and_yaml_has_the_usual_ones():
    layers = {
        "in": {"type": "input", "input_shape": "2:6:6"},
        "pool": {"type": "pooling2d", "pooling": "max", "pool_size": "2"},
        "norm": {"type": "batch_normalization"},
        "join": {"type": "concat", "input_layers": "norm,pool"},
    }
    ini = "\n".join(
        f"[{n}]\n" + "\n".join(map("=".join, keys.items())) for n, keys in layers.items()
    )
    yaml = str({"layers": [{"name": name, **keys} for name, keys in layers.items()]})
    for model, expected in [
        (build(ini, suffix=".ini"), (1, 0.99, (2, 5, 10))),
        (build(yaml), (32, 0.9, (4, 3, 3))),
    ]:
        nodes, batch_size = model.graph.nodes, model.spec.model.batch_size
        assert (batch_size, nodes["norm"].layer.momentum, *nodes["join"].output_shapes) == expected


def test_overrides():
    model = build(YAML, "conv.filters=7", "Optimizer.type=sgd", "conv.flatten=", "model.epochs=3")
    assert model.graph.nodes["out"].output_shapes == ((7, 4, 5),)
    assert (model.optimizer.name, model.spec.model.epochs) == ("sgd", 3)
    assert "--set con.filters=7: the model has no section 'con'. Did" in refusal(
        YAML, "con.filters=7"
    )
    assert "--set conv.filters=x: [conv] 'x' is not a valid" in refusal(YAML, "conv.filters=x")
    assert "expected SECTION.KEY=VALUE" in refusal(YAML, "epochs=3")


@pytest.mark.parametrize(
    ("sections", "settings", "rate"),
    [
        ("", [], 1e-3),
        ("[Optimizer]\ntype=sgd", [], 1e-4),
        ("[Optimizer]\nlearning_rate=1.25e-7", [], 1.25e-7),
        ("[Model]\noptimizer=sgd\nlearning_rate=0.5", [], 0.5),
        ("[Optimizer]\nlearning_rate=1\n[LearningRateScheduler]\nlearning_rate=2", [], 2),
        ("[LearningRateScheduler]\nlearning_rate=2", ["optimizer.learning_rate=3"], 3),
    ],
)
def test_where_the_learning_rate_comes_from(sections, settings, rate):
    assert build(INI + sections, *settings, suffix=".ini").spec.schedule.learning_rate == rate


def test_paths_start_at_the_model_or_at_the_current_folder(folder):
    (folder / "sub").mkdir()
    path = folder / "sub" / "model.ini"
    path.write_text(INI + "[train_set]\npath = my [data].dat\n[DataSet]\nValidData = v.dat")
    data = load_spec(path, [parse_override("test_set.path=t.dat")]).data
    assert {name: spec.keys.path.absolute() for name, spec in data.items()} == {
        "train_set": folder / "sub" / "my [data].dat",
        "valid_set": folder / "sub" / "v.dat",
        "test_set": folder / "t.dat",
    }


def test_backbones_are_spliced_and_cannot_include_themselves(folder):
    (folder / "block.ini").write_text("[fc]\ntype=fully_connected\nunit=2")
    path = folder / "model.ini"
    path.write_text("[a]\nbackbone=block.ini\ntrainable=false\n[b]\nbackbone=block.ini")
    layers = load_spec(path, [parse_override("fc0.unit=9")]).layers
    assert [(s.name, s.entries["unit"].text, s.entries["trainable"].text) for s in layers] == [
        ("fc", "2", "false"),
        ("fc0", "9", "true"),
    ]
    (folder / "block.ini").write_text("[again]\nbackbone=model.ini")
    with pytest.raises(InputError, match=r"block.ini:2: .* includes itself"):
        load_spec(path)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("128MiB", 2**27),
        ("1.5GB", 15 * 10**8),
        ("128 mb", 128 * 10**6),
        ("2G", 2**31),
        ("512Mi", 2**29),
        ("99", 99),
    ],
)
def test_sizes(text, size):
    assert build(YAML, f"model.memory_budget={text}").spec.model.memory_budget == size


@pytest.mark.parametrize("text", ["0", "-5MiB", "lots", "1,5GB", "12 MiBs", "1..2G"])
def test_bad_sizes(text):
    with pytest.raises(InputError, match="a size such as 128MiB"):
        build(YAML, f"model.memory_budget={text}")
