"""Says what text each record of a file stands for, and which parts of it are scored."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from nntcli.data.text.encoding import Part, Sample
from nntcli.data.text.folder import TEMPLATE
from nntcli.data.text.messages import Message, checked_messages
from nntcli.data.text.reading import Record, first_surrogate
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError
from nntcli.wording import listed

if TYPE_CHECKING:
    from nntcli.data.text.chats import AnswerFinder
    from nntcli.data.text.template import ChatTemplate


def whole_texts(records: Iterable[Record], field: str, tokenizer: Tokenizer) -> Iterator[Sample]:
    """Texts to classify or embed, each between the model's special tokens."""
    opening, closing = tokenizer.around
    for record in records:
        parts = _checked(record, [Part(record.text(field), is_scored=False)])
        yield Sample(record.line, record.size, parts, opening, closing=closing)


class LanguageSamples:
    """Makes a language model's sample of a record: a chat, a prompt and completion, or a text.

    Unless `labelled`, a sample ends where the model is to go on, without the last answer.
    """

    def __init__(self, tokenizer: Tokenizer, labelled: bool, field: str | None = None) -> None:
        self._tokenizer, self._labelled, self._field = tokenizer, labelled, field
        self._finders: dict[ChatTemplate, AnswerFinder] = {}

    def __call__(self, record: Record) -> Sample:
        # Tables that were exported as JSON have null for each key that a row lacks.
        present = {name for name, value in record.fields.items() if value is not None}
        if self._field:
            return self._plain(record, [Part(record.text(self._field), is_scored=True)])
        if "messages" in present:
            return self._chat(record, _messages(record, "messages"), first_scored=0)
        if "prompt" in present and ("completion" in present or "text" not in present):
            return self._completion(record)
        if "text" in record.fields:
            return self._plain(record, [Part(record.text("text"), is_scored=True)])
        if "completion" in present:
            raise record.error("there is a 'completion', but no 'prompt'", "Add one.")
        hint = (
            "Give it 'messages', or 'prompt' and 'completion', or 'text'; "
            "or name the key of its text in the data set's 'columns'."
        )
        raise record.error(f"the line has no text, only: {listed(sorted(present), 10)}", hint)

    def _completion(self, record: Record) -> Sample:
        if self._tokenizer.template or isinstance(record.fields["prompt"], list):
            prompt = _turns(record, "prompt", "user")
            completion = _turns(record, "completion", "assistant") if self._labelled else []
            return self._chat(record, prompt + completion, first_scored=len(prompt))
        parts = [Part(record.text("prompt"), is_scored=False)]
        if self._labelled:
            parts.append(Part(record.text("completion"), is_scored=True))
        return self._plain(record, parts)

    def _plain(self, record: Record, parts: list[Part]) -> Sample:
        opening, _ = self._tokenizer.around
        ending = self._tokenizer.end_tokens[:1] if self._labelled else []
        return Sample(record.line, record.size, _checked(record, parts), opening, ending)

    def _chat(self, record: Record, messages: Sequence[Message], first_scored: int) -> Sample:
        """The template writes all special tokens itself."""
        tools = record.fields.get("tools") or None
        if tools and not isinstance(tools, list):
            raise record.error("'tools' is no list", "Write it without quotes around it.")
        template = self._tokenizer.tool_template if tools else self._tokenizer.template
        if not template:
            hint = f"Give 'prompt' and 'completion' as texts, or put a {TEMPLATE} in that folder."
            cause = f"this is a chat, but {self._tokenizer.folder.path} has no chat template"
            raise record.error(cause, hint)
        if self._labelled:
            parts = self._scored_parts(template, messages, first_scored, tools)
        else:
            parts = _prompt_parts(template, messages, tools)
        return Sample(record.line, record.size, _checked(record, parts))

    def _scored_parts(
        self, template: "ChatTemplate", messages: Sequence[Message], first: int, tools: object
    ) -> Iterator[Part]:
        if template not in self._finders:
            from nntcli.data.text.chats import AnswerFinder

            special, ends = self._tokenizer.special_texts, self._tokenizer.end_texts
            self._finders[template] = AnswerFinder(template, special, ends)
        scored = [
            turn
            for turn, message in enumerate(messages)
            if turn >= first and message["role"] == "assistant" and message.get("weight") != 0
        ]
        if scored:
            yield from self._finders[template].parts(messages, scored, tools)


def _prompt_parts(
    template: "ChatTemplate", messages: Sequence[Message], tools: object
) -> Iterator[Part]:
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    yield Part(template.render(asked, generation_prompt=True, tools=tools), is_scored=False)


def _checked(record: Record, parts: Iterable[Part]) -> Iterator[Part]:
    """Gives the record's line to an error that arises as the parts are made."""
    try:
        for part in parts:
            if (place := first_surrogate(part.text)) is not None:
                cause = f"the text has half a character, \\u{ord(part.text[place]):04x}"
                raise InputError("", cause, "Remove it, or complete it.")
            yield part
    except InputError as error:
        raise record.error(error.cause, error.hint or "Fix or remove the line.") from None


def _turns(record: Record, name: str, role: str) -> list[Message]:
    """A prompt or a completion, which is a list of messages or the text of one."""
    if isinstance(record.fields.get(name), list):
        return _messages(record, name)
    return [{"role": role, "content": record.text(name)}]


def _messages(record: Record, name: str) -> list[Message]:
    try:
        return checked_messages(record.fields[name], name)
    except InputError as error:
        raise record.error(error.cause, error.hint) from None
