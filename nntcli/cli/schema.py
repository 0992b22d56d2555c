"""`nntcli schema`: the JSON Schema of YAML models, generated from the keys' declarations."""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any, Literal

from nntcli.cli.output import Output
from nntcli.config.backbone import BackboneKeys
from nntcli.config.blocks import BlockKeys
from nntcli.config.data_sets import DataKeys, Scaling
from nntcli.config.keys import Key, Keys
from nntcli.config.load import SAMPLING_KEYS
from nntcli.config.meanings import meanings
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
    bool | Literal["robust"]: {"enum": [True, False, "robust"]},
    int: {"type": ["integer", "string"], "pattern": r"^[\d.]+ *[A-Za-z]*$"},
    float: NUMBER,
    str: {"type": ["string", "number"]},
    Path: {"type": "string"},
}
LIST = {"type": ["array", "string", "number"], "items": {"type": ["string", "number"]}}


def run(output: Output) -> None:
    output.line(json.dumps(model_schema(), indent=1))


def model_schema() -> Schema:
    sampling = _properties(ModelKeys, only=SAMPLING_KEYS)
    data = _section(DataKeys, _properties(Scaling) | sampling)
    name = {"name": TYPES[str] | {"description": "The name by which other layers refer to it."}}
    layer = _typed_section(LAYER_TYPES, name | _properties(CommonKeys)) | {"required": ["type"]}
    layers = {"$ref": "#/definitions/layers"}
    backbone_keys = _properties(BackboneKeys) | _properties(BlockKeys)
    backbone = {"properties": backbone_keys | {"layers": layers}}
    is_backbone = {"anyOf": [{"required": ["backbone"]}, {"required": ["layers"]}]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nntcli model",
        "type": "object",
        "required": ["layers"],
        "additionalProperties": False,
        "properties": {
            "model": _section(ModelKeys, {}),
            "optimizer": _typed_section(OPTIMIZERS, _properties(Exponential, only=SCHEDULE_KEYS)),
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
    kinds: Mapping[str, type[Keys]], common: Schema, has_required: bool = True
) -> Schema:
    """The schema of a section whose `type` decides which keys it may have besides the `common`."""
    cases = []
    for name, kind in kinds.items():
        description = inspect.cleandoc(kind.__doc__ or "") if name in LAYER_TYPES else name
        condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
        section = _section(kind, dict.fromkeys(["type", *common], True), has_required)
        cases.append({"if": condition, "then": section | {"description": description}})
    return {"type": "object", "properties": {"type": {"enum": [*kinds]}} | common, "allOf": cases}


def _section(kind: type[Keys], other_properties: Schema, has_required: bool = True) -> Schema:
    required = [name for name, key in kind.declared().items() if key.default is MISSING]
    return {
        "type": "object",
        "properties": other_properties | _properties(kind),
        "required": required if has_required else [],
        "additionalProperties": False,
    }


def _properties(kind: type[Keys], only: Iterable[str] = ()) -> Schema:
    keys, texts = kind.declared(), meanings(kind)
    return {name: _property(keys[name], texts[name]) for name in only or keys}


def _property(key: Key, meaning: str) -> Schema:
    schema: Schema = {"description": f"{meaning}\n\nValue: {key.kind.description}."}
    if key.choices:
        schema["enum"] = list(dict.fromkeys([*key.choices, *map(str.upper, key.choices)]))
    else:
        schema |= TYPES.get(key.type, LIST)
    if key.default not in (MISSING, None, ()):
        schema["default"] = key.default
    return schema
