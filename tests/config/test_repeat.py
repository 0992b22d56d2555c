"""Blocks that are written in place, and repeated."""

from pathlib import Path

import pytest

from nntcli.config.load import load_spec
from nntcli.config.overrides import parse_override
from nntcli.errors import InputError
from nntcli.exchange.description import COMMENT, Description, describe
from nntcli.exchange.model_files import YAML_WIDTH, ini_text, yaml_text
from nntcli.graph.checks import create_nodes
from nntcli.graph.network import compile_graph
from nntcli.training.model import Model
from nntcli.training.start import fresh_layers_of
from tests.harness import dense, model_text, source

RESIDUAL = [
    {"name": "x", "type": "input"},
    dense("up", 4),
    {"name": "out", "type": "addition", "input_layers": ["x", "up"]},
]
BLOCK = {"name": "block", "repeat": 12, "layers": RESIDUAL}
STAGES = {"name": "stage", "repeat": 2, "layers": [BLOCK | {"repeat": 2}, dense("mix", 4)]}


def spec_of(*layers, settings=()):
    text = model_text([source(4), *layers, dense("head", 2)], model={"loss": "mse"})
    return load_spec(Path("model.yaml"), map(parse_override, settings), text=text)


def wiring(spec):
    return {name: list(map(str, node.inputs)) for name, node in compile_graph(spec).nodes.items()}


def weights(spec, is_trained=True):
    """The names of the layers that own a weight."""
    owned = (each for each in compile_graph(spec).weights if each.is_trained == is_trained)
    return {weight.name.partition(":")[0] for weight in owned}


@pytest.mark.parametrize("is_in_place", [True, False])
def test_repeats_are_blocks_in_a_row_with_weights_of_their_own(folder, is_in_place):
    Path("residual.yaml").write_text(model_text(RESIDUAL))
    Path("model.yaml").touch()
    from_file = {"backbone": "residual.yaml", "scope": True}
    repeated = BLOCK if is_in_place else {"name": "block", "repeat": 12} | from_file
    written_out = [{"name": f"block{number}"} | from_file for number in range(12)]
    expected = spec_of(*written_out, {"name": "block", "type": "identity"})
    assert wiring(spec_of(repeated)) == wiring(expected)
    assert weights(spec_of(repeated)) == {"head", *(f"block{number}/up" for number in range(12))}


def test_every_repeat_reads_the_same_further_inputs():
    inner = [
        {"name": "x", "type": "input"},
        {"name": "memory", "type": "input"},
        {"name": "sum", "type": "addition", "input_layers": ["x", "memory"]},
    ]
    block = {"name": "block", "repeat": 2, "layers": inner, "input_layers": ["first", "in"]}
    layers = {layer.name: layer for layer in spec_of(dense("first", 4), block).layers}
    ports = "block0/x", "block0/memory", "block1/x", "block1/memory"
    read = [layers[port].entries["input_layers"].text for port in ports]
    assert read == ["first", "in", "block0", "in"]


def test_repeats_share_their_weights_with_those_of_another_block():
    twin = BLOCK | {"name": "twin", "repeat": 2, "shared_from": "block"}
    assert weights(spec_of(BLOCK | {"repeat": 2}, twin)) == {"block0/up", "block1/up", "head"}


@pytest.mark.parametrize(
    ("setting", "frozen"),
    [
        ("stage.trainable=false", "0/block0/up 0/block1/up 0/mix 1/block0/up 1/block1/up 1/mix"),
        ("stage1.trainable=false", "1/block0/up 1/block1/up 1/mix"),
        ("stage/mix.trainable=false", "0/mix 1/mix"),
        ("stage/block1.trainable=false", "0/block1/up 1/block1/up"),
        ("stage0/block/up.trainable=false", "0/block0/up 0/block1/up"),
        ("model.freeze_before=stage", ""),
        ("model.freeze_before=stage/mix", "0/block0/up 0/block1/up"),
        ("model.freeze_before=stage1/block1", "0/block0/up 0/block1/up 0/mix 1/block0/up"),
    ],
)
def test_a_name_without_a_number_means_every_repeat(setting, frozen):
    spec = spec_of(STAGES, settings=[setting])
    assert weights(spec, is_trained=False) == {f"stage{name}" for name in frozen.split()}


def test_the_hint_for_a_misspelt_name_means_every_repeat_too():
    with pytest.raises(InputError, match="Did you mean 'block/up'"):
        spec_of(BLOCK, settings=["block.up.unit=3"])


def test_one_repeat_is_not_taken_for_another():
    spec = spec_of(BLOCK, settings=["block1.trainable=false", "model.fresh=block1,head"])
    assert weights(spec, is_trained=False) == {"block1/up"}
    assert [name for name, _ in spec.model.fresh] == ["block1", "head"]


def test_a_fresh_block_is_all_of_its_repeats():
    model = Model(spec_of(STAGES, settings=["model.fresh=stage/block"]), None, 1)
    expected = ["stage0/block0", "stage0/block1", "stage1/block0", "stage1/block1"]
    assert fresh_layers_of(model, has_weights=True) == expected


@pytest.mark.parametrize("suffix", [".yaml", ".ini"])
def test_a_written_out_model_means_the_same(folder, suffix):
    names = "model.freeze_before=stage/mix", "model.fresh=stage/mix"
    adapters = "model.lora_rank=2", "model.lora_targets=stage/block1/up"
    spec = spec_of(STAGES, settings=[*names, *adapters, "model.pretrained=base.safetensors"])
    description, path = describe(spec), Path(f"flat{suffix}")
    if suffix == ".ini":
        path.write_text(ini_text(description, Path(), print))
    else:
        path.write_text(yaml_text(description, Path()))
    flat = load_spec(path)
    assert wiring(flat) == wiring(spec)
    assert weights(flat) == weights(spec) == {"stage0/mix", "stage1/mix", "stage1/block1/up"}
    assert [name for name, _ in flat.model.fresh] == ["stage0/mix", "stage1/mix"]


def test_a_described_block_is_written_in_place():
    long_keys = {"weight_initializer": "xavier_uniform", "bias_initializer": "ones"}
    up = {"type": "fully_connected", "unit": 4, **long_keys, COMMENT: "a note: " + "word " * 30}
    block = {"repeat": 2, "layers": {"x": {"type": "input"}, "up": up}}
    layers = {"in": {"type": "input", "input_shape": 4}, "block": block}
    text = yaml_text(Description({}, layers), Path())
    assert max(map(len, text.splitlines())) <= YAML_WIDTH
    assert "      # a note: word" in text
    assert weights(load_spec(Path("model.yaml"), text=text)) == {"block0/up", "block1/up"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("repeat: 0; layers: [{type: flatten}]", r"yaml:4: .b. '0' is not a valid repeat"),
        ("repeat: 999999999; layers: [{type: flatten}]", r"yaml:4: .* at most 10,000 layers"),
        (
            "repeat: 200; layers: [{repeat: 200, layers: [{type: flatten}]}]",
            r"yaml:4: .* at most 10,000 layers",
        ),
        ("repeat: 2; layers: []", r"yaml:3: .b. has no layers"),
        ("repeat: 2; layers: flatten", r"^model.yaml:5: 'layers' must be a list[^\n]*$"),
        ("repeat: 2; type: flatten", r"yaml:4: .* 'repeat'.*block"),
        ("repeats: 2; layers: [{type: flatten}]", r"yaml:4: .*'repeats'.*'repeat'"),
        ("backbone: b.yaml; layers: [{type: flatten}]", r"yaml:4: .* both 'backbone' and 'layers'"),
        ("repeat: 9; layers:;   - {type: flaten}", r"^model.yaml:6: [^\n]*'flatten'[^\n]*$"),
        ("repeat: 11; layers: [{type: flatten}]", r"yaml:4: .* would be named 'b10'"),
    ],
)
def test_a_mistake_is_reported_once_with_its_line(lines, message):
    keys = "".join(f"    {line}\n" for line in lines.split("; "))
    text = f"layers:\n  - {{name: b10, type: input, input_shape: 4}}\n  - name: b\n{keys}"
    with pytest.raises(InputError, match=message):
        compile_graph(load_spec(Path("model.yaml"), text=text, check_layers=create_nodes))
