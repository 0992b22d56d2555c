import json
from importlib import import_module

import pytest
import yaml
from jsonschema import Draft7Validator

from nntcli.config.keys import Keys
from nntcli.config.meanings import meanings
from tests.harness import ROOT, nntcli
from tests.random_graphs import random_model


@pytest.fixture(scope="module")
def validator():
    Draft7Validator.check_schema(schema := json.loads(nntcli("schema").stdout))
    return Draft7Validator(schema)


def test_the_examples_and_random_models_are_valid(validator):
    examples = [path.read_text() for path in (ROOT / "configs").rglob("*.yaml")]
    for text in (*examples, *map(random_model, range(20))):
        validator.validate(yaml.safe_load(text))
    assert len(examples) > 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layers: [{type: fully_connected, units: 3, unit: 3}]", "'units' was unexpected"),
        ("layers: [{type: fully_connected}]", "'unit' is a required"),
        ("layers: [{type: dense}]", "'dense' is not one of"),
        ("layers: [{type: flatten, activation: rellu}]", "'rellu' is not one of"),
        ("layers: [{repeat: 2, layers: [{type: dense}]}]", "'dense' is not one of"),
        ("layers: [{repeat: many, layers: [{type: flatten}]}]", "'many' does not match"),
        ("layers: []\nmodel: {epochs: many}", "'many' does not match"),
        ("layers: []\noptimizer: {type: sgd, beta1: 0.9}", "'beta1' was unexpected"),
        ("layers: []\ntrain_set: {scale: 2}", "'path' is a required"),
        ("layers: []\nmodle: {}", "'modle' was unexpected"),
    ],
)
def test_mistakes_are_found(validator, text, message):
    (error,) = validator.iter_errors(yaml.safe_load(text))
    assert message in error.message


def subclasses(kind):
    for each in kind.__subclasses__():
        yield each
        yield from subclasses(each)


def test_every_key_says_what_it_means():
    import_module("nntcli.cli.schema")  # which imports every class of keys
    # A private class only reads a few keys again that a public one declares.
    public = [
        kind
        for kind in subclasses(Keys)
        if kind.__module__.startswith("nntcli.") and not kind.__name__.startswith("_")
    ]
    assert len(public) > 50
    for kind in public:
        unexplained = [name for name in kind.declared() if not meanings(kind).get(name)]
        assert not unexplained, f"put a docstring after these fields of {kind.__name__}"


def test_editors_are_given_the_meanings(validator):
    patience = validator.schema["properties"]["model"]["properties"]["patience"]
    assert patience["description"].startswith("Stop after this many epochs without a new best.")
