"""nntcli schema: the JSON Schema of YAML models, made from the keys' own declarations."""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from nntcli.cli.output import Output
from nntcli.config.backbone import BackboneKeys
from nntcli.config.data_sets import DataKeys, Scaling
from nntcli.config.keys import Key, Keys
from nntcli.config.load import SAMPLING_KEYS
from nntcli.config.optimizers import OPTIMIZERS, SCHEDULE_KEYS, SCHEDULES, Exponential
from nntcli.config.source import DATA_SECTIONS
from nntcli.config.spec import ModelKeys
from nntcli.graph.node import CommonKeys
from nntcli.layers.layer import LAYER_TYPES

Schema = dict[str, Any]

# nntcli reads every value as text. Editors do not, and YAML 1.1 even takes 1e-3 for text.
NUMBER = {"type": ["number", "string"], "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}
TYPES: dict[object, Schema] = {
    bool: {"type": "boolean"},
    int: {"type": ["integer", "string"], "pattern": r"^[\d.]+ *[A-Za-z]*$"},
    float: NUMBER,
    str: {"type": ["string", "number"]},
    Path: {"type": "string"},
}
LIST = {"type": ["array", "string", "number"], "items": {"type": ["string", "number"]}}


def run(output: Output) -> None:
    output.line(json.dumps(model_schema(), indent=1))


def model_schema() -> Schema:
    sampling = {name: ModelKeys.declared()[name] for name in SAMPLING_KEYS}
    rates = {name: Exponential.declared()[name]._replace(default=None) for name in SCHEDULE_KEYS}
    data = _section(DataKeys.declared() | Scaling.declared() | sampling)
    layer = _typed(LAYER_TYPES, CommonKeys.declared(), "name") | {"required": ["type"]}
    backbone = {"properties": _properties(BackboneKeys.declared())}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nntcli model",
        "type": "object",
        "required": ["layers"],
        "additionalProperties": False,
        "properties": {
            "model": _section(ModelKeys.declared()),
            "optimizer": _typed(OPTIMIZERS, rates),
            # Its rate may stand in `optimizer` instead.
            "learning_rate_scheduler": _typed(SCHEDULES, {}, has_required=False),
            **dict.fromkeys(DATA_SECTIONS, data),
            "layers": {
                "type": "array",
                "items": {"if": {"required": ["backbone"]}, "then": backbone, "else": layer},
            },
        },
    }


def _typed(
    kinds: Mapping[str, type[Keys]], shared: dict[str, Key], *texts: str, has_required: bool = True
) -> Schema:
    """A section whose `type` decides its other keys."""
    common = dict.fromkeys(texts, TYPES[str]) | _properties(shared)
    cases = [
        {
            "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
            "then": _section(kind.declared(), ["type", *common], has_required)
            | {
                "description": inspect.cleandoc(kind.__doc__ or "") if name in LAYER_TYPES else name
            },
        }
        for name, kind in kinds.items()
    ]
    return {"type": "object", "properties": {"type": {"enum": [*kinds]}} | common, "allOf": cases}


def _section(keys: dict[str, Key], others: Iterable[str] = (), has_required: bool = True) -> Schema:
    return {
        "type": "object",
        "properties": dict.fromkeys(others, True) | _properties(keys),
        "required": [name for name, key in keys.items() if key.default is MISSING and has_required],
        "additionalProperties": False,
    }


def _properties(keys: dict[str, Key]) -> Schema:
    return {name: _property(key) for name, key in keys.items()}


def _property(key: Key) -> Schema:
    spellings = {"enum": list(dict.fromkeys([*key.choices, *map(str.upper, key.choices)]))}
    schema = {"description": key.kind.description} | (
        spellings if key.choices else TYPES.get(key.type, LIST)
    )
    return schema | ({"default": key.default} if key.default not in (MISSING, None, ()) else {})
