"""An open checkpoint: its family, its task, and its tensors under the family's names."""

import shutil
import weakref
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from nntcli.config.values import Shape
from nntcli.data.preparation import Preparation
from nntcli.data.text.folder import FILES as TOKENIZER_FILES
from nntcli.data.text.folder import VOCABULARY
from nntcli.errors import InputError
from nntcli.exchange.hub.families import FAMILIES
from nntcli.exchange.hub.families.family import Task, Tensors
from nntcli.exchange.hub.files import (
    ADAPTER_CONFIG,
    CONFIG,
    POOLING_CONFIG,
    PREPROCESSOR_CONFIG,
    SENTENCE_MODULES,
    CheckpointFiles,
)
from nntcli.exchange.hub.mapping import HEAD, sources_of, tensors_of
from nntcli.exchange.hub.peft.adapter import LowRank, PeftAdapter
from nntcli.exchange.hub.preprocessor import Preprocessor, read_preprocessor
from nntcli.exchange.hub.settings import Settings
from nntcli.exchange.hub.tensors import Columns, are_equal
from nntcli.exchange.hub.wordpiece import write_wordpiece
from nntcli.weights.store import NAMES_IN_A_FOLDER, WeightStore
from nntcli.weights.tensor_file import StoredTensor

DEFAULT_LENGTH = 512


class HubCheckpoint:
    """The weights are downloaded only when they are needed, after the settings are checked."""

    def __init__(self, source: str, adapter: PeftAdapter | None = None) -> None:
        """`source` is a folder or a name on the hub. If it is an adapter, its base is opened."""
        self.files, self.adapter = CheckpointFiles(source), adapter
        if not adapter and self.files.find(ADAPTER_CONFIG):
            self.adapter = PeftAdapter(self.files)
            has_base = self.files.find(CONFIG) and any(map(self.files.find, NAMES_IN_A_FOLDER))
            if not has_base:
                self.files = CheckpointFiles(self.adapter.base)
        if not (path := self.files.find(CONFIG)):
            hint = "Name a checkpoint of Transformers, as save_pretrained writes it."
            raise InputError(self.files.source, f"it has no {CONFIG}", hint)
        config = Settings.read(path)
        self.family = config.choice("model_type", FAMILIES)(config)
        self.config = self.family.config
        names = config.get("architectures")
        self.architecture = str(names[0]) if isinstance(names, list) and names else ""
        self.task: Task = self.family.architectures.get(self.architecture, "features")
        """It is also `features` if the head is of a kind that nntcli lacks."""
        self.replaced: Tensors = {}
        """The tensors that the adapter holds whole."""
        self.updates: dict[str, LowRank] = {}
        if self.adapter:
            self.task = self.adapter.task(self.family) or self.task
            self.replaced = self.adapter.whole_tensors(self.family)
            self.updates = self.adapter.updates(self.family)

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

    @cached_property
    def tokenizer_files(self) -> list[Path]:
        """Empty if it has no tokenizer that nntcli reads."""
        if not self.family.max_length:
            return []
        files = {name: self.files.find(name) for name in TOKENIZER_FILES}
        if self.adapter and self.adapter.files.find(VOCABULARY):  # it may have another template
            files |= {name: self.adapter.files.find(name) or files[name] for name in files}
        if files[VOCABULARY]:
            return list(filter(None, files.values()))
        folder = Path(mkdtemp(prefix="nntcli-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        if not write_wordpiece(self.files, self.config, folder / VOCABULARY):
            return []
        for path in filter(None, files.values()):
            shutil.copyfile(path, folder / path.name)
        return [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]

    @property
    def label_count(self) -> int:
        if self.adapter and (outputs := self.stored_outputs(self.task)):
            return outputs
        return len(self.config.section("id2label").values) or self.config.count("num_labels", 2)

    def stored_outputs(self, task: Task) -> int | None:
        """The number of outputs of its classifier for that task, if it has one."""
        if not task.endswith("classification"):
            return None
        (name,) = tensors_of(sources_of(list(self.family.head(task, 1, False)))[f"{HEAD}:weight"])
        shape = self.tensor(name).shape if name in self.tensors else ()
        return shape[0] if shape else None

    def preparation(self, shape: Shape) -> Preparation:
        """What it expects of inputs of that shape, and what its outputs mean."""
        if self.adapter and (saved := self.adapter.store.preparation):
            return saved
        if not (preprocessor := self.preprocessor):
            return Preparation(self.classes)
        resizing = preprocessor.resizing_for(shape)
        return Preparation(self.classes, resizing=resizing, picture_scale=preprocessor.scale)

    @property
    def classes(self) -> list[str]:
        """Empty unless it is a classifier whose classes have names."""
        labels = self.config.section("id2label").values
        is_regression = self.config.get("problem_type") == "regression" or len(labels) == 1
        if self.task not in ("classification", "token_classification") or is_regression:
            return []
        if any(map(self.family.is_in_head, self.replaced)):  # the names are of the base's head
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

    @property
    def weight_paths(self) -> list[Path]:
        """Its weight files, and the names under which a new file would be read in their place."""
        return [*self.store.paths, *(self.files.folder / name for name in NAMES_IN_A_FOLDER)]

    @cached_property
    def tensors(self) -> Tensors:
        family, tensors = self.family, self.family.renamed(self.store.own_tensors)
        embedding, head = f"{family.embedding_module}.weight", f"{family.language_module}.weight"
        if not self.config.flag("tie_word_embeddings") or not {embedding, head} & tensors.keys():
            return tensors | self.replaced
        # A tied table may be stored under either name or both. Two that differ stay untied.
        table = tensors.get(embedding) or tensors[head]
        tensors = {embedding: table, head: table} | tensors | self.replaced
        if _are_equal(tensors[embedding], tensors[head]):
            del tensors[head]
            self.replaced.pop(head, None)
        return tensors

    def untie(self) -> None:
        """Gives the language head its own copy of the embedding's table."""
        table = self.tensor(f"{self.family.embedding_module}.weight")
        self.tensors.setdefault(f"{self.family.language_module}.weight", table)

    @property
    def is_tied(self) -> bool:
        has_own = f"{self.family.language_module}.weight" in self.tensors
        return self.config.flag("tie_word_embeddings") and not has_own

    def tensor(self, name: str) -> StoredTensor:
        found = self.tensors.get(name)
        if found is None:
            cause = f"it has no tensor '{name}', which its {CONFIG} calls for"
            if self.task == "features" and self.family.is_in_head(name):
                cause = f"it has no head that predicts tokens: the tensor '{name}' is missing"
            raise InputError(self.store.path, cause)
        if isinstance(found, InputError):
            raise found
        return found


def _are_equal(first: StoredTensor | InputError, second: StoredTensor | InputError) -> bool:
    if first is second:
        return True
    if isinstance(first, InputError) or isinstance(second, InputError):
        return False
    return len(first.shape) == len(second.shape) == 2 and are_equal(Columns(first), Columns(second))
