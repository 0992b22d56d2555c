"""The optimizer's state and its ops.

SGD, Adam and AdamW share one update kernel. They differ in their moments and their coefficients.

With `average_decay`, a weight's own tensor holds its moving average, so whatever scores, saves or
exports the model needs to know nothing of that. Only the training step reads the raw values.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numpy import float64

from nntcli.config.optimizers import (
    AdamW,
    Cosine,
    Exponential,
    Linear,
    OptimizerKeys,
    ScheduleKeys,
    Sgd,
    Stepwise,
    name_of,
)
from nntcli.graph.updates import ALL_LAYERS, if_norm_is_finite
from nntcli.layers.weight import Weight
from nntcli.ops import controls
from nntcli.ops.axes import Float64Table, Table
from nntcli.ops.bookkeeping import Curve, FinishStep, Hyperparameters, RateSchedule, StartStep
from nntcli.ops.dtypes import FLOAT32, INT64
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.update import ApplyGradient, Coefficients


class Decay(NamedTuple):
    coupled: float  # gradient += coupled * weight
    decoupled: float  # weight -= decoupled * learning rate * weight, as in AdamW


class Group(NamedTuple):
    """Weights that agree in these have the same row of `Optimizer.coefficients`."""

    decoupled_decay: float = 0.0
    rate_factor: float = 1.0


class Optimizer:
    def __init__(
        self,
        keys: OptimizerKeys,
        schedule: ScheduleKeys,
        weights: Iterable[Weight],
        uses: Sequence[Weight],
        statistics: Iterable[Weight] = (),
    ) -> None:
        """`uses` has a shared weight once for each of its layers, in execution order.

        `statistics` are the moving ones of batch norms. They are averaged with the weights, so
        that both stem from the same steps.
        """
        self._keys, self._schedule = keys, schedule
        self.name = name_of(keys)
        trained = [weight for weight in weights if weight.is_trained]
        layer_decays, rate_factors = _layer_decays(keys, uses), _rate_factors(uses)
        self._decays = {w.name: _decay(keys, w, layer_decays.get(w.name)) for w in trained}
        self._group_of = {
            name: Group(decay.decoupled, rate_factors.get(name, 1.0))
            for name, decay in self._decays.items()
        }
        self._groups = sorted({*self._group_of.values()}) or [Group()]
        shape = (len(self._groups), len(Coefficients._fields))
        self.coefficients = new_tensor("coefficients", shape, Role.CONTROL)
        self.run_steps: View | None = None
        """If the schedule depends on the number of steps in the run, the trainer puts it here."""
        if schedule.needs_run_length:
            self.run_steps = new_tensor("run_steps", (1,), Role.CONTROL, dtype=INT64)
        names = _moment_names(keys)
        self._moments = {
            weight.name: [_state(weight, name) for name in names] for weight in trained
        }
        # A narrow type would lose small updates. So the optimizer updates a float32 master copy,
        # and rounds that into the weight.
        narrow = [weight for weight in trained if weight.view.tensor.dtype is not FLOAT32]
        self._masters = {weight.name: _state(weight, "master") for weight in narrow}
        averaged = [*trained, *statistics] if keys.average_decay else []
        self.raw_weights = {w.name: w.view.like(f"{w.name}:raw", Role.WEIGHT) for w in averaged}
        self._averaged_statistics = [weight for weight in averaged if not weight.is_trained]
        # An average changes even less than its weight, so a narrow one needs a master too.
        self._average_masters = {w.name: _state(w, "average") for w in narrow if keys.average_decay}
        self.copies = {
            group[weight.name]: weight.view
            for group in (self._masters, self._average_masters, self.raw_weights)
            for weight in [*trained, *self._averaged_statistics]
            if weight.name in group
        }
        """The state that starts as a copy of a weight, each with that weight."""

    @property
    def moments(self) -> list[View]:
        return [moment for moments in self._moments.values() for moment in moments]

    @property
    def controls(self) -> list[View]:
        return [view for view in (self.coefficients, self.run_steps) if view]

    @property
    def master_initializers(self) -> list[Op]:
        return [assign(copy, weight) for copy, weight in self.copies.items()]

    def apply_gradient(self, weight: Weight, gradient: View, factor: View | None) -> Iterable[Op]:
        master, decay = self._masters.get(weight.name), self._decays[weight.name]
        group = self._groups.index(self._group_of[weight.name])
        coefficients = self.coefficients.slice(0, range(group, group + 1))
        coupled = weight.regularizer + decay.coupled
        moments = self._moments[weight.name]
        first = moments[0] if moments else None
        second = moments[1] if len(moments) > 1 else None
        raw, average = weight.view, None
        if weight.name in self.raw_weights:
            raw = self.raw_weights[weight.name]
            average = self._average_masters.get(weight.name, weight.view)
        yield ApplyGradient(
            master or raw, gradient, coefficients, coupled, first, second, factor, average
        )
        if master:
            yield assign(raw, master)
        if master and average:
            yield assign(weight.view, average)

    def with_bookkeeping(self, step: Step, scales_loss: bool) -> Step:
        """The training step, between ops that set its coefficients and count its iteration."""
        start = StartStep(
            controls.CLOCK,
            controls.LOSS,
            controls.LEARNING_RATE,
            self.coefficients,
            _rate_schedule(self._schedule),
            _hyperparameters(self._keys),
            Float64Table(float(group.decoupled_decay) for group in self._groups),
            Float64Table(float(group.rate_factor) for group in self._groups),
            self.run_steps,
            site=Site(ALL_LAYERS, Phase.FORWARD),
        )
        scaling: tuple[View, ...] = ()
        if scales_loss:
            scaling = controls.GRADIENT_NORM, controls.LOSS_SCALE, controls.STEPS_AT_SCALE
        site = Site(ALL_LAYERS, Phase.APPLY_GRADIENT)
        finish = FinishStep(controls.CLOCK, controls.STEP_OUTCOME, *scaling, site=site)
        averaging = [op.placed(site) for op in self._average_statistics(scales_loss)]
        return step.with_ops([start, *step.ops, *averaging, finish])

    def _average_statistics(self, scales_loss: bool) -> Iterable[Op]:
        """They have no `ApplyGradient` to do this."""
        column = Coefficients._fields.index("average_gain")  # the same in every group
        gain = value(self.coefficients.reshape(-1).slice(0, range(column, column + 1)))
        if scales_loss:  # a step that has overflowed changes nothing
            gain = if_norm_is_finite(gain, 0)
        for weight in self._averaged_statistics:
            average, raw = value(weight.view), value(self.raw_weights[weight.name])
            yield assign(weight.view, average + gain * (raw - average))


def _moment_names(keys: OptimizerKeys) -> tuple[str, ...]:
    if isinstance(keys, Sgd):
        return ("velocity",) if keys.momentum else ()
    return "m", "v"


def _state(weight: Weight, name: str) -> View:
    return weight.view.like(f"{weight.name}:{name}", Role.OPTIMIZER_STATE, FLOAT32)


def _layer_decays(keys: OptimizerKeys, uses: Iterable[Weight]) -> dict[str, float]:
    """By weight, the first decay that any of the layers which use it gives."""
    decays: dict[str, float] = {}
    for use in uses:
        decay = use.decay
        if decay is None and not _is_exempt(keys, use):
            decay = use.default_decay
        if decay is not None:
            decays.setdefault(use.name, decay)
    return decays


def _is_exempt(keys: OptimizerKeys, weight: Weight) -> bool:
    """Whether `decay_norms_and_biases` keeps the general decay from this weight."""
    is_vector = len(weight.view.shape) == 1
    return is_vector and isinstance(keys, AdamW) and not keys.decay_norms_and_biases


def _rate_factors(uses: Sequence[Weight]) -> dict[str, float]:
    """By weight, the first factor that any of the layers which use it gives."""
    return {use.name: use.rate_factor for use in reversed(uses) if use.rate_factor is not None}


def _decay(keys: OptimizerKeys, weight: Weight, layer_decay: float | None) -> Decay:
    if not isinstance(keys, AdamW):
        return Decay(coupled=weight.decay or 0.0, decoupled=0.0)
    if layer_decay is not None and keys.layer_decay == "replace":
        return Decay(coupled=0.0, decoupled=layer_decay)
    decoupled = 0.0 if _is_exempt(keys, weight) else keys.weight_decay
    return Decay(coupled=weight.decay or 0.0, decoupled=decoupled)


def _hyperparameters(keys: OptimizerKeys) -> Hyperparameters:
    decay = float64(keys.average_decay)
    if isinstance(keys, Sgd):
        return Hyperparameters(is_adam=False, beta1=float64(keys.momentum), average_decay=decay)
    return Hyperparameters(
        is_adam=True,
        beta1=float64(keys.beta1),
        beta2=float64(keys.beta2),
        epsilon=float64(keys.epsilon),
        adds_epsilon_last=keys.torch_ref,
        average_decay=decay,
    )


def _rate_schedule(keys: ScheduleKeys) -> RateSchedule:
    steps, ratio = keys.warmup_steps, float64(keys.warmup_ratio)
    return _curve(keys)._replace(warmup_steps=steps, warmup_ratio=ratio)


def _curve(keys: ScheduleKeys) -> RateSchedule:
    match keys:
        case Stepwise():
            rates = Float64Table(keys.learning_rate)
            return RateSchedule(Curve.STEPWISE, rates, Table(keys.iteration), len(keys.iteration))
        case Exponential():
            return RateSchedule(
                Curve.EXPONENTIAL,
                Float64Table([keys.learning_rate]),
                decay_steps=keys.decay_steps,
                decay_rate=float64(keys.decay_rate),
                decay_per_step=float64(keys.decay_rate ** (1 / keys.decay_steps)),
            )
        case Linear():
            curve = Curve.COSINE if isinstance(keys, Cosine) else Curve.LINEAR
            rates = Float64Table([keys.max_learning_rate, keys.min_learning_rate])
            return RateSchedule(curve, rates, decay_steps=keys.decay_steps or 0)
        case _:
            return RateSchedule(Curve.STEPWISE, Float64Table([keys.learning_rate]))
