"""A `shared_from` that matches no other layer is refused in YAML, and accepted in INI."""

from pathlib import Path

import pytest

from nntcli.config.load import load_spec
from nntcli.exchange.description import describe
from nntcli.exchange.model_files import ini_text, yaml_text
from tests.config.messages import load, refusal
from tests.harness import dense, model_text, source

pytestmark = pytest.mark.usefixtures("backbone")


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
