"""Reads a PEFT adapter: its low-rank updates, and the tensors that it holds whole."""

import re
from collections.abc import Mapping
from math import sqrt
from typing import NamedTuple

import numpy as np

from nntcli.errors import InputError
from nntcli.exchange.hub.families.family import Family, Task, Tensors
from nntcli.exchange.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CheckpointFiles
from nntcli.exchange.hub.settings import Settings
from nntcli.exchange.hub.tensors import as_float32, part_of
from nntcli.ops.dtypes import FLOAT32
from nntcli.weights.store import open_weights
from nntcli.weights.tensor_file import StoredTensor
from nntcli.weights.values import Array, Block, Values

NAME_PREFIX = "base_model.model."
A_SUFFIX, B_SUFFIX = ".lora_A.weight", ".lora_B.weight"

TASKS: Mapping[str, Task] = {
    "CAUSAL_LM": "causal_lm",
    "SEQ_CLS": "classification",
    "TOKEN_CLS": "token_classification",
    "FEATURE_EXTRACTION": "features",
}

KNOWN_SETTINGS = (
    # These are read here.
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora"),
    # The names and shapes of the tensors say the same as these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These change no prediction.
    *("inference_mode", "peft_version", "lora_dropout", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
)
"""Any other setting must be off, since it selects a variant of LoRA such as DoRA."""

PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class LowRank(NamedTuple):
    """An update a @ b of a matrix [inputs, outputs]. `b` includes the scale."""

    a: Array  # [inputs, rank]
    b: Array  # [rank, outputs]

    def part(self, index: int, parts: int) -> "LowRank":
        """The update of one of the projections that a module fuses, without the others' ranks."""
        columns = part_of(self.b.shape[1], index, parts)
        b = self.b[:, columns.start : columns.stop]
        used = b.any(axis=1)
        if parts == 1 or not used.any():
            return LowRank(self.a, b)
        return LowRank(self.a[:, used], b[used])


class Updated(Values):
    """A matrix with its update added, as float32 so that none of the update is rounded away."""

    def __init__(self, matrix: Values, update: LowRank) -> None:
        super().__init__(matrix.shape, FLOAT32)
        self._matrix, self._update = matrix, update

    def read(self, block: Block) -> Array:
        rows, columns = (*block, slice(None))[:2]
        a, b = self._update
        updated: Array = self._matrix.read(block) + a[rows] @ b[:, columns]
        return updated


class PeftAdapter:
    def __init__(self, files: CheckpointFiles) -> None:
        self.files = files
        settings = Settings.read(files.folder / ADAPTER_CONFIG).with_defaults({"lora_alpha": 8})
        settings.choice("peft_type", {"LORA": None})
        for key in settings.values:
            if key not in KNOWN_SETTINGS:
                settings.require(key, False, hint="It reads plain LoRA and rsLoRA.")
        hint = "It changes the base's weights too. Have PEFT convert it to plain LoRA."
        settings.require("init_lora_weights", *PLAIN_INITIALIZATIONS, hint=hint)
        settings.require("revision", "main", hint="Merge the adapter in PEFT, and import that.")
        self.settings = settings
        self.store = open_weights(files.fetch(ADAPTER_WEIGHTS))

    @property
    def base(self) -> str:
        name = self.settings.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise self.settings.invalid("base_model_name_or_path", "a name on the hub or a folder")
        return name

    def task(self, family: Family) -> Task | None:
        """That of the model which it was trained in, if it records that."""
        if self.settings.get("task_type"):
            return self.settings.choice("task_type", TASKS)
        architecture = self.settings.section("auto_mapping").get("base_model_class")
        return family.architectures.get(str(architecture))

    def whole_tensors(self, family: Family) -> Tensors:
        """Those that replace the base's, such as a trained head."""
        tensors = {
            name.removeprefix(NAME_PREFIX).replace(".base_layer.", "."): tensor
            for name, tensor in self.store.own_tensors.items()
            if not name.endswith((A_SUFFIX, B_SUFFIX))
        }
        return family.renamed(tensors)

    def updates(self, family: Family) -> dict[str, LowRank]:
        """By the name of the tensor that each is added to."""
        adapted = {
            name.removesuffix(A_SUFFIX).removesuffix(B_SUFFIX)
            for name in self.store.own_tensors
            if name.endswith((A_SUFFIX, B_SUFFIX))
        }
        updates = {}
        for name in sorted(adapted):
            module = name.removeprefix(NAME_PREFIX)
            a, b = self._factor(name + A_SUFFIX), self._factor(name + B_SUFFIX)
            if a.shape[0] != b.shape[1]:
                raise InputError(self.store.path, f"A and B of '{module}' differ in rank")
            scale = self._scale(module, rank=a.shape[0])
            update = LowRank(as_float32(a).T, as_float32(b).T * np.float32(scale))
            updates[family.current_name(f"{module}.weight")] = update
        return updates

    def _factor(self, name: str) -> StoredTensor:
        if name not in self.store.own_tensors:
            raise InputError(self.store.path, f"it has no tensor '{name}'")
        stored = self.store.tensor(name)
        if len(stored.shape) != 2 or 0 in stored.shape:
            cause = f"'{name}' is not a matrix, and nntcli adapts only projections"
            raise InputError(self.store.path, cause, "Merge the adapter in PEFT, and import that.")
        if not np.isfinite(as_float32(stored)).all():
            raise InputError(self.store.path, f"'{name}' holds NaN or infinity")
        return stored

    def _scale(self, module: str, rank: int) -> float:
        return self._alpha(module) / (sqrt(rank) if self.settings.flag("use_rslora") else rank)

    def _alpha(self, module: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name counts."""
        settings, patterns = self.settings, self.settings.section("alpha_pattern")
        for pattern in patterns.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.positive(pattern)
            except re.error:
                raise settings.invalid("alpha_pattern", "keyed by regular expressions") from None
        return settings.positive("lora_alpha")
