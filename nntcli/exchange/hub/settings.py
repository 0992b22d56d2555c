"""Reads a checkpoint's JSON files. A setting that is wrong or unsupported is refused by name."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from nntcli.config.values import LARGEST_FLOAT, LARGEST_INTEGER
from nntcli.data.text.folder import read_settings
from nntcli.errors import InputError

T = TypeVar("T")

MAX_SHOWN_CHARACTERS = 60


class Settings:
    """As in Transformers, a default applies where a key is absent, and not where it is null."""

    def __init__(self, values: Mapping[str, Any], where: object, prefix: str = "") -> None:
        """`prefix` is the path to these settings within the file, for messages."""
        self.values, self.where, self._prefix = values, where, prefix

    @classmethod
    def read(cls, path: Path) -> "Settings":
        return cls(read_settings(path), path)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self.values}, self.where, self._prefix)

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def section(self, key: str) -> "Settings":
        """The settings in a nested object, which may be absent."""
        values = self.get(key) or {}
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Settings(values, self.where, f"{self._prefix}{key}.")

    def count(self, key: str, if_null: int | None = None, least: int = 1) -> int:
        value = if_null if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value <= LARGEST_INTEGER:
            raise self.invalid(key, f"a whole number, {least} or more")
        return value

    def pair(self, key: str) -> tuple[int, int]:
        """A height and a width, which may be given as one number."""
        value = self.get(key)
        sizes = value if isinstance(value, list) else [value, value]
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise self.invalid(key, "one or two whole numbers above 0")
        return sizes[0], sizes[1]

    def positive(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not 0 < value <= LARGEST_FLOAT:
            raise self.invalid(key, "a number above 0")
        return float(value)

    def rate(self, key: str, if_null: float = 0.0) -> float:
        value = if_null if self.get(key) is None else self.get(key)
        if type(value) not in (int, float) or not 0 <= value < 1:
            raise self.invalid(key, "a number from 0 to below 1")
        return float(value)

    def flag(self, key: str) -> bool:
        if self.get(key) not in (True, False, None):
            raise self.invalid(key, "true or false")
        return bool(self.get(key))

    def choice(self, key: str, options: Mapping[Any, T]) -> T:
        for name, option in options.items():
            if name == self.get(key):
                return option
        names = ", ".join(map(str, options))
        if self.get(key) is None:
            raise self.invalid(key, f"one of {names}")
        raise self.unsupported(key, f"It supports {names}.")

    def require(self, key: str, *supported: object, hint: str = "") -> None:
        """Refuses any other value than those, null, or an empty object or list."""
        if self.get(key) not in (None, {}, [], *supported):
            raise self.unsupported(key, hint)

    def unsupported(self, key: str, hint: str = "") -> InputError:
        cause = f"'{self._prefix}{key}' is {self._shown(key)}, which nntcli does not support"
        return InputError(self.where, cause, hint)

    def invalid(self, key: str, expected: str) -> InputError:
        cause = f"'{self._prefix}{key}' is {self._shown(key)}, but must be {expected}"
        return InputError(self.where, cause)

    def _shown(self, key: str) -> str:
        text = json.dumps(self.values[key]) if key in self.values else "missing"
        return text if len(text) <= MAX_SHOWN_CHARACTERS else f"{text[:MAX_SHOWN_CHARACTERS]}..."
