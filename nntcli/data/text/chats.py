"""Divides a rendered chat into the assistant's answers, which are scored, and all else.

Few templates mark the answers. So an answer starts where the chat's prefix, rendered with the
generation prompt, ends. It runs through the token that ends its turn.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from nntcli.data.text.encoding import Part
from nntcli.data.text.messages import Message
from nntcli.data.text.template import ChatTemplate
from nntcli.errors import InputError

QUESTION = {"role": "user", "content": "A question"}
ANSWER = {"role": "assistant", "content": "An answer"}


class AnswerFinder:
    def __init__(
        self, template: ChatTemplate, special_tokens: Iterable[str], end_tokens: Iterable[str]
    ) -> None:
        self._template = template
        self._special_tokens, self._end_tokens = list(special_tokens), list(end_tokens)

    def parts(
        self, messages: Sequence[Message], scored: Sequence[int], tools: object
    ) -> Iterator[Part]:
        """Yields the chat up to the end of its last answer. `scored` has the answers' indices.

        Each answer takes two renderings, so they are found only as they are asked for.
        """
        messages = messages[: scored[-1] + 1]
        chat, done = self._template.render(messages, generation_prompt=False, tools=tools), 0
        for turn in scored:
            start, end = self._span(chat, messages, turn, tools)
            if start < done:
                raise _unfound(turn)
            yield Part(chat[done:start], is_scored=False)
            yield Part(chat[start:end], is_scored=True)
            done = end

    @property
    def turn_end(self) -> str | None:
        """The text of the token that ends an answer, if there is one."""
        ending, _ = self._closing
        found = _any_of(self._special_tokens + self._end_tokens).search(ending)
        return found[0] if found else None

    def _span(
        self, chat: str, messages: Sequence[Message], turn: int, tools: object
    ) -> tuple[int, int]:
        render = self._template.render
        prompt = render(messages[:turn], generation_prompt=True, tools=tools) if turn else ""
        if not (prompt and chat.startswith(prompt)):
            start = self._after_header(chat, messages, turn)
            return start, self._after_end_token(chat, start, messages, turn)
        answered = chat
        if turn + 1 < len(messages):
            answered = render(messages[: turn + 1], generation_prompt=False, tools=tools)
        ending, trailer = self._closing
        through_ending = answered.removesuffix(trailer)
        is_usual = through_ending.startswith(prompt) and answered.endswith(ending + trailer)
        if is_usual and chat.startswith(through_ending):
            return len(prompt), len(through_ending)
        # An answer may be written differently once others follow it, as Qwen3's loses its thoughts.
        return len(prompt), self._after_end_token(chat, len(prompt), messages, turn)

    def _after_header(self, chat: str, messages: Sequence[Message], turn: int) -> int:
        """Finds an answer by counting generation prompts, if each answer has exactly one."""
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if not self._header.strip() or chat.count(self._header) != len(answers):
            raise _unfound(turn)
        rest = chat.split(self._header, answers.index(turn) + 1)[-1]
        return len(chat) - len(rest)

    def _after_end_token(
        self, chat: str, start: int, messages: Sequence[Message], turn: int
    ) -> int:
        """Finds where an answer ends, if its own text holds no such token."""
        ending, _ = self._closing
        tokens = [token for token in self._special_tokens if ending.endswith(token)]
        end_token = _any_of(tokens + self._end_tokens)
        found = end_token.search(chat, start)
        if not (tokens and found) or end_token.search(str(messages[turn])):
            raise _unfound(turn)
        return found.end()

    @cached_property
    def _closing(self) -> tuple[str, str]:
        """What follows an answer's text: up to and with the token that ends it, and the rest."""
        chat = self._template.render([QUESTION, ANSWER], generation_prompt=False)
        _, answer, closing = chat.rpartition(ANSWER["content"])
        if not answer:
            raise InputError("", "the chat template does not write the assistant's answers")
        token = _any_of(self._special_tokens + self._end_tokens).search(closing)
        end = token.end() if token else len(closing.rstrip() or closing)
        return closing[:end], closing[end:]

    @cached_property
    def _header(self) -> str:
        """What the generation prompt adds to a chat, or nothing if it does more than add."""
        chat = self._template.render([QUESTION], generation_prompt=False)
        prompt = self._template.render([QUESTION], generation_prompt=True)
        return prompt[len(chat) :] if prompt.startswith(chat) else ""


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """It prefers the longest, and matches nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _unfound(turn: int) -> InputError:
    cause = (
        f"cannot tell where the answer in message {turn + 1} is, since the chat template "
        "writes the chat differently when it asks for that answer"
    )
    hint = (
        "Give each answer a line of its own, with the earlier messages as its 'prompt'; "
        "or put another chat_template.jinja in the tokenizer's folder."
    )
    return InputError("", cause, hint)
