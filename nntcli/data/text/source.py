"""Opens a file of text as a data set: for a language model, or as texts that have labels."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import islice
from pathlib import Path

from nntcli.config.data_sets import TableKeys
from nntcli.data.arrays.readers import require_file
from nntcli.data.dataset import Column, Dataset
from nntcli.data.kinds import Kind
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Ports
from nntcli.data.stored import StoredArray
from nntcli.data.tables.columns import had_header
from nntcli.data.tables.identifiers import open_identifiers
from nntcli.data.tables.source import Source
from nntcli.data.text.columns import language_field, stated_field
from nntcli.data.text.encoding import Encoded, encode_pieces, encode_samples
from nntcli.data.text.folder import TokenizerFolder
from nntcli.data.text.labels import open_columns
from nntcli.data.text.reading import Record, json_records, line_records, text_blocks
from nntcli.data.text.samples import LanguageSamples, whole_texts
from nntcli.data.text.store import Stored, Tokenizing, tokenize
from nntcli.data.text.tables import first_lines, open_text_table, records_of
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError


def open_texts(path: Path, kind: Kind, keys: TableKeys, opening: Opening) -> Opened:
    """Opens all of the file's samples. The caller holds some out, if it wants to."""
    require_file(path)
    if (keys.window or 1) > 1 or keys.horizon:
        raise InputError(path, "'window' and 'horizon' do not apply to text", "Remove them.")
    for key in keys.unusual().keys() & {"subject", "recording", "time", "reconstruct"}:
        raise InputError(path, f"'{key}' does not apply to text", "Remove it.")
    try:
        job = _tokenizing(path, kind, keys, opening.ports)
        if opening.ports.predicts_tokens:
            return _open_for_language_model(job, kind, keys, opening)
        if kind == "text" and opening.is_to_predict and not _is_table(path, keys, opening):
            records = line_records(path, keys.encoding, opening.listener)
            return _opened(_tokenize_whole(job, records, "text", opening), [], opening)
        return _open_columns(job, _open_source(path, kind, keys, opening), opening)
    except OSError as error:
        raise InputError(error.filename, f"cannot read the file: {error.strerror}") from None


def _tokenizing(path: Path, kind: Kind, keys: TableKeys, ports: Ports) -> Tokenizing:
    if not ports.tokenizer:
        hint = (
            "Start from a pretrained model with `nntcli init DATA --from MODEL`, "
            "or name a tokenizer's folder in the model's 'tokenizer'."
        )
        raise InputError(path, "this is text, but the model has no tokenizer", hint)
    if not ports.vocabulary:
        hint = "Give the model one input of shape 1:1:T, which only an embedding reads."
        raise InputError(path, "this is text, but the model does not take token numbers", hint)
    return Tokenizing(
        path,
        ports.tokenizer,
        length=ports.inputs[0].shape.size,
        vocabulary=ports.vocabulary,
        has_targets=False,
        by_lines=True,
        reading=(kind, keys.encoding),
        threads=ports.tokenizer_threads,
    )


def _open_for_language_model(
    job: Tokenizing, kind: Kind, keys: TableKeys, opening: Opening
) -> Opened:
    path, listener, (port, *others) = job.path, opening.listener, opening.ports.labels
    if opening.labelled and keys.label:
        cause = f"it has a 'label', but [{port.layer}] predicts the next token"
        hint = "Remove 'label', or put a `sequence_pooling` layer before the last."
        raise InputError(path, cause, hint)
    if opening.labelled and (others or not port.takes_integers):
        cause = "text can score a language model only by its cross entropy"
        raise InputError(path, cause, "Give it one output, with a softmax and `loss = cross`.")
    job = job._replace(
        has_targets=opening.labelled, vocabulary=min(job.vocabulary, port.shape.width)
    )
    if kind == "text":
        blocks = text_blocks(path, keys.encoding, listener)
        pieces = partial(encode_pieces, blocks, length=job.length)
        stored = tokenize(job._replace(by_lines=False), pieces, listener.notice, opening.files)
        return _opened(stored, [], opening)._replace(names=None)
    if kind == "json_lines":
        records, field = json_records(path, keys.encoding, listener), stated_field(path, keys)
        job = job._replace(reading=(job.reading, field))
    else:
        source = open_text_table(path, kind, keys, listener, opening.files)
        records, field = records_of(source, listener), language_field(source)
        job = job._replace(reading=(source.key, field))
    if not field and TokenizerFolder(job.tokenizer).writes_date:
        # A run keeps its first day, so that it has the same tokens when it is resumed or scored.
        saved = opening.preparation.chat_date if opening.labelled else ""
        job = job._replace(chat_date=saved or date.today().isoformat())
        preparation = replace(opening.preparation, chat_date=job.chat_date)
        opening = opening._replace(preparation=preparation)

    def encode(tokenizer: Tokenizer) -> Iterator[Encoded]:
        samples = map(LanguageSamples(tokenizer, opening.labelled, field), records)
        return encode_samples(samples, tokenizer, job.length)

    return _opened(tokenize(job, encode, listener.notice, opening.files), [], opening)


def _is_table(path: Path, keys: TableKeys, opening: Opening) -> bool:
    """Whether a .txt to predict has columns, as it would for training, and not just lines."""
    recipe, first = opening.preparation.table, "".join(first_lines(path, keys.encoding, 1))
    if not recipe:
        return False
    return "\t" in first or recipe.features[0].name in re.split("[,;|]", first)


def _open_source(path: Path, kind: Kind, keys: TableKeys, opening: Opening) -> Source:
    if (recipe := opening.preparation.table) and keys.header is None and not had_header(recipe):
        keys = replace(keys, header=False)  # a first text would pass for a heading
    source = open_text_table(path, kind, keys, opening.listener, opening.files)
    return source.with_empty_rows() if opening.is_to_predict else source


def _open_columns(job: Tokenizing, source: Source, opening: Opening) -> Opened:
    """Opens a text for each row, with its labels or else its identifiers."""
    columns = open_columns(source, opening)
    field, listener = source.layout.names[columns.text], opening.listener
    records = records_of(source, listener)
    if columns.lines:
        records = _on_lines(records, columns.lines)
    kept_lines = columns.lines.exact_checksum if columns.lines else None
    job = job._replace(reading=(source.key, field, kept_lines))
    stored = _tokenize_whole(job, records, field, opening)
    opened = _opened(stored, columns.labels, opening._replace(preparation=columns.preparation))
    if not opening.is_to_predict:
        return opened
    rows = range(stored.spans.count)
    return opened._replace(
        identifiers=open_identifiers(source, columns.recipe, rows, listener, opening.files)
    )


def _on_lines(records: Iterator[Record], lines: StoredArray) -> Iterator[Record]:
    """Leaves out the rows that were dropped for lack of a label."""
    for line in lines.values():
        yield from islice((record for record in records if record.line == line), 1)


def _tokenize_whole(
    job: Tokenizing, records: Iterable[Record], field: str, opening: Opening
) -> Stored:
    def encode(tokenizer: Tokenizer) -> Iterator[Encoded]:
        return encode_samples(whole_texts(records, field, tokenizer), tokenizer, job.length)

    job = job._replace(reading=("whole", job.reading))
    return tokenize(job, encode, opening.listener.notice, opening.files)


def _opened(stored: Stored, labels: list[StoredArray], opening: Opening) -> Opened:
    dataset = Dataset([Column(stored.spans)], list(map(Column, labels)), texts=stored.texts)
    return Opened(dataset, None, opening.preparation, map(str, stored.lines.values()))
