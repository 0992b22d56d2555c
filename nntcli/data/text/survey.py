"""Surveys a file of text for `init`: what there is to learn from it, and how long its texts are."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from nntcli import system
from nntcli.config.data_sets import DataKeys
from nntcli.data.arrays.readers import require_file
from nntcli.data.kinds import is_plain_text, kind_of
from nntcli.data.listener import Listener
from nntcli.data.tables.columns import names_for_key
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.roles import labels_task
from nntcli.data.task import Target, TaskKind
from nntcli.data.text.columns import (
    label_positions,
    language_field,
    stated_field,
    text_candidates,
    text_position,
)
from nntcli.data.text.encoding import encode_samples
from nntcli.data.text.reading import Record, json_records, text_blocks
from nntcli.data.text.samples import LanguageSamples, whole_texts
from nntcli.data.text.store import load_tokenizer, nothing_to_score
from nntcli.data.text.tables import open_text_table, records_of
from nntcli.errors import InputError

SAMPLED_BYTES = 2**22  # of a larger file, only about this much is tokenized
ANSWER_KEYS = {"messages", "completion"}


class TextSurvey(NamedTuple):
    samples: int  # for plain text, the pieces of `max_length` tokens
    lengths: list[int]
    """The texts' numbers of tokens, in order, up to `max_length`. A large file is sampled."""
    target: Target | None  # None if a language model is to learn the texts themselves
    keys: dict[str, Any]  # of the training set
    roles: dict[str, str]  # how each column or key is used
    is_plain: bool = False  # it is one text, which is cut into pieces of any length

    @property
    def mean_length(self) -> float:
        return fmean(self.lengths)


def survey_text(
    keys: DataKeys,
    tokenizer: Path,
    task_kind: TaskKind | None,
    is_causal: bool,
    max_length: int,
    listener: Listener,
) -> TextSurvey:
    """`keys` are those that the user gave. `is_causal` says if the model can learn plain texts."""
    require_file(keys.path)
    if task_kind == "forecast":
        raise InputError("--task", f"{keys.path} has no labels for a forecast", "Leave it out.")
    kind, survey = kind_of(keys.path, keys.type), _Survey(keys, tokenizer, max_length, listener)
    wants_labels = bool(keys.label or task_kind or not is_causal)
    if is_plain_text(keys.path, keys.type) and not wants_labels:
        return system.run_in_child(survey.plain)
    if kind == "json_lines" and not (wants_labels or _has_label_key(keys)):
        records = json_records(keys.path, keys.encoding, listener)
        return survey.language(records, stated_field(keys.path, keys))
    if kind == "json_lines" and wants_labels:
        _check_not_chats(keys)
    with ExitStack() as files:
        source = open_text_table(keys.path, kind, keys, listener, files)
    if wants_labels or _has_labels(source):
        return survey.labelled(source, task_kind)
    return survey.language(records_of(source, listener), language_field(source))


class _Survey:
    def __init__(self, keys: DataKeys, tokenizer: Path, length: int, listener: Listener) -> None:
        self._keys, self._path, self._tokenizer = keys, keys.path, tokenizer
        self._length, self._listener = length, listener
        self._step = max(ceil(keys.path.stat().st_size / SAMPLED_BYTES), 1)

    def plain(self) -> TextSurvey:
        tokenizer = load_tokenizer(self._path, self._tokenizer, by_lines=False)
        blocks, tokens = text_blocks(self._path, self._keys.encoding, self._listener), 0
        for number, block in enumerate(blocks):
            if number % self._step == 0:
                tokens += self._step * len(tokenizer.encode(block, special_tokens=False))
        if not tokens:
            raise InputError(self._path, "the file holds no text")
        roles = {"text": f"learnt in pieces: about {tokens:,} tokens"}
        pieces, lengths = ceil(tokens / self._length), [min(tokens, self._length)]
        return TextSurvey(pieces, lengths, None, {"path": self._path}, roles, is_plain=True)

    def language(self, records: Iterable[Record], field: str | None) -> TextSurvey:
        count, lengths, names = system.run_in_child(lambda: self._measure(records, field, False))
        if not any(lengths):
            raise nothing_to_score(self._path)
        if not field and "messages" in names:
            roles = {"messages": "a chat, scored on the assistant's answers"}
        elif not field and "completion" in names:
            roles = {"prompt": "input", "completion": "scored"}
        else:
            roles = {field or "text": "scored on every token"}
        return TextSurvey(count, lengths, None, {"path": self._path}, roles)

    def labelled(self, source: Source, task_kind: TaskKind | None) -> TextSurvey:
        text = self._text_position(source)
        if not (labels := label_positions(source, text)):
            hint = "Add a column or a key with each text's label, and name it with --label."
            raise InputError(self._path, "the texts have no label, which this model needs", hint)
        task = labels_task(source, labels, task_kind, self._listener)
        records, field = records_of(source, self._listener), source.layout.names[text]
        _, lengths, _ = system.run_in_child(lambda: self._measure(records, field, True))
        keys = task.sets["train_set"] | {"columns": names_for_key(source, [text])}
        roles = task.roles | {field: "input: text"}
        return TextSurvey(task.samples, lengths, task.target, keys, roles)

    def _text_position(self, source: Source) -> int:
        """Of several columns of words, the text is the one with the most."""
        if len(candidates := text_candidates(source)) < 2:
            return text_position(source, has_labels=True)

        def wordiest() -> int:
            block = next(source.blocks(Listener()))
            return max(candidates, key=lambda n: len(" ".join(block.column(n)).split()))

        return system.run_in_child(wordiest)

    def _measure(
        self, records: Iterable[Record], field: str | None, has_labels: bool
    ) -> tuple[int, list[int], list[str]]:
        """Returns the number of records, their lengths, and the names of the first one's fields."""
        tokenizer = load_tokenizer(self._path, self._tokenizer, by_lines=True)
        count, names = 0, list[str]()

        def sampled() -> Iterator[Record]:
            """A record that is larger than all before it is always taken, to find the longest."""
            nonlocal count, names
            largest = 0
            for record in records:
                if count % self._step == 0 or record.size > largest:
                    yield record
                count, largest = count + 1, max(largest, record.size)
                names = names or list(record.fields)

        if field and has_labels:
            samples = whole_texts(sampled(), field, tokenizer)
        else:
            samples = map(LanguageSamples(tokenizer, True, field), sampled())
        lengths = [len(each.tokens) for each in encode_samples(samples, tokenizer, self._length)]
        if not lengths:
            raise InputError(self._path, "the file holds no text")
        return count, sorted(lengths), names


def has_answers(keys: DataKeys) -> bool:
    """Whether the file is JSON Lines of chats or completions."""
    is_json = kind_of(keys.path, keys.type) == "json_lines"
    return is_json and not ANSWER_KEYS.isdisjoint(_first_keys(keys))


def _check_not_chats(keys: DataKeys) -> None:
    names = _first_keys(keys)
    if "messages" in names and "text" not in names and not keys.columns:
        hint = "To learn their answers, start from a language model, without --task or --label."
        raise InputError(keys.path, "these are chats, and only single texts can have labels", hint)


def _has_label_key(keys: DataKeys) -> bool:
    """Other keys of JSON Lines are usually notes on a text, such as where it is from."""
    names = _first_keys(keys)
    return "label" in names and ANSWER_KEYS.isdisjoint(names)


def _first_keys(keys: DataKeys) -> list[str]:
    def read() -> list[str]:
        first = next(json_records(keys.path, keys.encoding, Listener()), None)
        return list(first.fields) if first else []

    return system.run_in_child(read)


def _has_labels(source: Source) -> bool:
    """Whether a table has a column beside its text, and no completions."""
    if {"prompt", "completion"} <= {*source.layout.names}:
        return False
    return bool(label_positions(source, next(iter(text_candidates(source)), None)))
