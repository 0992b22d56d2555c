"""Turns a text or token numbers into a prompt that the model can continue."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeGuard

from nntcli.errors import InputError
from nntcli.training.generator import position_limit, vocabulary_of
from nntcli.training.model import Model

if TYPE_CHECKING:
    from nntcli.data.text.tokenizer import Tokenizer

StopReason = Literal["end_token", "count", "position_limit"]
Chat = Sequence[Mapping[str, Any]]
"""Messages, each with its `role` and `content`."""


class Prompt(NamedTuple):
    """The tokens to continue, and how far."""

    tokens: list[int]
    most_new_tokens: int
    limited_by: StopReason = "count"  # what sets that number
    tokenizer: "Tokenizer | None" = None  # if it was text

    @property
    def capacity(self) -> int:
        """The positions that the model runs. The last new token is never fed back."""
        return len(self.tokens) + self.most_new_tokens - 1


def is_text(given: object) -> TypeGuard[str | Chat]:
    """Whether a prompt is a text or a chat, and not token numbers."""
    if isinstance(given, list | tuple) and given:
        return all(isinstance(message, Mapping) for message in given)
    return isinstance(given, str)


def open_tokenizer(model: Model) -> "Tokenizer":
    if not (folder := model.spec.model.tokenizer):
        hint = "Give token numbers, or name its tokenizer's folder with the key `tokenizer`."
        raise InputError(model.spec.path, "the model has no tokenizer, so it takes no text", hint)
    from nntcli.data.text.tokenizer import Tokenizer  # a run without text needs none of it

    return Tokenizer(folder)


def text_prompt(
    model: Model, tokenizer: "Tokenizer", given: str | Chat, system: str | None, count: int
) -> Prompt:
    """The prompt and its continuation together stay within the model's limit of positions."""
    if not model.ports.predicts_tokens:
        hint = "Give its texts in a file with --input, or to `predict` in Python."
        raise InputError(model.spec.path, "this is no language model, so it writes no text", hint)
    turns: list[Mapping[str, Any]]
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    if system is not None:
        turns.insert(0, {"role": "system", "content": system})
    try:
        "".join(str(value) for turn in turns for value in turn.values()).encode()
    except UnicodeError:
        raise InputError("", "the prompt is not valid UTF-8 text") from None
    if isinstance(given, str) and system is None:
        tokens = tokenizer.encode_prompt(given)
    else:
        tokens = tokenizer.encode_chat(turns)
    prompt = token_prompt(model, tokens, count)._replace(tokenizer=tokenizer)
    # The model file decides where it has a table of positions, since a user may have changed that.
    limit = position_limit(model) or tokenizer.folder.position_limit
    if not limit or len(tokens) + count <= limit:
        return prompt
    if len(tokens) >= limit:
        cause = f"the prompt has {len(tokens):,} tokens, and the model only {limit:,} positions"
        raise InputError("", cause, "Shorten it, so that there is room for an answer.")
    return prompt._replace(most_new_tokens=limit - len(tokens), limited_by="position_limit")


def token_prompt(model: Model, tokens: Iterable[Any], count: int) -> Prompt:
    if not isinstance(tokens, Iterable):
        raise InputError("", f"the prompt is {tokens!r}, and no text, chat or list of tokens")
    vocabulary, tokens = vocabulary_of(model), list(tokens)
    if not (isinstance(count, Integral) and count > 0):
        raise InputError("", f"the number of tokens to generate is {count}, but must be 1 or more")
    if not tokens:
        raise InputError("", "the prompt has no tokens")
    for token in tokens:
        if not (isinstance(token, Integral) and 0 <= int(token) < vocabulary):
            cause = f"the prompt has the token {token}, but the model knows 0 to {vocabulary - 1}"
            raise InputError("", cause)
    return Prompt(list(map(int, tokens)), count)
