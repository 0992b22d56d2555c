"""`nntcli schema`: the JSON Schema of YAML models, generated from the keys' declarations."""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from nntcli.cli.output import Output
from nntcli.config.backbone import BackboneKeys
from nntcli.config.blocks import BlockKeys
from nntcli.config.data_sets import DataKeys, Scaling
from nntcli.config.keys import Key, Keys
from nntcli.config.load import SAMPLING_KEYS
from nntcli.config.optimizers import OPTIMIZERS, SCHEDULE_KEYS, SCHEDULES, Exponential
from nntcli.config.source import DATA_SECTIONS
from nntcli.config.spec import ModelKeys
from nntcli.graph.node import CommonKeys
from nntcli.layers.layer import LAYER_TYPES

Schema = dict[str, Any]

# Numbers may also be strings, because an editor that follows YAML 1.1 reads 1e-3 as a string.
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
    layer = _typed_section(LAYER_TYPES, CommonKeys.declared(), "name") | {"required": ["type"]}
    layers = {"$ref": "#/definitions/layers"}
    backbone_keys = _properties(BackboneKeys.declared() | BlockKeys.declared())
    backbone = {"properties": backbone_keys | {"layers": layers}}
    is_backbone = {"anyOf": [{"required": ["backbone"]}, {"required": ["layers"]}]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nntcli model",
        "type": "object",
        "required": ["layers"],
        "additionalProperties": False,
        "properties": {
            "model": _section(ModelKeys.declared()),
            "optimizer": _typed_section(OPTIMIZERS, rates),
            # Nothing is required here, because the learning rate may be given in `optimizer`.
            "learning_rate_scheduler": _typed_section(SCHEDULES, {}, has_required=False),
            **dict.fromkeys(DATA_SECTIONS, data),
            "layers": layers,
        },
        "definitions": {
            "layers": {
                "type": "array",
                "items": {"if": is_backbone, "then": backbone, "else": layer},
            }
        },
    }


def _typed_section(
    kinds: Mapping[str, type[Keys]],
    shared: dict[str, Key],
    *text_keys: str,
    has_required: bool = True,
) -> Schema:
    """The schema of a section whose `type` decides which other keys it may have."""
    common = dict.fromkeys(text_keys, TYPES[str]) | _properties(shared)
    cases = []
    for name, kind in kinds.items():
        description = inspect.cleandoc(kind.__doc__ or "") if name in LAYER_TYPES else name
        condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
        section = _section(kind.declared(), ["type", *common], has_required)
        cases.append({"if": condition, "then": section | {"description": description}})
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
    schema: Schema = {"description": key.kind.description}
    if key.choices:
        schema["enum"] = list(dict.fromkeys([*key.choices, *map(str.upper, key.choices)]))
    else:
        schema |= TYPES.get(key.type, LIST)
    if key.default not in (MISSING, None, ()):
        schema["default"] = key.default
    return schema
