"""An open checkpoint: its family, its task, and its tensors under the family's names."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from nntcli.config.values import Shape
from nntcli.data.text.folder import FILES as TOKENIZER_FILES
from nntcli.data.text.folder import VOCABULARY
from nntcli.errors import InputError
from nntcli.exchange.hub.families import FAMILIES
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.files import (
    CONFIG,
    POOLING_CONFIG,
    PREPROCESSOR_CONFIG,
    SENTENCE_MODULES,
    Files,
)
from nntcli.exchange.hub.preprocessor import Preprocessor, read_preprocessor
from nntcli.exchange.hub.settings import Settings
from nntcli.exchange.hub.tensors import Columns, are_equal, part_of, rows_of
from nntcli.weights.store import WeightStore
from nntcli.weights.tensor_file import StoredTensor

DEFAULT_LENGTH = 512

Tensors = dict[str, StoredTensor | InputError]
"""One that cannot be read has the error that says why, to be raised if it is needed."""


class HubCheckpoint:
    """The weights are downloaded only when they are needed, after the settings are checked."""

    def __init__(self, source: str) -> None:
        """`source` is a folder, or a name on the hub."""
        self.files = Files(source)
        if not (path := self.files.find(CONFIG)):
            hint = "Name a checkpoint of Transformers, as save_pretrained writes it."
            raise InputError(source, f"it has no {CONFIG}", hint)
        config = Settings.read(path)
        self.family = config.choice("model_type", FAMILIES)(config)
        self.config = self.family.config
        names = config.get("architectures")
        self.architecture = str(names[0]) if isinstance(names, list) and names else ""
        self.task: Task = self.family.architectures.get(self.architecture, "features")
        """`features` also if its head is of a kind that nntcli lacks."""

    @property
    def default_shape(self) -> Shape:
        if length := self.family.max_length:
            return Shape(1, 1, min(length, DEFAULT_LENGTH))
        size = self.preprocessor.size if self.preprocessor else None
        return Shape(self.config.count("num_channels"), *(size or self.config.pair("image_size")))

    @cached_property
    def preprocessor(self) -> Preprocessor | None:
        path = None if self.family.max_length else self.files.find(PREPROCESSOR_CONFIG)
        return read_preprocessor(path) if path else None

    @property
    def tokenizer_files(self) -> list[Path]:
        """Empty if it has no tokenizer that nntcli reads."""
        if not (self.family.max_length and self.files.find(VOCABULARY)):
            return []
        return list(filter(None, map(self.files.find, TOKENIZER_FILES)))

    @property
    def label_count(self) -> int:
        return len(self.config.section("id2label").values) or self.config.count("num_labels", 2)

    @property
    def classes(self) -> list[str]:
        """Empty unless it is a classifier whose classes have names."""
        labels = self.config.section("id2label").values
        is_regression = self.config.get("problem_type") == "regression" or len(labels) == 1
        if self.task not in ("classification", "token_classification") or is_regression:
            return []
        if labels.keys() != set(map(str, range(len(labels)))):
            raise self.config.invalid("id2label", "a name for each class number from 0")
        names = [str(labels[str(number)]) for number in range(len(labels))]
        return [] if all(name == f"LABEL_{n}" for n, name in enumerate(names)) else names

    @property
    def sentence_pooling(self) -> str | None:
        """How a model of sentence-transformers was trained to sum up a text."""
        if not (path := self.files.find(POOLING_CONFIG)):
            return "mean" if self.files.find(SENTENCE_MODULES) else None
        settings = Settings.read(path)
        if settings.get("pooling_mode") == "cls" or settings.get("pooling_mode_cls_token"):
            return "first"
        if settings.get("pooling_mode") == "lasttoken" or settings.get("pooling_mode_lasttoken"):
            return "last"
        return "mean"

    @cached_property
    def store(self) -> WeightStore:
        return self.files.weights()

    @cached_property
    def tensors(self) -> Tensors:
        tensors = renamed(self.store.own_tensors, self.family)
        if self.config.flag("tie_word_embeddings"):
            _drop_tied_copy(tensors, self.family)
        return tensors

    @property
    def is_tied(self) -> bool:
        has_own = f"{self.family.language_module}.weight" in self.tensors
        return self.config.flag("tie_word_embeddings") and not has_own

    def tensor(self, name: str) -> StoredTensor:
        found = self.tensors.get(name)
        if found is None:
            cause = f"it has no tensor '{name}', which its {CONFIG} calls for"
            raise InputError(self.store.path, cause)
        if isinstance(found, InputError):
            raise found
        return found


def renamed(stored: Mapping[str, StoredTensor | InputError], family: Family) -> Tensors:
    """If a tensor is there under an old name and under today's, today's counts."""
    tensors: Tensors = {}
    for stored_name, tensor in stored.items():
        name = written = stored_name.removeprefix(f"{family.prefix}.")
        for pattern, replacement in family.old_names.items():
            name = re.sub(pattern, replacement, name)
        if name == written or name not in tensors:
            tensors |= _unfused(name, tensor, family)
    return tensors


def _unfused(name: str, tensor: StoredTensor | InputError, family: Family) -> Tensors:
    for fused, modules in family.fused.items():
        is_fused = name.endswith((f".{fused}.weight", f".{fused}.bias"))
        if is_fused and isinstance(tensor, StoredTensor) and tensor.shape:
            parts = (part_of(tensor.shape[0], n, len(modules)) for n in range(len(modules)))
            names = (name.replace(fused, module) for module in modules)
            return {new: rows_of(tensor, rows) for new, rows in zip(names, parts, strict=True)}
    return {name: tensor}


def _drop_tied_copy(tensors: Tensors, family: Family) -> None:
    """A tied table may be stored under either name, or both.

    As in Transformers, two that differ stay untied.
    """
    embedding, head = f"{family.embedding_module}.weight", f"{family.language_module}.weight"
    if head not in tensors:
        return
    first, second = tensors.setdefault(embedding, tensors[head]), tensors[head]
    if first is second or _are_equal(first, second):
        del tensors[head]


def _are_equal(first: StoredTensor | InputError, second: StoredTensor | InputError) -> bool:
    if isinstance(first, InputError) or isinstance(second, InputError):
        return False
    return len(first.shape) == len(second.shape) == 2 and are_equal(Columns(first), Columns(second))
