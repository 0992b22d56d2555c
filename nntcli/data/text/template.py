"""Chat templates. They are strangers' code, so they run in Jinja's immutable sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nntcli.data.text.folder import COPY_HINT, TemplateSource
from nntcli.data.text.messages import Message
from nntcli.errors import InputError


class ChatTemplate:
    """Renders chats with the settings, variables and helpers that Transformers offers."""

    def __init__(
        self, source: TemplateSource, special_tokens: Mapping[str, str], now: datetime
    ) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": now.strftime}
        variables = {**special_tokens, **helpers, "documents": None}
        self._path = source.path
        try:
            self._template = environment.from_string(source.text, variables)
        except (TemplateError, SyntaxError, RecursionError) as error:
            cause = f"the chat template is not valid: {error}"
            raise InputError(source.path, cause, COPY_HINT) from None
        # Jinja copies the variables for each rendering, which is slow for its own chain of maps.
        self._template.globals = dict(self._template.globals)

    def render(
        self, messages: Sequence[Message], *, generation_prompt: bool, tools: object = None
    ) -> str:
        """With `generation_prompt`, the text ends where the assistant's next answer starts."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=generation_prompt, tools=tools
            )
        except Exception as error:  # a template's expressions can raise anything
            cause = f"the chat template refuses the messages: {error}".rstrip(".")
            raise InputError(self._path, cause) from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the answers in some templates. Only its content is kept."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        content = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(content, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts the keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
