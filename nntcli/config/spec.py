"""The typed description of a model: everything but its layers' own keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nntcli.config.keys import Keys
from nntcli.config.source import Section
from nntcli.config.values import (
    Connections,
    Count,
    File,
    Flag,
    Fraction,
    NonNegative,
    Number,
    Numbers,
    Positive,
    Positives,
    Text,
)


class ModelKeys(Keys):
    loss: Literal["mse", "cross", "none"] = "none"
    epochs: Count = 1
    batch_size: Count = 32
    save_path: File | None = None
    continue_train: Flag = False
    input_layers: Connections = ()
    label_layers: Connections = ()
    memory_optimization: Flag = True
    model_tensor_type: Literal["fp32-fp32"] = "fp32-fp32"
    tensor_format: Literal["nchw"] = "nchw"
    tensor_type: Literal["fp32"] = "fp32"
    type: Text | None = None  # NNTrainer's files say NeuralNetwork; it has no other kind


class Sgd(Keys):
    momentum: Fraction = 0.0


class Adam(Keys):
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Positive = 1e-7
    torch_ref: Flag = False


class AdamW(Adam):
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0


class Constant(Keys):
    learning_rate: NonNegative


class Exponential(Constant):
    decay_rate: Positive
    decay_steps: Count


OptimizerKeys = Sgd | Adam
ScheduleKeys = Constant | Exponential

OPTIMIZERS: dict[str, type[OptimizerKeys]] = {"sgd": Sgd, "adam": Adam, "adamw": AdamW}
SCHEDULES: dict[str, type[ScheduleKeys]] = {"constant": Constant, "exponential": Exponential}


class Scaling(Keys):
    """x becomes (x * scale - mean) / std."""

    scale: Number = 1.0
    mean: Numbers = (0.0,)
    std: Positives = (1.0,)


class DataKeys(Keys):
    path: File
    label_path: File | None = None
    type: Literal["file"] | None = None
    buffer_size: Count = 1  # NNTrainer's prefetching, which has no effect on results


@dataclass(frozen=True)
class DataSpec:
    keys: DataKeys
    section: Section
    scaling: Scaling
    scaling_section: Section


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
    def save_path(self) -> Path:
        return self.model.save_path or self.path.with_suffix(".safetensors")
