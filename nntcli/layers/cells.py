"""One step of each kind of recurrence, and the layers that take a single step.

A step's views are [steps, batch, width], so a sequence layer can use the same ops for all of them.
"""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from nntcli.config.values import Count, Flag, Fraction, Index, Probability, Shape
from nntcli.layers.activation import FUNCTIONS, FunctionName
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.dropout import dropout
from nntcli.layers.layer import Ops
from nntcli.layers.projection import ProjectingLayer, Projection
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import Formula, Term, if_greater, total, value
from nntcli.ops.map import assign, assign_all
from nntcli.ops.op import Op
from nntcli.ops.tensor import PLAIN, View


class Transition(NamedTuple):
    prefix: str  # of the names of one direction's weights and tensors
    gates: View  # the input's part of them, with the biases
    before: list[View]  # the hidden state first
    after: list[View]


class Recurrence(ProjectingLayer):
    unit: Count
    hidden_state_activation: FunctionName = "tanh"
    integrate_bias: Flag = False
    dropout_rate: Fraction = 0.0

    gate_count: ClassVar[int]
    state_count: ClassVar[int] = 1
    has_half_weights: ClassVar[bool] = False  # as in NNTrainer's files

    def prefixes(self) -> tuple[str, ...]:
        """Of the names of each direction's weights."""
        return ("",)

    @property
    def projections(self) -> Mapping[str, Projection]:
        """For each direction, "ih" multiplies the input and "hh" the hidden state."""
        return {
            prefix + name: Projection(
                f"{prefix}weight_{name}", adapter=self.adapter(f"{prefix}{name}_")
            )
            for prefix in self.prefixes()
            for name in ("ih", "hh")
        }

    def request_weights(self, init: InitLayerContext, prefix: str = "") -> None:
        init.layout, width = PLAIN, self.gate_count * self.unit
        init.weight_dtype = init.weight_dtype if self.has_half_weights else FLOAT32
        self.request_projection(init, self.projections[f"{prefix}ih"], init.input.width, width)
        self.request_projection(init, self.projections[f"{prefix}hh"], self.unit, width)
        for name in ("bias_h",) if self.integrate_bias else ("bias_ih", "bias_hh"):
            self.request_bias(init, prefix + name, width, has_gradient=not self.lora_rank)

    def input_biases(self) -> tuple[str, ...]:
        return "bias_h", "bias_ih", "bias_hh"

    def project_input(self, run: RunLayerContext, prefix: str, gates: View, x: View) -> Ops:
        bias = None
        if parts := [
            run.weights[prefix + n] for n in self.input_biases() if prefix + n in run.weights
        ]:
            yield assign(bias := run.tensor(f"{prefix}bias", parts[0].shape), total(parts))
        yield from self.projections[f"{prefix}ih"].multiply(run, gates, x, bias)

    def step(self, run: RunLayerContext, move: Transition) -> Ops:
        projection = self.projections[f"{move.prefix}hh"]
        yield from projection.multiply(run, move.gates, move.before[0], accumulate=True)
        yield self.set_states(run, move, *self.next_states(move))

    def next_states(self, move: Transition) -> list[Formula]:
        raise NotImplementedError

    def set_states(
        self, run: RunLayerContext, move: Transition, hidden: Formula, *others: Formula
    ) -> Op:
        hidden = dropout(run, hidden, self.dropout_rate, move.after[0], f"{move.prefix}mask", 1)
        return assign_all(dict(zip(move.after, (hidden, *others), strict=True)))

    def squash(self, x: Term) -> Formula:
        return FUNCTIONS[self.hidden_state_activation](value(x))


class Rnn(Recurrence):
    gate_count = 1

    def next_states(self, move: Transition) -> list[Formula]:
        return [self.squash(move.gates)]


class Gated(Recurrence):
    recurrent_activation: FunctionName = "sigmoid"

    def gate(self, x: Term) -> Formula:
        return FUNCTIONS[self.recurrent_activation](value(x))


class Lstm(Gated):
    gate_count, state_count, has_half_weights = 4, 2, True

    def next_states(self, move: Transition) -> list[Formula]:
        i, f, g, o = move.gates.parts(2, 4)
        cell = self.gate(f) * move.before[1] + self.gate(i) * self.squash(g)
        return [self.gate(o) * self.squash(cell), cell]


class Gru(Gated):
    reset_after: Flag = True

    gate_count = 3

    def input_biases(self) -> tuple[str, ...]:
        return ("bias_h", "bias_ih") if self.reset_after else super().input_biases()

    def step(self, run: RunLayerContext, move: Transition) -> Ops:
        (hidden,), prefix = move.before, move.prefix
        projection, (z, r, g) = self.projections[f"{prefix}hh"], move.gates.parts(2, 3)
        if self.reset_after:
            own = run.tensor(f"{prefix}hidden_gates", move.gates.shape)
            yield from projection.multiply(run, own, hidden, run.weights.get(f"{prefix}bias_hh"))
            own_z, own_r, own_g = map(value, own.parts(2, 3))
            keep, candidate = self.gate(own_z + z), self.squash(self.gate(own_r + r) * own_g + g)
        else:
            reset, both = run.tensor(f"{prefix}reset", hidden.shape), range(2 * self.unit)
            z_and_r, last = move.gates.slice(2, both), range(2 * self.unit, 3 * self.unit)
            yield from projection.multiply(run, z_and_r, hidden, accumulate=True, columns=both)
            yield assign(reset, self.gate(r) * hidden)
            yield from projection.multiply(run, g, reset, accumulate=True, columns=last)
            keep, candidate = self.gate(z), self.squash(g)
        yield self.set_states(run, move, keep * (value(hidden) - candidate) + candidate)


class Cell(Recurrence):
    def finalize(self, init: InitLayerContext) -> list[Shape]:
        init.expect(0, "the input", 1, 1, None)
        for state in range(self.state_count):
            init.expect(1 + state, "a state", 1, 1, self.unit)
        self.request_weights(init)
        return init.inputs[1:]

    def forward(self, run: RunLayerContext) -> Ops:
        (x, *before), after = (
            [v.transpose(1, 0, 3) for v in views] for views in (run.inputs, run.outputs)
        )
        gates = run.tensor("gates", (1, run.batch, self.gate_count * self.unit))
        yield from self.project_input(run, "", gates, x)
        yield from self.step(run, Transition("", gates, before, after))


class RnnCell(Cell, Rnn, names="rnncell"):
    """One step of `rnn`: from x and h, the next h."""

    input_counts = range(2, 3)


class GruCell(Cell, Gru, names="grucell"):
    """One step of `gru`: from x and h, the next h."""

    input_counts = range(2, 3)


class LstmCell(Cell, Lstm, names="lstmcell"):
    """One step of `lstm`: from x, h and c, the next h and c."""

    input_counts = range(3, 4)


class ZoneoutLstmCell(LstmCell, names="zoneout_lstmcell"):
    """An `lstmcell` in which, in training, each value of h and c stays as it was with its rate.

    Otherwise old and new are mixed by the rate. With `test`, two more weights hold the masks for
    each of `max_timestep` steps and each sample of a batch, and 1 takes the new value.
    """

    hidden_state_zoneout_rate: Probability = 0.0
    cell_state_zoneout_rate: Probability = 0.0
    max_timestep: Count = 1
    timestep: Index = 0
    test: Flag = False

    has_half_weights = False

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        shapes = super().finalize(init)
        if self.test and self.timestep >= self.max_timestep:
            raise init.error("timestep", "'timestep' must be below 'max_timestep'")
        for name in self._rates() if self.test else ():
            shape = (self.max_timestep, init.batch_size, self.unit)
            init.request_weight(name, shape, "ones", has_gradient=False)
        return shapes

    def set_states(
        self, run: RunLayerContext, move: Transition, hidden: Formula, *others: Formula
    ) -> Op:
        mixed = []
        for new, old, (name, rate) in zip(
            (hidden, *others), move.before, self._rates().items(), strict=True
        ):
            share: Term = 1 - rate
            if run.training and self.test:
                steps = range(self.timestep, self.timestep + 1)
                share = run.weights[name].slice(0, steps).slice(1, run.samples)
            elif run.training and rate:
                share = if_greater(rate, run.noise(name, old, batch_axis=1), 0, 1)
            mixed.append(new if share == 1 else (new - old) * share + old)
        return super().set_states(run, move, *mixed)

    def _rates(self) -> Mapping[str, float]:
        return {
            "hidden_state_zoneout_mask": self.hidden_state_zoneout_rate,
            "cell_state_zoneout_mask": self.cell_state_zoneout_rate,
        }
