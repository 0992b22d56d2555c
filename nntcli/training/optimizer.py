"""Optimizers. All share one kernel; they differ in their moments and their coefficients."""

from collections.abc import Iterable
from math import sqrt
from typing import NamedTuple

from nntcli.config.optimizers import AdamW, OptimizerKeys, ScheduleKeys, Sgd, name_of
from nntcli.layers.weight import Weight
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.update import ApplyGradient, Coefficients
from nntcli.training.schedules import learning_rate


class Decay(NamedTuple):
    coupled: float  # the gradient gains this times the weight
    decoupled: float  # AdamW's: the weight loses this times the learning rate times itself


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
        names = ("m", "v") if not isinstance(keys, Sgd) else ("velocity",) if keys.momentum else ()
        trained = [weight for weight in weights if weight.is_trained]
        stated: dict[str, float] = {}
        for use in uses:
            decay = use.default_decay if use.decay is None else use.decay
            if decay is not None:
                stated.setdefault(use.name, decay)
        self._decays = {w.name: _decay(keys, w, stated.get(w.name)) for w in trained}
        self._groups = sorted({decay.decoupled for decay in self._decays.values()}) or [0.0]
        shape = (len(self._groups), len(Coefficients._fields))
        self.coefficients = new_tensor("coefficients", shape, Role.CONTROL)
        self._moments = {
            weight.name: [_state(weight, name) for name in names] for weight in trained
        }
        # Float16 would lose small updates, so they go to a float32 master that it is rounded from.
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
        first, second, *_ = *self._moments[weight.name], None, None
        yield ApplyGradient(
            master or weight.view, gradient, coefficients, coupled, first, second, factor
        )
        if master:
            yield assign(weight.view, master)

    def coefficients_at(self, iteration: int) -> list[Coefficients]:
        return [self._coefficients(iteration, decay) for decay in self._groups]

    def _coefficients(self, iteration: int, decoupled_decay: float) -> Coefficients:
        keys, rate = self._keys, learning_rate(self._schedule, iteration)
        if isinstance(keys, Sgd):
            return Coefficients(rate, first_keep=keys.momentum, first_gain=1.0)
        first_bias = 1 - keys.beta1 ** (iteration + 1)
        second_bias = sqrt(1 - keys.beta2 ** (iteration + 1))
        return Coefficients(
            rate=rate * second_bias / first_bias,
            shrink=rate * decoupled_decay,
            first_keep=keys.beta1,
            first_gain=1 - keys.beta1,
            second_keep=keys.beta2,
            second_gain=1 - keys.beta2,
            # PyTorch corrects the second moment before it adds epsilon, and TensorFlow after.
            epsilon=keys.epsilon * second_bias if keys.torch_ref else keys.epsilon,
        )


def _decay(keys: OptimizerKeys, weight: Weight, stated: float | None) -> Decay:
    """`stated` is the first decay that any of the layers which share the weight gives it."""
    if not isinstance(keys, AdamW):
        return Decay(coupled=weight.decay or 0.0, decoupled=0.0)
    if stated is not None and keys.layer_decay == "replace":
        return Decay(coupled=0.0, decoupled=stated)
    return Decay(coupled=weight.decay or 0.0, decoupled=keys.weight_decay)


def _state(weight: Weight, name: str) -> View:
    return weight.view.like(f"{weight.name}:{name}", Role.OPTIMIZER_STATE, FLOAT32)
