"""Chooses the next token from a model's scores."""

from math import inf, isfinite
from random import Random

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import InputError, RunError
from nntcli.weights.values import Array

BLOCK = 256
"""A running sum is slow, so a draw picks a block of this many tokens, and then one of those."""


class Sampling:
    """How tokens are chosen: greedily, or from softmax(logits / temperature).

    A draw is among the fewest likeliest tokens that hold `top_p` of that probability.
    """

    def __init__(
        self, temperature: float | None = None, top_p: float | None = None, seed: int = 0
    ) -> None:
        """The temperature defaults to 1 with a `top_p`, and otherwise to 0, which is greedy."""
        if temperature is None:
            temperature = 0 if top_p is None else 1
        self.temperature, self.top_p, self._seed = temperature, 1 if top_p is None else top_p, seed
        if not 0 <= self.temperature < inf:
            raise InputError("", f"the temperature is {temperature}, but must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise InputError("", f"top-p is {top_p}, but must be above 0 and at most 1")

    def random_for(self, sample: int) -> Random:
        """Each prompt has its own random numbers, so the batch size does not change them."""
        return Random(f"{self._seed} {sample}")

    def choose(self, scores: Array, are_probabilities: bool, random: Random) -> int:
        """`scores` has a logit or a probability for each token."""
        likeliest = int(scores.argmax())  # or the first NaN
        if not isfinite(scores[likeliest]):
            cause = f"the model scores a token as {scores[likeliest]}"
            raise RunError("", cause, "Its weights may have diverged, or float16 has overflowed.")
        if not self.temperature:
            return likeliest
        weights = self._weights(scores.astype(np.float32), likeliest, are_probabilities)
        if self.top_p < 1:
            tokens = _nucleus(weights, self.top_p)
            return int(tokens[_draw(weights[tokens], random)])
        return _draw(weights, random)

    def _weights(self, scores: Array, likeliest: int, are_probabilities: bool) -> Array:
        """In proportion to the tokens' chances, with 1 for the likeliest."""
        with np.errstate(divide="ignore", over="ignore"):  # either gives -inf, and so no chance
            logits: Array = np.log(scores) if are_probabilities else scores
            logits -= logits[likeliest]
            logits /= max(self.temperature, float(np.finfo(np.float32).tiny))
        np.exp(logits, out=logits)
        return logits


def _nucleus(weights: Array, share: float) -> NDArray[np.intp]:
    """The fewest likeliest tokens that hold that share of the weight, and those that tie."""
    total = float(weights.sum())
    # The tokens below this bound together hold less than what is left out, so they need no sorting.
    candidates = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    descending = np.sort(weights[candidates])[::-1]
    last = np.searchsorted(descending.cumsum(dtype=np.float64)[:-1], share * total)
    tokens: NDArray[np.intp] = candidates[weights[candidates] >= descending[last]]
    return tokens


def _draw(weights: Array, random: Random) -> int:
    """An index, with a chance in proportion to its weight."""
    block_weights = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    first = BLOCK * _draw_by_running_sum(block_weights, random)
    return first + _draw_by_running_sum(weights[first : first + BLOCK], random)


def _draw_by_running_sum(weights: Array, random: Random) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(sums, random.random() * sums[-1], side="right"))
