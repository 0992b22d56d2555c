"""ModelSpec: a parsed model file. The layers' own keys stay as text until the graph is built."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nntcli.config.data_sets import DataSpec
from nntcli.config.keys import Keys
from nntcli.config.optimizers import OptimizerKeys, ScheduleKeys
from nntcli.config.source import Section
from nntcli.config.values import (
    ByteCount,
    Connections,
    Count,
    File,
    Flag,
    Folder,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Text,
)

LossReduction = Literal["sample_mean", "token_mean"]

TensorTypes = Literal[
    "fp32-fp32",
    "fp16-fp16",
    "fp16-fp32",
    "fp32-fp16",
    "bf16-bf16",
    "bf16-fp32",
    "fp32-bf16",
    "qint8-fp32",
    "qint8-bf16",
    "qint8-fp16",
    "q4_0-fp32",
    "q4_0-bf16",
    "q4_0-fp16",
]
"""The weights' type, and then the activations'."""


class ModelKeys(Keys):
    loss: Literal["mse", "cross", "kld", "none"] = "none"
    label_smoothing: Fraction = 0.0
    loss_reduction: LossReduction = "sample_mean"
    epochs: Count = 1
    batch_size: Count = 32
    validation_split: Fraction = 0.0
    split: Literal["random", "tail"] = "random"
    class_weight: Literal["none", "balanced"] = "none"
    save_path: File | None = None
    save_best_path: File | None = None
    save_every: NonNegative = 300.0
    monitor: Text | None = None
    patience: Count | None = None
    continue_train: Flag = False
    pretrained: File | None = None
    origin: Text | None = None
    tokenizer: Folder | None = None
    fresh: Connections = ()
    freeze_before: Text | None = None
    lora_rank: Index = 0
    lora_alpha: Positive | None = None
    lora_targets: Connections = ()
    cache_features: Flag = False
    input_layers: Connections = ()
    label_layers: Connections = ()
    clip_grad_by_norm: NonNegative = 0.0
    model_tensor_type: TensorTypes = "fp32-fp32"
    loss_scale: Positive = 65536.0
    memory_optimization: Flag = True
    memory_budget: ByteCount | None = None
    fsu: Flag = False
    fsu_path: Folder | None = None
    fsu_lookahead: Index = 4


@dataclass(frozen=True)
class ModelSpec:
    path: Path
    model: ModelKeys
    model_section: Section
    optimizer: OptimizerKeys
    schedule: ScheduleKeys
    data: dict[str, DataSpec]
    layers: list[Section]

    @property
    def scored_sets(self) -> list[str]:
        """The names of the validation and test sets that the model has."""
        names = set(self.data)
        if self.model.validation_split:
            names.add("valid_set")
        return [name for name in ("valid_set", "test_set") if name in names]

    @property
    def keeps_best(self) -> bool:
        """Whether a run's result is its best epoch rather than its last."""
        is_asked = self.model.save_best_path or self.model.monitor or self.model.patience
        return bool(is_asked) and "valid_set" in self.scored_sets

    @property
    def data_paths(self) -> list[Path]:
        paths = ((data.keys.path, data.keys.label_path) for data in self.data.values())
        return [path for pair in paths for path in pair if path]

    @property
    def read_paths(self) -> list[Path]:
        """The files that no command may overwrite: model, backbones, data and `pretrained`."""
        backbones = {Path(layer.origin.source) for layer in self.layers}
        paths = [self.path, *backbones, *self.data_paths]
        if self.model.pretrained:
            paths.append(self.model.pretrained)
        return paths

    @property
    def origin(self) -> str | None:
        """The model's `origin`, as a name that finds it from any folder."""
        if not self.model.origin:
            return None
        folder = self.model_section.origin_of("origin").folder / self.model.origin
        return str(folder.resolve()) if os.path.isdir(folder) else self.model.origin  # noqa: PTH112

    @property
    def save_path(self) -> Path:
        return self.model.save_path or self.path.with_suffix(".safetensors")
