"""Tokenizes a file once, in a child process, and keeps the tokens in the data cache.

An entry holds all tokens, then all targets, and then three int64 for each text: the place of its
first token, its number of tokens, and its line.
"""

import os
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple
from zlib import crc32

from nntcli import system
from nntcli.config.source import Notice
from nntcli.data.cache import decoded, stamp
from nntcli.data.dataset import Texts
from nntcli.data.stored import INT32, INT64, StoredArray, table_place
from nntcli.data.text.encoding import Encoded
from nntcli.data.text.folder import TokenizerFolder
from nntcli.data.text.memory import tokenizing_need
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError
from nntcli.memory.allowance import check_room
from nntcli.ops.loss import UNSCORED

MAX_THREADS = 4  # each takes memory, and Python cannot feed more
SPAN_BYTES = 3 * INT64.itemsize


class Tokenizing(NamedTuple):
    """A file to tokenize for a model."""

    path: Path
    tokenizer: Path
    length: int  # the most tokens in a text
    vocabulary: int  # the tokens that the model has
    has_targets: bool
    by_lines: bool  # whether each line is read whole
    reading: object  # all else that decides how the file is read, for the cache's key
    threads: int
    chat_date: str = ""


class Stored(NamedTuple):
    spans: StoredArray  # the data set's input
    lines: StoredArray
    texts: Texts


@dataclass
class _Tally:
    texts: int = 0
    tokens: int = 0
    checksum: int = 0
    cut: int = 0
    first_cut: int = 0  # its line
    left_out: int = 0
    first_left_out: int = 0


def load_tokenizer(
    path: Path, folder: Path, by_lines: bool, threads: int = MAX_THREADS, chat_date: str = ""
) -> Tokenizer:
    """For a child process that is to tokenize the file at `path`."""
    check_room(tokenizing_need(path, folder, by_lines, system.resident_bytes()))
    os.environ["RAYON_NUM_THREADS"] = str(min(threads, system.usable_cpus(), MAX_THREADS))
    system.bypass_heap_for_large_blocks()
    tokenizer = Tokenizer(folder, chat_date)
    system.note_peak()
    system.release_free_memory()
    return tokenizer


def tokenize(
    job: Tokenizing,
    encode: Callable[[Tokenizer], Iterable[Encoded]],
    notice: Notice,
    files: ExitStack,
) -> Stored:
    version = stamp([job.path])

    def write(file: IO[bytes]) -> dict[str, int]:
        tokenizer = load_tokenizer(
            job.path, job.tokenizer, job.by_lines, job.threads, job.chat_date
        )
        tally = _Tally()
        _write(file, _usable(encode(tokenizer), job, tokenizer, tally), job, tally)
        if stamp([job.path]) != version:
            raise InputError(job.path, "the file changed while it was read", "Try again.")
        return asdict(tally)

    model = TokenizerFolder(job.tokenizer).digest(), job.length, job.vocabulary, job.has_targets
    file, notes = decoded(("text", version, job.reading, job.chat_date, model), write, files)
    tally = _Tally(**notes)
    _report(tally, job, notice)
    return _stored(file, tally, job)


def _usable(
    samples: Iterable[Encoded], job: Tokenizing, tokenizer: Tokenizer, tally: _Tally
) -> Iterator[Encoded]:
    """Counts the samples that were cut, and leaves out those with nothing to score."""
    for sample in samples:
        if sample.is_cut:
            tally.cut, tally.first_cut = tally.cut + 1, tally.first_cut or sample.line
        if job.has_targets:
            while sample.targets and sample.targets[-1] == UNSCORED:  # no score depends on these
                del sample.tokens[-1], sample.targets[-1]
            if not sample.tokens:
                tally.left_out += 1
                tally.first_left_out = tally.first_left_out or sample.line
                continue
        elif not sample.tokens:  # an empty text needs a position too, to have a result
            sample.tokens.extend(tokenizer.end_tokens[:1])
        _check_tokens(sample, job)
        yield sample


def _check_tokens(sample: Encoded, job: Tokenizing) -> None:
    where = table_place(job.path, sample.line) if sample.line else job.path
    if not sample.tokens:
        raise InputError(where, "the text is empty", "Fill it in, or remove the line.")
    if (largest := max(sample.tokens + sample.targets[-1:])) >= job.vocabulary:
        cause = f"it has token number {largest:,}, but the model has only {job.vocabulary:,} tokens"
        hint = f"Is {job.tokenizer} this model's tokenizer? If so, raise the embedding's 'in_dim'."
        raise InputError(where, cause, hint)


def _write(file: IO[bytes], samples: Iterable[Encoded], job: Tokenizing, tally: _Tally) -> None:
    with tempfile.TemporaryFile() as targets, tempfile.TemporaryFile() as spans:
        for sample in samples:
            file.write(numbers := array("i", sample.tokens))
            tally.checksum = crc32(numbers, crc32(b"%d" % len(numbers), tally.checksum))
            if job.has_targets:
                targets.write(numbers := array("i", sample.targets))
                tally.checksum = crc32(numbers, tally.checksum)
            spans.write(array("q", (tally.tokens, len(sample.tokens), sample.line)))
            tally.texts += 1
            tally.tokens += len(sample.tokens)
        for section in (targets, spans):
            section.seek(0)
            shutil.copyfileobj(section, file)


def nothing_to_score(path: Path) -> InputError:
    hint = "A chat is scored on the messages whose 'role' is 'assistant'."
    return InputError(path, "no text has anything to score", hint)


def _report(tally: _Tally, job: Tokenizing, notice: Notice) -> None:
    longer = "A longer 'input_shape' keeps more."
    if not tally.texts and not tally.left_out:
        raise InputError(job.path, "the file holds no text")
    if not tally.texts and tally.cut:
        cause = f"no text has anything to score in its first {job.length:,} tokens"
        raise InputError(job.path, cause, longer)
    if not tally.texts:
        raise nothing_to_score(job.path)
    if tally.cut:
        notice(
            f"{job.path}: cut {tally.cut:,} of {tally.texts + tally.left_out:,} text(s) to "
            f"{job.length:,} tokens, the first on line {tally.first_cut}. {longer}"
        )
    if tally.left_out:
        notice(
            f"{job.path}: left out {tally.left_out:,} text(s) with nothing to score, "
            f"the first on line {tally.first_left_out}."
        )


def _stored(file: IO[bytes], tally: _Tally, job: Tokenizing) -> Stored:
    """Every array has the checksum of all, so the data set's fingerprint covers its tokens."""
    name, digest = str(job.path), f"{tally.checksum:08x}"
    tokens = StoredArray(name, file, 0, INT32.itemsize, tally.tokens, (), INT32, digest)
    size = tally.tokens * INT32.itemsize
    targets = replace(tokens, start=size) if job.has_targets else None
    start = 2 * size if targets else size
    spans = StoredArray(name, file, start, SPAN_BYTES, tally.texts, (2,), INT64, digest)
    lines = replace(spans, start=start + 2 * INT64.itemsize, shape=())
    return Stored(spans, lines, Texts(tokens, targets, tally.cut, tally.left_out))
