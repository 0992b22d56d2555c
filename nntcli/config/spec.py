"""ModelSpec: a parsed model file. The layers' own keys stay as text until the graph is built."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nntcli.config.augmentation import Changes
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
    """What training minimizes: the mean squared error, the cross entropy, or the Kullback-Leibler
    divergence. It is attached to every layer that no other reads."""
    label_smoothing: Fraction = 0.0
    """How far labels are moved towards the uniform distribution, for `cross`, and for `kld` after a
    softmax."""
    loss_reduction: LossReduction = "sample_mean"
    """After a softmax, whether a batch's summed loss is divided by its samples or by its scored
    positions. A language model with a `tokenizer` defaults to `token_mean`."""
    epochs: Count = 1
    """The number of passes over the training set, including those before a resume."""
    batch_size: Count = 32
    """The number of samples in each training step."""
    validation_split: Fraction = 0.0
    """The share of the training set to hold out for validation, instead of a `valid_set`."""
    split: Literal["random", "tail", "future"] = "random"
    """Which samples are held out: a random share of each class or of the subjects (`random`), the
    last rows of each recording (`tail`), or the forecasts of those rows (`future`)."""
    class_weight: Literal["none", "balanced"] = "none"
    """With `balanced`, training weighs each class by the inverse of its share."""
    augment: Changes = ()
    """Random changes to each training picture, against overfitting. `true` means crop, rotate and
    color. See [Pictures](pictures.md#augmentation)."""
    save_path: File | None = None
    """Where the weights are saved; by default, the model's name with `.safetensors`."""
    save_best_path: File | None = None
    """Where the weights are also saved whenever an epoch is the best so far."""
    save_every: NonNegative = 300.0
    """The number of seconds after which a long epoch is saved before its end."""
    monitor: Text | None = None
    """The validation metric that says which epoch is best; by default `accuracy`, or `loss` without
    classes and for a language model."""
    patience: Count | None = None
    """Stop after this many epochs without a new best."""
    continue_train: Flag = False
    """Whether `train` resumes the saved run, as with `--resume`."""
    pretrained: File | None = None
    """The weight file that training starts from, unless `--weights` names another."""
    origin: Text | None = None
    """The hub name or the folder of the checkpoint that the model was imported from."""
    tokenizer: Folder | None = None
    """A folder with `tokenizer.json`, for a model that reads text."""
    fresh: Connections = ()
    """Layers or blocks that start from new weights, and not from the pretrained ones."""
    freeze_before: Text | None = None
    """Freeze all layers before this one, in the order of the file."""
    lora_rank: Index = 0
    """The rank of the LoRA adapters that are trained while the other weights stay frozen. 0 means
    no adapters."""
    lora_alpha: Positive | None = None
    """Adapters' outputs are multiplied by `lora_alpha` / `lora_rank`, or by 1 without it."""
    lora_targets: Connections = ()
    """The layers, blocks or attention projections to adapt; by default, all but the head."""
    cache_features: Flag = False
    """Whether to run the frozen layers at the start of the model only once, and to reuse their
    outputs in every epoch."""
    input_layers: Connections = ()
    """The model's input layers, in the order in which the data has their values."""
    label_layers: Connections = ()
    """The layers that take labels, in the order in which the data has those. If it names only one
    of several, a raw record has one label for all."""
    clip_grad_by_norm: NonNegative = 0.0
    """The largest norm that all gradients may have together. Larger ones are scaled down. 0 turns
    that off."""
    model_tensor_type: TensorTypes = "fp32-fp32"
    """The number type of the weights, and then that of the activations."""
    loss_scale: Positive = 65536.0
    """With float16 activations, the first factor by which derivatives are scaled up, so that small
    ones do not vanish."""
    memory_optimization: Flag = True
    """Whether tensors that are not needed at the same time share memory."""
    memory_budget: ByteCount | None = None
    """The most memory that a run may take, such as 100MiB."""
    fsu: Flag = False
    """Whether to swap all that can be swapped to a file, when there is no budget."""
    fsu_path: Folder | None = None
    """The folder of the swap file; by default, a temporary folder that is on a disk."""
    fsu_lookahead: Index = 4
    """How many reads of swapped data are requested from the disk in advance."""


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
        listed = [data.keys.path / name for data in self.data.values() for name in data.keys.files]
        return [path for pair in paths for path in pair if path] + listed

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
