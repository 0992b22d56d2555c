"""Builds dataclasses from untrusted JSON, checking every type."""

from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nntcli.config.values import require

LARGEST_FLOAT32 = 2.0**128 - 2.0**104


def typed(value: Any, kind: Any) -> Any:
    """Converts the value to that type, or raises ValueError."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # X | None
        return None if value is None else typed(value, arguments[0])
    if origin is Literal:
        return require(value, value in arguments)
    if origin is list:
        return [typed(item, arguments[0]) for item in require(value, type(value) is list)]
    if origin is dict:  # JSON's keys are always strings
        items = require(value, type(value) is dict).items()
        return {key: typed(item, arguments[1]) for key, item in items}
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = {field.name: field.type for field in fields(kind)}
        require(value, type(value) is dict and value.keys() <= kinds.keys())
        try:
            return kind(**{name: typed(item, kinds[name]) for name, item in value.items()})
        except TypeError:  # a field is missing
            raise ValueError from None
    if kind is float:
        return float(require(value, type(value) in (int, float) and abs(value) <= LARGEST_FLOAT32))
    return require(value, type(value) is kind)
