"""The settings in a tokenizer's folder. Reading them needs neither tokenizers nor Jinja."""

import json
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from nntcli.errors import InputError, require_packages

VOCABULARY, TEMPLATE = "tokenizer.json", "chat_template.jinja"
SETTINGS, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
GENERATION, MODEL = "generation_config.json", "config.json"
FILES = VOCABULARY, TEMPLATE, SETTINGS, SPECIAL_TOKENS, GENERATION, MODEL

COPY_HINT = "Copy it again from the model's checkpoint."


class TemplateSource(NamedTuple):
    path: Path
    text: str


class TokenizerFolder:
    """The folder that `model.tokenizer` names. Only tokenizer.json must be there."""

    def __init__(self, path: Path) -> None:
        require_packages(path, "text", "hub", "tokenizers", "jinja2")
        if not (path / VOCABULARY).is_file():
            raise InputError(path, f"the tokenizer's folder has no {VOCABULARY}", COPY_HINT)
        self.path = path

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in FILES if (self.path / name).is_file()]

    def digest(self) -> str:
        """A checksum of the files' contents, so that copies of a folder share cached tokens."""
        checksum = 0
        for path in self.files:
            checksum = crc32(path.name.encode(), checksum)
            for chunk in chunks_of(path):
                checksum = crc32(chunk, checksum)
        return f"{checksum:08x}"

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The texts of the tokens that have a role, by names such as `eos_token`."""
        tokens = {}
        for file in (SPECIAL_TOKENS, SETTINGS):
            for name, token in self._settings(file).items():
                text = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(text, str):
                    tokens[name] = text
        return tokens

    def numbers(self, key: str) -> list[int]:
        """What the model's own settings give for a key such as `eos_token_id`."""
        for file in (GENERATION, MODEL):
            stated = self._settings(file).get(key)
            numbers = stated if isinstance(stated, list) else [stated]
            if numbers := [each for each in numbers if isinstance(each, int) and each >= 0]:
                return numbers
        return []

    @property
    def position_limit(self) -> int | None:
        """The most positions that the model was made for, if its settings say."""
        limits = self.numbers("max_position_embeddings") or self.numbers("n_positions")
        return limits[0] if limits else None

    def template(self, name: str = "default") -> TemplateSource | None:
        """The chat template. Of a list of named ones, it is that of this name, or the default."""
        if (path := self.path / TEMPLATE).is_file():
            return TemplateSource(path, _read(path))
        path, text = self.path / SETTINGS, self._settings(SETTINGS).get("chat_template")
        if not text:
            return None
        if isinstance(text, list):
            named = {str(each.get("name")): each for each in text if isinstance(each, dict)}
            text = named.get(name, named.get("default", {})).get("template")
        if not isinstance(text, str):
            hint = f"Put the one to use in {TEMPLATE}, in the same folder."
            raise InputError(path, "'chat_template' has no default template", hint)
        return TemplateSource(path, text)

    @property
    def writes_date(self) -> bool:
        """Whether a chat template asks for the date, as Llama 3.2's does."""
        templates = self.template(), self.template("tool_use")
        return any("strftime_now" in each.text for each in templates if each)

    def _settings(self, name: str) -> dict[str, Any]:
        return read_settings(path) if (path := self.path / name).is_file() else {}


def read_settings(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        settings = json.loads(_read(path))
    except json.JSONDecodeError as error:
        cause = f"this is not valid JSON: {error.msg}"
        raise InputError(f"{path}:{error.lineno}", cause, COPY_HINT) from None
    except (ValueError, RecursionError):  # too long a number, or too deep
        settings = None
    if not isinstance(settings, dict):
        raise InputError(path, "this is not a JSON object of settings", COPY_HINT)
    return settings


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, 2**16), b"")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise InputError(path, "it is not UTF-8 text", COPY_HINT) from None
    except OSError as error:
        raise InputError(path, f"cannot read it: {error.strerror}") from None
