"""Turns a text or token numbers into a prompt that the model can continue."""

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING, Literal, NamedTuple

from nntcli.errors import InputError
from nntcli.training.generator import position_limit, vocabulary_of
from nntcli.training.model import Model

if TYPE_CHECKING:
    from nntcli.data.text.tokenizer import Tokenizer

StopReason = Literal["end_token", "count", "position_limit"]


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


def open_tokenizer(model: Model) -> "Tokenizer":
    if not (folder := model.spec.model.tokenizer):
        hint = "Give token numbers, or name its tokenizer's folder with the key `tokenizer`."
        raise InputError(model.spec.path, "the model has no tokenizer, so it takes no text", hint)
    from nntcli.data.text.tokenizer import Tokenizer  # a run without text needs none of it

    return Tokenizer(folder)


def text_prompt(
    model: Model, tokenizer: "Tokenizer", text: str, system: str | None, count: int
) -> Prompt:
    """The prompt and its continuation together stay within the model's limit of positions."""
    try:
        f"{system}{text}".encode()
    except UnicodeError:
        raise InputError("", "the prompt is not valid UTF-8 text") from None
    if system is None:
        tokens = tokenizer.encode_prompt(text)
    else:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": text}]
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


def token_prompt(model: Model, tokens: Iterable[int], count: int) -> Prompt:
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
