"""A model's tokenizer. It takes tens of MiB, so a training run loads it only in a child."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from nntcli.data.text.folder import COPY_HINT, VOCABULARY, TokenizerFolder
from nntcli.errors import InputError

if TYPE_CHECKING:
    from nntcli.data.text.template import ChatTemplate, Message

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
"""What bytes that are no character decode to."""


class Tokenizer:
    """Turns text into token numbers and back, as the folder's tokenizer.json says."""

    def __init__(self, path: Path) -> None:
        self.folder = TokenizerFolder(path)  # it refuses if the packages are missing
        import tokenizers

        try:
            self._backend = tokenizers.Tokenizer.from_file(str(path / VOCABULARY))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(path / VOCABULARY, f"cannot read it: {error}", COPY_HINT) from None
        self._backend.no_padding()
        self._backend.no_truncation()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds those that the model expects around a text, such as [CLS]."""
        tokens: list[int] = self._backend.encode(text, add_special_tokens=special_tokens).ids
        return tokens

    def encode_chat(self, messages: Sequence["Message"]) -> list[int]:
        """The tokens that ask for the assistant's next answer."""
        if not self.template:
            raise InputError(self.folder.path, "the model has no chat template")
        # The template writes the start token itself.
        return self.encode(self.template.render(messages, generation_prompt=True), False)

    def encode_prompt(self, prompt: str) -> list[int]:
        """The tokens that a completion follows. With a chat template, the user says the prompt."""
        if self.template:
            return self.encode_chat([{"role": "user", "content": prompt}])
        return self.encode(prompt)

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
        """The tokens at which generating stops. The first is the one that ends a text."""
        text = self.folder.special_tokens.get("eos_token")
        own = self._backend.token_to_id(text) if text else None
        stated = self.folder.token_numbers("eos_token_id")
        return stated if own is None else [own, *(token for token in stated if token != own)]

    @cached_property
    def template(self) -> "ChatTemplate | None":
        if not (source := self.folder.template()):
            return None
        from nntcli.data.text.template import ChatTemplate

        return ChatTemplate(source, self.folder.special_tokens)
