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
from nntcli.layers.weight import Use
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import Formula, Term, if_greater, total, value
from nntcli.ops.map import assign, assign_all
from nntcli.ops.op import Op
from nntcli.ops.tensor import PLAIN, View


class Transition(NamedTuple):
    """The views that a time step reads and writes."""

    prefix: str  # of the names of one direction's weights and tensors
    gates: View  # starts as the input's projection plus the biases
    before: list[View]  # the states; the hidden state comes first
    after: list[View]


class Recurrence(ProjectingLayer):
    """The base of cells and of layers over sequences. A subclass gives `next_states` or `step`."""

    unit: Count
    """The width of the hidden state h."""
    hidden_state_activation: FunctionName = "tanh"
    """The function that takes the place of tanh in the layer's formula."""
    integrate_bias: Flag = False
    """Whether there is one bias, and not one for the input and one for h."""
    dropout_rate: Fraction = 0.0
    """In training, the probability that a value of h is zeroed at each step."""

    gate_count: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]] = ("hidden",)
    follows_weight_dtype: ClassVar[bool] = False  # if not, weights are float32, as in NNTrainer

    @property
    def state_count(self) -> int:
        return len(self.state_names)

    def prefixes(self) -> tuple[str, ...]:
        """The prefix of each direction's weight names."""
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
        if not self.follows_weight_dtype:
            init.weight_dtype = FLOAT32
        of_input, of_hidden = (self.projections[prefix + name] for name in ("ih", "hh"))
        self.request_projection(init, of_input, init.input.width, width)
        self.request_projection(init, of_hidden, self.unit, width, use=Use.FACTOR)
        biases = ("bias_h",) if self.integrate_bias else ("bias_ih", "bias_hh")
        for name in biases:
            self.request_bias(init, prefix + name, width, has_gradient=not self.lora_rank)

    def input_biases(self) -> tuple[str, ...]:
        """Those of these biases that the layer has are added to the input's projection."""
        return "bias_h", "bias_ih", "bias_hh"

    def project_input(self, run: RunLayerContext, prefix: str, gates: View, x: View) -> Ops:
        """gates = x @ weight_ih + biases, for all time steps at once."""
        names = [prefix + name for name in self.input_biases()]
        biases = [run.weights[name] for name in names if name in run.weights]
        bias = None
        if biases:
            bias = run.tensor(f"{prefix}bias", biases[0].shape)
            yield assign(bias, total(biases))
        yield from self.projections[f"{prefix}ih"].multiply(run, gates, x, bias)

    def step(self, run: RunLayerContext, transition: Transition) -> Ops:
        projection = self.projections[f"{transition.prefix}hh"]
        yield from projection.multiply(run, transition.gates, transition.before[0], accumulate=True)
        yield self.set_states(run, transition, *self.next_states(transition))

    def next_states(self, transition: Transition) -> list[Formula]:
        raise NotImplementedError

    def set_states(
        self, run: RunLayerContext, transition: Transition, hidden: Formula, *others: Formula
    ) -> Op:
        hidden = dropout(
            run, hidden, self.dropout_rate, transition.after[0], f"{transition.prefix}mask", 1
        )
        return assign_all(dict(zip(transition.after, (hidden, *others), strict=True)))

    def activate(self, x: Term) -> Formula:
        return FUNCTIONS[self.hidden_state_activation](value(x))


class Rnn(Recurrence):
    gate_count = 1

    def next_states(self, transition: Transition) -> list[Formula]:
        return [self.activate(transition.gates)]


class Gated(Recurrence):
    recurrent_activation: FunctionName = "sigmoid"
    """The function of the gates."""

    def gate(self, x: Term) -> Formula:
        return FUNCTIONS[self.recurrent_activation](value(x))


class Lstm(Gated):
    gate_count = 4
    state_names = ("hidden", "cell")
    follows_weight_dtype = True

    def next_states(self, transition: Transition) -> list[Formula]:
        i, f, g, o = transition.gates.parts(2, 4)
        cell = self.gate(f) * transition.before[1] + self.gate(i) * self.activate(g)
        return [self.gate(o) * self.activate(cell), cell]


class Gru(Gated):
    reset_after: Flag = True
    """Whether the reset gate r is applied after h is multiplied by its matrix, as in PyTorch, and
    not before."""

    gate_count = 3

    def input_biases(self) -> tuple[str, ...]:
        return ("bias_h", "bias_ih") if self.reset_after else super().input_biases()

    def step(self, run: RunLayerContext, transition: Transition) -> Ops:
        (hidden,), prefix = transition.before, transition.prefix
        projection, (z, r, g) = self.projections[f"{prefix}hh"], transition.gates.parts(2, 3)
        if self.reset_after:
            hidden_gates = run.tensor(f"{prefix}hidden_gates", transition.gates.shape)
            bias = run.weights.get(f"{prefix}bias_hh")
            yield from projection.multiply(run, hidden_gates, hidden, bias)
            hidden_z, hidden_r, hidden_g = map(value, hidden_gates.parts(2, 3))
            keep = self.gate(hidden_z + z)
            candidate = self.activate(self.gate(hidden_r + r) * hidden_g + g)
        else:
            first_two, last = range(2 * self.unit), range(2 * self.unit, 3 * self.unit)
            z_and_r = transition.gates.slice(2, first_two)
            reset = run.tensor(f"{prefix}reset", hidden.shape)
            yield from projection.multiply(run, z_and_r, hidden, accumulate=True, columns=first_two)
            yield assign(reset, self.gate(r) * hidden)
            yield from projection.multiply(run, g, reset, accumulate=True, columns=last)
            keep, candidate = self.gate(z), self.activate(g)
        yield self.set_states(run, transition, keep * (value(hidden) - candidate) + candidate)


class Cell(Recurrence):
    def finalize(self, init: InitLayerContext) -> list[Shape]:
        init.expect(0, "the input", 1, 1, None)
        for state in range(self.state_count):
            init.expect(1 + state, "a state", 1, 1, self.unit)
        self.request_weights(init)
        return init.inputs[1:]

    def forward(self, run: RunLayerContext) -> Ops:
        x, *before = [view.transpose(1, 0, 3) for view in run.inputs]
        after = [view.transpose(1, 0, 3) for view in run.outputs]
        gates = run.tensor("gates", (1, run.batch, self.gate_count * self.unit))
        yield from self.project_input(run, "", gates, x)
        yield from self.step(run, Transition("", gates, before, after))


class RnnCell(Cell, Rnn, names="rnncell"):
    """Takes one time step of `rnn`. It reads x and the state h, and outputs the next h."""

    input_counts = range(2, 3)


class GruCell(Cell, Gru, names="grucell"):
    """Takes one time step of `gru`. It reads x and the state h, and outputs the next h."""

    input_counts = range(2, 3)


class LstmCell(Cell, Lstm, names="lstmcell"):
    """Takes one time step of `lstm`. From x and the states h and c, it outputs the next h and c."""

    input_counts = range(3, 4)


class ZoneoutLstmCell(LstmCell, names="zoneout_lstmcell"):
    """An `lstmcell` that is regularized by keeping random values of its states as they were.

    Outside training, the old and the new states are mixed by the rates instead.
    """

    hidden_state_zoneout_rate: Probability = 0.0
    """In training, the probability that a value of h stays as it was."""
    cell_state_zoneout_rate: Probability = 0.0
    """In training, the probability that a value of c stays as it was."""
    max_timestep: Count = 1
    """With `test`, the number of time steps that the masks cover."""
    timestep: Index = 0
    """With `test`, the time step of this cell, counted from 0."""
    test: Flag = False
    """Whether two more weights hold the masks, for each time step and each sample of a batch. A 1
    in a mask takes the new value."""

    follows_weight_dtype = False

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        shapes = super().finalize(init)
        if not self.test:
            return shapes
        if self.timestep >= self.max_timestep:
            raise init.error("timestep", "'timestep' must be below 'max_timestep'")
        for name in self._rates():
            shape = (self.max_timestep, init.batch_size, self.unit)
            init.request_weight(name, shape, "ones", has_gradient=False)
        return shapes

    def set_states(
        self, run: RunLayerContext, transition: Transition, hidden: Formula, *others: Formula
    ) -> Op:
        mixed = []
        for new, old, (name, rate) in zip(
            (hidden, *others), transition.before, self._rates().items(), strict=True
        ):
            share: Term = 1 - rate  # of the new value
            if run.training and self.test:
                steps = range(self.timestep, self.timestep + 1)
                share = run.weights[name].slice(0, steps).slice(1, run.samples)
            elif run.training and rate:
                share = if_greater(rate, run.noise(name, old, batch_axis=1), 0, 1)
            mixed.append(new if share == 1 else (new - old) * share + old)
        return super().set_states(run, transition, *mixed)

    def _rates(self) -> Mapping[str, float]:
        return {
            "hidden_state_zoneout_mask": self.hidden_state_zoneout_rate,
            "cell_state_zoneout_mask": self.cell_state_zoneout_rate,
        }
