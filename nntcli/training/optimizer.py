"""The optimizer's state and its ops.

SGD, Adam and AdamW share one update kernel. They differ in their moments and their coefficients.
"""

from collections.abc import Iterable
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
from nntcli.graph.updates import ALL_LAYERS
from nntcli.layers.weight import Weight
from nntcli.ops import controls
from nntcli.ops.axes import Float64Table, Table
from nntcli.ops.bookkeeping import Curve, FinishStep, Hyperparameters, RateSchedule, StartStep
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.map import assign
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.update import ApplyGradient, Coefficients


class Decay(NamedTuple):
    coupled: float  # gradient += coupled * weight
    decoupled: float  # weight -= decoupled * learning rate * weight, as in AdamW


class Optimizer:
    """Weights with the same decoupled decay form a group, which has one row of `coefficients`."""

    def __init__(
        self,
        keys: OptimizerKeys,
        schedule: ScheduleKeys,
        weights: Iterable[Weight],
        uses: Iterable[Weight],
    ) -> None:
        """`uses` has a shared weight once for each of its layers, in execution order."""
        self._keys, self._schedule = keys, schedule
        self.name = name_of(keys)
        trained = [weight for weight in weights if weight.is_trained]
        layer_decays = _layer_decays(uses)
        self._decays = {w.name: _decay(keys, w, layer_decays.get(w.name)) for w in trained}
        self._groups = sorted({decay.decoupled for decay in self._decays.values()}) or [0.0]
        shape = (len(self._groups), len(Coefficients._fields))
        self.coefficients = new_tensor("coefficients", shape, Role.CONTROL)
        names = _moment_names(keys)
        self._moments = {
            weight.name: [_state(weight, name) for name in names] for weight in trained
        }
        # A narrow type would lose small updates. So the optimizer updates a float32 master copy,
        # and rounds that into the weight.
        self.masters = {
            w.view: _state(w, "master") for w in trained if w.view.tensor.dtype is not FLOAT32
        }

    @property
    def moments(self) -> list[View]:
        return [moment for moments in self._moments.values() for moment in moments]

    @property
    def master_initializers(self) -> list[Op]:
        return [assign(master, weight) for weight, master in self.masters.items()]

    def apply_gradient(self, weight: Weight, gradient: View, factor: View | None) -> Iterable[Op]:
        master, decay = self.masters.get(weight.view), self._decays[weight.name]
        group = self._groups.index(decay.decoupled)
        coefficients = self.coefficients.slice(0, range(group, group + 1))
        coupled = weight.regularizer + decay.coupled
        moments = self._moments[weight.name]
        first = moments[0] if moments else None
        second = moments[1] if len(moments) > 1 else None
        yield ApplyGradient(
            master or weight.view, gradient, coefficients, coupled, first, second, factor
        )
        if master:
            yield assign(weight.view, master)

    def with_bookkeeping(self, step: Step, scales_loss: bool) -> Step:
        """The training step, between ops that set its coefficients and count its iteration."""
        start = StartStep(
            controls.CLOCK,
            controls.LOSS,
            controls.LEARNING_RATE,
            self.coefficients,
            _rate_schedule(self._schedule),
            _hyperparameters(self._keys),
            Float64Table(map(float, self._groups)),
            site=Site(ALL_LAYERS, Phase.FORWARD),
        )
        scaling: tuple[View, ...] = ()
        if scales_loss:
            scaling = controls.GRADIENT_NORM, controls.LOSS_SCALE, controls.STEPS_AT_SCALE
        site = Site(ALL_LAYERS, Phase.APPLY_GRADIENT)
        finish = FinishStep(controls.CLOCK, controls.STEP_OUTCOME, *scaling, site=site)
        return step.with_ops([start, *step.ops, finish])


def _moment_names(keys: OptimizerKeys) -> tuple[str, ...]:
    if isinstance(keys, Sgd):
        return ("velocity",) if keys.momentum else ()
    return "m", "v"


def _state(weight: Weight, name: str) -> View:
    return weight.view.like(f"{weight.name}:{name}", Role.OPTIMIZER_STATE, FLOAT32)


def _layer_decays(uses: Iterable[Weight]) -> dict[str, float]:
    """By weight, the first decay that any of the layers which use it gives."""
    decays: dict[str, float] = {}
    for use in uses:
        decay = use.default_decay if use.decay is None else use.decay
        if decay is not None:
            decays.setdefault(use.name, decay)
    return decays


def _decay(keys: OptimizerKeys, weight: Weight, layer_decay: float | None) -> Decay:
    if not isinstance(keys, AdamW):
        return Decay(coupled=weight.decay or 0.0, decoupled=0.0)
    if layer_decay is not None and keys.layer_decay == "replace":
        return Decay(coupled=0.0, decoupled=layer_decay)
    return Decay(coupled=weight.decay or 0.0, decoupled=keys.weight_decay)


def _hyperparameters(keys: OptimizerKeys) -> Hyperparameters:
    if isinstance(keys, Sgd):
        return Hyperparameters(is_adam=False, beta1=float64(keys.momentum))
    return Hyperparameters(
        is_adam=True,
        beta1=float64(keys.beta1),
        beta2=float64(keys.beta2),
        epsilon=float64(keys.epsilon),
        adds_epsilon_last=keys.torch_ref,
    )


def _rate_schedule(keys: ScheduleKeys) -> RateSchedule:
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
            return RateSchedule(curve, rates, decay_steps=keys.decay_steps)
        case _:
            return RateSchedule(Curve.STEPWISE, Float64Table([keys.learning_rate]))
