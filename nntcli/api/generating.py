"""Continues one prompt, of text or of token numbers, and streams the result."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import numpy as np

from nntcli.api.prompts import (
    Chat,
    Prompt,
    StopReason,
    is_text,
    open_tokenizer,
    text_prompt,
    token_prompt,
)
from nntcli.config.source import Notice
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.training.generator import Generator, reusable_generator
from nntcli.training.model import Model
from nntcli.training.sampling import Sampling
from nntcli.weights.loading import find_weights
from nntcli.weights.store import WeightStore

if TYPE_CHECKING:
    from nntcli.data.text.tokenizer import Tokenizer


class Generation:
    """An iterator over the pieces of text that follow a prompt, or else over the token numbers."""

    def __init__(
        self, generator: Generator, prompt: Prompt, sampling: Sampling, owner: object = None
    ) -> None:
        """The `owner` of the generator's threads and files is kept alive."""
        self._owner = owner
        self.prompt_tokens = prompt.tokens
        self.tokens: list[int] = []
        """Those generated so far, with the end token."""
        self.stop_reason: StopReason | None = None
        self.prompt_seconds = 0.0
        """Until the first token was chosen."""
        self.generation_seconds = 0.0
        """For all later tokens, without the time that the caller takes between them."""
        tokens = self._generate(generator, prompt, sampling)
        self._pieces: Iterator[Any] | None = tokens
        if prompt.tokenizer:
            self._pieces = prompt.tokenizer.decode_stream(tokens, prompt.tokens)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._pieces is not None:
            return next(self._pieces)
        if self.stop_reason:
            raise StopIteration
        cause = "this generation cannot go on, because its network has been used or closed since"
        raise InputError("", cause, "Read all of it first.")

    def close(self) -> None:
        """Gives up the model and its caches, so that something else can use them."""
        self._pieces = self._owner = None

    def _generate(self, generator: Generator, prompt: Prompt, sampling: Sampling) -> Iterator[int]:
        stop_tokens = prompt.tokenizer.stop_tokens if prompt.tokenizer else []
        start = perf_counter()
        batch = np.array([prompt.tokens])
        for (token,) in generator.generate(batch, prompt.most_new_tokens, sampling):
            if self.tokens:
                self.generation_seconds += perf_counter() - start
            else:
                self.prompt_seconds = perf_counter() - start
            self.tokens.append(token)
            if token in stop_tokens:
                self.stop_reason = "end_token"
                return
            yield token
            start = perf_counter()
        self.stop_reason = prompt.limited_by


class Generations:
    """Continues one prompt after another, and compiles again only if the caches are too short."""

    def __init__(self, model: Model, weights: WeightStore, notice: Notice) -> None:
        self._model, self._weights, self._notice = model, weights, notice
        self._generator: Generator | None = None
        self._running = ExitStack()
        self._started: WeakSet[Generation] = WeakSet()

    def start(
        self,
        given: str | Chat | Iterable[int],
        system: str | None,
        count: int,
        sampling: Sampling,
        owner: object,
    ) -> Generation:
        """It takes the caches from any generation that is unfinished."""
        if is_text(given):
            prompt = text_prompt(self._model, self._tokenizer, given, system, count)
        elif system is None:
            prompt = token_prompt(self._model, given, count)
        else:
            raise InputError("", "a system message needs a prompt of text")
        self._close_started()
        if not self._generator or self._generator.capacity < prompt.capacity:
            self.close()
            engine = self._running.enter_context(Engine(self._model.threads, self._notice))
            weights = find_weights(self._weights, self._model.outline())
            self._generator = reusable_generator(self._model, engine, prompt.capacity, weights)
        generation = Generation(self._generator, prompt, sampling, owner)
        self._started.add(generation)
        return generation

    def close(self) -> None:
        self._close_started()
        self._generator = None
        self._running.close()

    def _close_started(self) -> None:
        while self._started:
            self._started.pop().close()

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        return open_tokenizer(self._model)
