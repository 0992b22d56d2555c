"""Estimates the memory that tokenizing takes, without loading the tokenizer."""

import re
from pathlib import Path

from nntcli import system
from nntcli.data.text.folder import VOCABULARY, chunks_of
from nntcli.memory.allowance import Need

# Measured upper bounds, with tokenizers 0.23 on x86-64.
LIBRARY_BYTES = 12 << 20  # tokenizers, and Jinja
BATCH_BYTES = 14 << 20  # a batch of texts, and the threads' caches of words
STRING_BYTES = 230  # for each token in the vocabulary, and each in a merge
LIST_BYTES = 400  # for a merge that is written as a pair, or a token with its score
UNIGRAM_STRING_BYTES = 850  # such a model keeps a tree with a node for each byte of a token
LINE_COPIES = 24  # as it is read, parsed and rendered; one emoji makes each character four bytes


def tokenizing_need(path: Path, tokenizer: Path, by_lines: bool, held: int) -> Need:
    """`by_lines` says whether each of the file's lines is read whole."""
    size = LIBRARY_BYTES + BATCH_BYTES + _loading_bytes(tokenizer / VOCABULARY)
    if by_lines:
        size += reading_need(path).size
    return Need(str(path), "tokenizing it", size, held)


def reading_need(path: Path) -> Need:
    size = LINE_COPIES * _longest_line(path)
    return Need(str(path), "reading its longest line", size, system.resident_bytes())


def _loading_bytes(vocabulary: Path) -> int:
    """The file is read whole, and parsed into several copies of each of its strings."""
    quotes, lists, is_unigram = 0, 0, False
    for chunk in chunks_of(vocabulary):
        quotes, lists = quotes + chunk.count(b'"'), lists + chunk.count(b"[")
        is_unigram |= bool(re.search(rb'"vocab":\s*\[', chunk))
    string_bytes = UNIGRAM_STRING_BYTES if is_unigram else STRING_BYTES
    return vocabulary.stat().st_size + string_bytes * quotes // 2 + LIST_BYTES * lists


def _longest_line(path: Path) -> int:
    """An upper bound in bytes, which is off by at most a chunk."""
    longest = unfinished = 0
    for chunk in chunks_of(path):
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        longest = max(longest, unfinished + len(chunk))
        unfinished = unfinished + len(chunk) if end < 0 else len(chunk) - end
    return longest
