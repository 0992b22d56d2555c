"""The keys of optimizers and learning-rate schedules, which may be spread over three sections."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from nntcli.config.keys import Keys, choose
from nntcli.config.overrides import inherit
from nntcli.config.source import Entry, Notice, Section
from nntcli.config.values import (
    Count,
    Flag,
    Fraction,
    Index,
    Indices,
    NonNegative,
    NonNegatives,
    Positive,
)

RATE_KEYS = ("learning_rate", "decay_rate", "decay_steps")
SCHEDULE_KEYS = (*RATE_KEYS, "warmup_steps", "warmup_ratio")
"""The keys of a schedule that may be in the optimizer's section."""
OLD_OPTIMIZER_KEYS = (*RATE_KEYS, "beta1", "beta2", "epsilon")


class Averaging(Keys):
    average_decay: Fraction = 0.0
    """Above 0, the model is scored and saved with a moving average of its weights, which keeps this
    share of itself at each step. 0.99 averages over about the last 100 steps."""


class Sgd(Averaging):
    momentum: Fraction = 0.0
    """The share of the previous step's direction that is added to the gradient."""


class Adam(Averaging):
    beta1: Fraction = 0.9
    """How much of the running mean of the gradient is kept at each step."""
    beta2: Fraction = 0.999
    """How much of the running mean of the squared gradient is kept at each step."""
    epsilon: Positive = 1e-7
    """A small number that is added to the divisor, so that it is never 0."""
    torch_ref: Flag = False
    """Whether to add `epsilon` after the bias correction, as PyTorch does, and not before it, as
    TensorFlow does."""


class AdamW(Adam):
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    """Each step shrinks every trained weight by this share, times the learning rate."""
    layer_decay: Literal["replace", "add"] = "replace"
    """Whether a layer's own decay replaces `weight_decay`, or is added to the gradient while
    `weight_decay` applies too."""
    decay_norms_and_biases: Flag = True
    """Whether `weight_decay` also applies to the weights that have only one axis."""


class Schedule(Keys):
    """The rate may first rise linearly, for a number of steps or for a share of the run."""

    warmup_steps: Index = 0
    """The number of batches over which the learning rate first rises from near 0."""
    warmup_ratio: Fraction = 0.0
    """The length of the warm-up as a share of the whole run, instead of `warmup_steps`."""

    @property
    def needs_run_length(self) -> bool:
        return bool(self.warmup_ratio)


class Constant(Schedule):
    learning_rate: NonNegative
    """The size of the optimizer's steps, before any decay."""


class Exponential(Constant):
    decay_rate: Positive
    """What the learning rate is multiplied by over every `decay_steps` batches."""
    decay_steps: Count
    """The number of batches over which the rate is multiplied by `decay_rate`."""


class Stepwise(Schedule):
    learning_rate: NonNegatives
    """The learning rates, in the order in which they are used."""
    iteration: Indices
    """The last batch, counted from 0, at which each rate but the final one is used."""


class Linear(Schedule):
    max_learning_rate: NonNegative
    """The rate at which the decay starts; by default, the optimizer's `learning_rate`."""
    min_learning_rate: NonNegative
    """The rate at which the decay ends; by default 0."""
    decay_steps: Count | None = None
    """The number of batches that the decay takes; by default, the rest of the run after the
    warm-up. If it is given, `cosine` restarts after that many."""

    @property
    def needs_run_length(self) -> bool:
        return super().needs_run_length or not self.decay_steps


class Cosine(Linear):
    pass


OptimizerKeys = Sgd | Adam
ScheduleKeys = Constant | Stepwise | Linear
OPTIMIZERS: dict[str, type[OptimizerKeys]] = {"sgd": Sgd, "adam": Adam, "adamw": AdamW}
SCHEDULES: dict[str, type[ScheduleKeys]] = {
    "constant": Constant,
    "exponential": Exponential,
    "step": Stepwise,
    "linear": Linear,
    "cosine": Cosine,
}


def read_optimizer(
    model: Section, optimizer: Section, special: Mapping[str, Section], notice: Notice
) -> tuple[OptimizerKeys, ScheduleKeys]:
    _move_old_optimizer_keys(model, optimizer, notice)
    kind = choose(optimizer, OPTIMIZERS, "optimizer", default="adam")
    keys = kind.parse(optimizer, others=("type", *SCHEDULE_KEYS))
    return keys, _schedule(optimizer, keys, special.get("learningratescheduler"), notice)


def name_of(keys: OptimizerKeys | ScheduleKeys) -> str:
    """Returns the `type` that selects this optimizer or schedule in a model file."""
    return next(name for name, kind in (OPTIMIZERS | SCHEDULES).items() if type(keys) is kind)


def _move_old_optimizer_keys(model: Section, optimizer: Section, notice: Notice) -> None:
    """NNTrainer's older files describe the optimizer in [Model]."""
    new_names = {"optimizer": "type"} | {key: key for key in OLD_OPTIMIZER_KEYS}
    for key, new_key in new_names.items():
        if entry := model.entries.pop(key, None):
            inherit(optimizer, new_key, entry, notice)


def _schedule(
    optimizer: Section, optimizer_keys: OptimizerKeys, scheduler: Section | None, notice: Notice
) -> ScheduleKeys:
    section = scheduler or replace(optimizer, entries={})
    decays = (section.entries | optimizer.entries).keys() & {"decay_rate", "decay_steps"}
    kind = choose(section, SCHEDULES, "schedule", "exponential" if decays else "constant")
    for key, entry in optimizer.entries.items():
        if key == "learning_rate" and issubclass(kind, Linear):
            inherit(section, "max_learning_rate", entry, notice)
        elif key in SCHEDULE_KEYS:
            inherit(section, key, entry, notice)
    if issubclass(kind, Constant):
        default_rate = "1e-4" if isinstance(optimizer_keys, Sgd) else "1e-3"
        section.entries.setdefault("learning_rate", Entry(default_rate, section.origin))
    if issubclass(kind, Linear):
        section.entries.setdefault("min_learning_rate", Entry("0", section.origin))
    keys = kind.parse(section, others=("type",))
    if keys.warmup_steps and keys.warmup_ratio:
        cause = "'warmup_steps' and 'warmup_ratio' both give the length of the warm-up"
        raise section.error("warmup_steps", cause, "Set one of them to 0.")
    if isinstance(keys, Exponential) and keys.decay_rate > 1:
        cause = "a 'decay_rate' above 1 makes the learning rate grow without limit"
        raise section.error("decay_rate", cause, "Give a value of at most 1.")
    if isinstance(keys, Stepwise) and (
        len(keys.learning_rate) != len(keys.iteration) + 1
        or sorted({*keys.iteration}) != [*keys.iteration]
    ):
        raise section.error(
            "iteration", "'iteration' must increase, and have one value fewer than 'learning_rate'"
        )
    return keys
