"""A model's tokenizer. It takes tens of MiB, so a training run loads it only in a child."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nntcli.data.text.folder import COPY_HINT, VOCABULARY, TokenizerFolder
from nntcli.data.text.messages import Message, checked_messages
from nntcli.errors import InputError, installing_hint

if TYPE_CHECKING:
    from nntcli.data.text.template import ChatTemplate

CACHED_WORDS = 500
"""For each thread. Without spaces a word is a whole clause, and the usual 10,000 take 25 MiB."""

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
"""What bytes that are no character decode to."""


def check_library(where: object) -> None:
    from tokenizers import __version__

    if not __version__.startswith("0."):
        cause = f"text needs the tokenizers package in a version below 1, not {__version__}"
        raise InputError(where, cause, installing_hint("hub"))


class Tokenizer:
    """Turns text into token numbers and back, as the folder's tokenizer.json says."""

    def __init__(self, path: Path, chat_date: str = "") -> None:
        """For the chat template, it is always the start of `chat_date`, or else the time now."""
        self._now = datetime.fromisoformat(chat_date) if chat_date else datetime.now()
        self.folder = TokenizerFolder(path)  # it refuses if the packages are missing
        import tokenizers

        check_library(path)
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(path / VOCABULARY))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(path / VOCABULARY, f"cannot read it: {error}", COPY_HINT) from None
        self._backend.no_padding()
        self._backend.no_truncation()
        if hasattr(self._backend.model, "_resize_cache"):  # WordPiece has no cache
            self._backend.model._resize_cache(CACHED_WORDS)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds those that the model expects around a text, such as [CLS]."""
        tokens: list[int] = self._backend.encode(text, add_special_tokens=special_tokens).ids
        return tokens

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that ask for the assistant's next answer."""
        if not self.template:
            raise InputError(self.folder.path, "the model has no chat template")
        checked = checked_messages(list(messages), "prompt")
        text = self.template.render(checked, generation_prompt=True)
        return self.encode(text, special_tokens=False)  # the template writes the start token itself

    def encode_prompt(self, prompt: str) -> list[int]:
        """The tokens that a completion follows. With a chat template, the user says the prompt."""
        if self.template:
            return self.encode_chat([{"role": "user", "content": prompt}])
        return self.opened(self.encode(prompt, special_tokens=False))

    def opened(self, tokens: list[int]) -> list[int]:
        """Puts the model's start token before a text, unless that brings its own."""
        opening, _ = self.around
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def encode_continuations(self, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Encodes the second text of each pair, which goes on from the first, on several threads.

        No special token is added, and no token spans both texts.
        """
        if not self._marks_start:
            return self._encode_batch([text for _, text in pairs])
        starts = self._encode_batch([before for before, _ in pairs])
        wholes = self._encode_batch([before + text for before, text in pairs])
        return [
            whole[len(start) :] if whole[: len(start)] == start else self._encode_in_line(text)
            for (_, text), start, whole in zip(pairs, starts, wholes, strict=True)
        ]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _encode_in_line(self, text: str) -> list[int]:
        """Encodes a text after a line break, where it gets no mark of a start."""
        start, whole = self.encode("\n", False), self.encode("\n" + text, False)
        return whole[len(start) :] if whole[: len(start)] == start else self.encode(text, False)

    @cached_property
    def _marks_start(self) -> bool:
        """Whether a text's start counts as a space, as it does for SentencePiece."""
        alone = self.encode("a", False)
        return alone != self._encode_in_line("a") or alone == self.encode(" a", False)

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a text, such as [CLS] and [SEP]."""
        encoding = self._backend.encode("a")
        own = [place for place, added in enumerate(encoding.special_tokens_mask) if not added]
        if not own:  # the vocabulary lacks even that letter
            return encoding.ids[:1], encoding.ids[1:]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @property
    def special_texts(self) -> list[str]:
        added = self._backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    @property
    def end_texts(self) -> list[str]:
        """The texts of those end tokens that are no ordinary words."""
        added = self._backend.get_added_tokens_decoder()
        return [added[token].content for token in self.end_tokens if token in added]

    def description(self) -> dict[str, Any]:
        """The content of tokenizer.json in today's form, with every default stated."""
        content: dict[str, Any] = json.loads(self._backend.to_str())
        return content

    def decode(self, tokens: Sequence[int]) -> str:
        """Leaves out the special tokens."""
        text: str = self._backend.decode(list(tokens), skip_special_tokens=True)
        return text

    def decode_stream(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text as the tokens arrive. A character of several tokens comes with the last.

        The `prompt` is not repeated. It decides whether the first word starts with a space.
        """
        from tokenizers.decoders import DecodeStream

        if self.decode(prompt).endswith(REPLACEMENT):  # the stream would take it as unfinished
            prompt = ()
        stream = DecodeStream(list(prompt), skip_special_tokens=True)
        for token in tokens:
            try:
                text = stream.step(self._backend, token)
            except Exception:
                # With byte fallback, an invalid byte also spoils those that were yielded before it.
                stream = DecodeStream(skip_special_tokens=True)
                text = REPLACEMENT + (stream.step(self._backend, token) or "")
            if text:
                yield text

    @cached_property
    def end_tokens(self) -> list[int]:
        """As the folder's settings name them. The first is the one that ends a text."""
        text = self.folder.special_tokens.get("eos_token")
        own = self._backend.token_to_id(text) if text else None
        stated = self.folder.numbers("eos_token_id")
        return stated if own is None else [own, *(token for token in stated if token != own)]

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Generating stops at the end tokens, and at the one that ends the template's answers.

        A base model such as Qwen2.5 does not name the latter, but learns it from chats.
        """
        if not self.template:
            return self.end_tokens
        from nntcli.data.text.chats import AnswerFinder

        try:
            text = AnswerFinder(self.template, self.special_texts, self.end_texts).turn_end
        except InputError:  # the template refuses a plain question and answer
            return self.end_tokens
        own = self._backend.token_to_id(text) if text else None
        return self.end_tokens if own is None or own in self.end_tokens else [*self.end_tokens, own]

    @cached_property
    def template(self) -> "ChatTemplate | None":
        return self._template("default")

    @cached_property
    def tool_template(self) -> "ChatTemplate | None":
        """For chats that offer tools. Few models have a template of its own for those."""
        return self._template("tool_use")

    def _template(self, name: str) -> "ChatTemplate | None":
        if not (source := self.folder.template(name)):
            return None
        from nntcli.data.text.template import ChatTemplate

        return ChatTemplate(source, self.folder.special_tokens, self._now)
