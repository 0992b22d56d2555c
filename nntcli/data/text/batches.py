"""Sizes a step for texts of different lengths, and decides which texts share a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, sqrt
from typing import NamedTuple

from nntcli.data.dataset import Dataset, Text
from nntcli.ops.dividing import ceil_div

SLOTS_PER_USUAL_TEXT = 4
"""Slots cost little, so there are enough for a batch of unusually short texts."""

LOOK_AHEAD = 64
"""The least number of waiting texts from which the end of a batch is filled."""

SEARCHED_TEXTS = 3
"""About how many of a batch's texts are chosen by their lengths. The others come in order."""

SMALLEST_LAST_BATCH = 0.25  # as a share of a full one

SCORED_DEVIATIONS = 2.5
"""The room for scored tokens is so far above the mean that it cuts about 1% of batches short."""

MOST_SCORED = 0.9
"""If a greater share of a batch may be scored, picking those rows would save nothing."""


class Capacity(NamedTuple):
    """The most that one batch may hold."""

    tokens: int
    slots: int  # texts
    scored: int  # tokens

    def holds(self, lengths: "Lengths") -> bool:
        """Whether each of those texts fits by itself."""
        return lengths.longest <= self.tokens and lengths.most_scored <= self.scored

    def union(self, other: "Capacity") -> "Capacity":
        """The least that has room for a batch of either."""
        return Capacity(*map(max, self, other))


@dataclass
class Lengths:
    """Running statistics of a data set's texts, in tokens."""

    texts: int = 0
    total: int = 0
    shortest: int = 2**31
    longest: int = 0
    scored: int = 0
    most_scored: int = 0
    length_squares: int = 0
    scored_squares: int = 0
    products: int = 0  # of each text's length and its scored tokens

    @classmethod
    def of(cls, dataset: Dataset) -> "Lengths":
        lengths = cls()
        for text in dataset.each_text():
            lengths.add(text.length, text.scored)
        return lengths

    def add(self, length: int, scored: int, copies: int = 1) -> None:
        self.texts += copies
        self.total += copies * length
        self.scored += copies * scored
        self.shortest, self.longest = min(self.shortest, length), max(self.longest, length)
        self.most_scored = max(self.most_scored, scored)
        self.length_squares += copies * length**2
        self.scored_squares += copies * scored**2
        self.products += copies * length * scored

    def capacity(self, batch_size: int) -> Capacity:
        """For batches of that many texts on average, or more if the longest text needs the room."""
        usual = ceil_div(min(batch_size, self.texts) * self.total, self.texts)
        tokens = max(usual, self.longest)
        plenty = SLOTS_PER_USUAL_TEXT * ceil_div(tokens * self.texts, self.total)
        slots = min(plenty, tokens // self.shortest, self.texts)
        scored = min(max(self._scored_among(tokens), self.most_scored), self.scored)
        return Capacity(tokens, slots, scored if 0 < scored < MOST_SCORED * tokens else tokens)

    def _scored_among(self, tokens: int) -> int:
        """How many are scored, at most, in nearly all batches of that many tokens."""
        share = self.scored / self.total
        # The sum of (scored - share * length)^2 over the texts.
        squares = self.scored_squares - 2 * share * self.products + share**2 * self.length_squares
        deviation = sqrt(max(squares, 0) * tokens / self.total)
        return ceil(share * tokens + SCORED_DEVIATIONS * deviation)


def in_order(texts: Iterable[Text], capacity: Capacity) -> Iterator[list[Text]]:
    """Each batch ends before the first text that does not fit."""
    batch: list[Text] = []
    tokens = scored = 0
    for text in texts:
        tokens, scored = tokens + text.length, scored + text.scored
        if tokens > capacity.tokens or scored > capacity.scored or len(batch) == capacity.slots:
            yield batch
            batch, tokens, scored = [], text.length, text.scored
        batch.append(text)
    if batch:
        yield batch


def filled(texts: Iterable[Text], capacity: Capacity) -> Iterator[list[Text]]:
    """Each batch starts with the next texts, and is filled up with some that come soon after."""
    coming, waiting, tokens = iter(texts), list[Text](), 0
    while True:
        # With two batches' worth in view, the last but one is known before it is made.
        while len(waiting) < LOOK_AHEAD or tokens < 2 * capacity.tokens:
            if (text := next(coming, None)) is None:
                break
            waiting.append(text)
            tokens += text.length
        if not waiting:
            return
        room = capacity.tokens
        if 0 < tokens - room < SMALLEST_LAST_BATCH * room:
            room = tokens // 2  # a tiny last batch would make a noisy update of the full size
        batch = next(in_order(_filling(waiting, room, tokens // len(waiting)), capacity))
        yield batch
        taken = set(batch)
        waiting = [text for text in waiting if text not in taken]
        tokens -= sum(text.length for text in batch)


def _filling(waiting: Sequence[Text], room: int, usual_length: int) -> list[Text]:
    """The first text is always among them, so that none waits for long."""
    count, room = 1, room - waiting[0].length
    for text in islice(waiting, 1, None):
        if room - text.length < SEARCHED_TEXTS * usual_length:
            break
        count, room = count + 1, room - text.length
    return [*waiting[:count], *_best_fit(waiting[count:], max(room, 0))]


def _best_fit(texts: Sequence[Text], room: int) -> list[Text]:
    """The texts that leave least room, and of those the earliest: a subset-sum problem."""
    # Bit n of sums[k] is set if some of the first k texts have n tokens together.
    sums, fitting = [1], (2 << room) - 1
    for text in texts:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << text.length) & fitting)
    chosen, tokens = [], sums[-1].bit_length() - 1
    for number in reversed(range(len(sums) - 1)):
        if not sums[number] >> tokens & 1:
            chosen.append(texts[number])
            tokens -= texts[number].length
    return chosen[::-1]
