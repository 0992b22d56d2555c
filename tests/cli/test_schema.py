import json

import pytest
import yaml
from jsonschema import Draft7Validator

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
