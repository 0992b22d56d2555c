"""Tokenizes samples in batches. However long a text is, only a short chunk is encoded at once."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from nntcli.data.text.tokenizer import Tokenizer
from nntcli.ops.loss import UNSCORED

CHUNK_CHARACTERS = 2**11
CONTEXT_CHARACTERS = 64  # more than any special token has
BATCH_CHARACTERS = 2**15
CHARACTERS_PER_TOKEN = 6  # more than is usual, so that one batch settles whether a text is cut

_LAST_WORD_ENDS = re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\w(?=\W)", re.DOTALL)


class Part(NamedTuple):
    """No token spans two parts, just as none spans a prompt and what is generated after it."""

    text: str
    is_scored: bool


class Sample(NamedTuple):
    line: int
    size: int  # the characters that it keeps in memory
    parts: Iterable[Part]
    opening: Sequence[int] = ()  # tokens before the text, unless it starts with them
    ending: Sequence[int] = ()  # scored tokens after the text, unless it ends with them
    closing: Sequence[int] = ()  # tokens after the text, even if that is cut


class Encoded(NamedTuple):
    line: int  # 0 for a piece of plain text
    tokens: list[int]
    targets: list[int]  # each token's successor, or UNSCORED
    is_cut: bool = False


class _Chunk(NamedTuple):
    before: str  # the end of the text that it continues
    text: str
    is_scored: bool


class _Started(NamedTuple):
    """A sample in a batch, with the chunks that are probably needed, and the others."""

    sample: Sample
    head: list[_Chunk]
    rest: Iterator[_Chunk]


def encode_samples(
    samples: Iterable[Sample], tokenizer: Tokenizer, length: int
) -> Iterator[Encoded]:
    """Yields the first `length` tokens of each sample."""
    batch, size = [], 0
    for sample in samples:
        chunks = _chunks_of(sample.parts)
        head = _take(chunks, min(CHARACTERS_PER_TOKEN * length, BATCH_CHARACTERS))
        batch.append(_Started(sample, head, chunks))
        size += max(sample.size, sum(len(chunk.text) for chunk in head), CONTEXT_CHARACTERS)
        if size >= BATCH_CHARACTERS:
            yield from _encode_batch(batch, tokenizer, length)
            batch, size = [], 0
    yield from _encode_batch(batch, tokenizer, length)


def encode_pieces(blocks: Iterable[str], tokenizer: Tokenizer, length: int) -> Iterator[Encoded]:
    """Yields one long text as pieces of `length` tokens. Every token but the first is a target."""
    chunks = _chunks(_at_word_ends(blocks), before="", is_scored=True)
    tokens: list[int] = []
    while batch := _take(chunks, BATCH_CHARACTERS):
        tokens += chain.from_iterable(_encode(batch, tokenizer))
        if not batch[0].before:
            tokens = tokenizer.opened(tokens)
        done = (len(tokens) - 1) // length * length
        yield from _pieces(tokens[: done + 1], length)
        del tokens[:done]
    if tokens and tokens[-1:] != tokenizer.end_tokens[:1]:
        tokens += tokenizer.end_tokens[:1]
    yield from _pieces(tokens, length)


def _pieces(tokens: list[int], length: int) -> Iterator[Encoded]:
    for start in range(0, len(tokens) - 1, length):
        targets = tokens[start + 1 : start + length + 1]
        yield Encoded(0, tokens[start : start + len(targets)], targets)


def _encode_batch(batch: list[_Started], tokenizer: Tokenizer, length: int) -> Iterator[Encoded]:
    encoded = iter(_encode([chunk for each in batch for chunk in each.head], tokenizer))
    for sample, head, rest in batch:
        first = [(chunk, next(encoded)) for chunk in head]
        later = ((chunk, _encode([chunk], tokenizer)[0]) for chunk in rest)
        yield _joined(sample, chain(first, later), length)


def _joined(sample: Sample, chunks: Iterable[tuple[_Chunk, list[int]]], length: int) -> Encoded:
    tokens: list[int] = []
    labels: list[int] = []  # the tokens again, or UNSCORED
    for chunk, own in chunks:
        tokens += own
        labels += own if chunk.is_scored else [UNSCORED] * len(own)
        if len(tokens) > length:
            break
    if tokens[: len(sample.opening)] != list(sample.opening):
        tokens[:0], labels[:0] = sample.opening, [UNSCORED] * len(sample.opening)
    if sample.ending and labels[-len(sample.ending) :] != list(sample.ending):
        tokens += sample.ending
        labels += sample.ending
    room = max(length - len(sample.closing), 0)
    kept = [*tokens[:room], *sample.closing][:length]
    targets = labels[1:room]
    targets += [UNSCORED] * (len(kept) - len(targets))
    return Encoded(sample.line, kept, targets, is_cut=len(tokens) > room)


def _encode(chunks: Sequence[_Chunk], tokenizer: Tokenizer) -> list[list[int]]:
    return tokenizer.encode_continuations([(chunk.before, chunk.text) for chunk in chunks])


def _take(chunks: Iterator[_Chunk], characters: int) -> list[_Chunk]:
    """Takes chunks until they have that many characters."""
    taken = []
    while characters > 0 and (chunk := next(chunks, None)):
        taken.append(chunk)
        characters -= len(chunk.text)
    return taken


def _chunks_of(parts: Iterable[Part]) -> Iterator[_Chunk]:
    before = ""
    for text, is_scored in parts:
        blocks = (text[n : n + CHUNK_CHARACTERS] for n in range(0, len(text), CHUNK_CHARACTERS))
        yield from _chunks(_at_word_ends(blocks), before, is_scored)
        before = text[-CONTEXT_CHARACTERS:] or before


def _chunks(texts: Iterable[str], before: str, is_scored: bool) -> Iterator[_Chunk]:
    for text in texts:
        yield _Chunk(before, text, is_scored)
        before = text[-CONTEXT_CHARACTERS:]


def _at_word_ends(blocks: Iterable[str]) -> Iterator[str]:
    """Yields the same text, divided where a word ends, since no token spans such a place."""
    pending = ""
    for block in blocks:
        if pending:
            matches = (each.match(pending, len(pending) // 2) for each in _LAST_WORD_ENDS)
            end = next((match.end() for match in matches if match), len(pending))
            yield pending[:end]
            pending = pending[end:]
        pending += block
    if pending:
        yield pending
