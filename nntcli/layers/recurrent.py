"""Recurrent layers over whole sequences: 1:T:F becomes 1:1:unit, or 1:T:unit."""

from nntcli.config.values import Count, Flag, Shape
from nntcli.layers.cells import Gru, Lstm, Recurrence, Rnn, Transition
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import SUMMARY, Ops
from nntcli.ops.map import assign
from nntcli.ops.scan import Scan, backwards
from nntcli.ops.tensor import View


class Sequential(Recurrence):
    return_sequences: Flag = False

    def prefixes(self) -> tuple[str, ...]:
        """One for each direction."""
        return ("",)

    def finalize(self, init: InitLayerContext) -> Shape:
        init.expect(0, "the input", 1, None, None)
        for prefix in self.prefixes():
            self.request_weights(init, prefix)
        steps = init.input.height if self.return_sequences else 1
        return Shape(1, steps, self.unit * len(self.prefixes()))

    def forward(self, run: RunLayerContext) -> Ops:
        outputs = run.output.transpose(2, 0, 3).parts(2, len(self.prefixes()))
        for prefix, out in zip(self.prefixes(), outputs, strict=True):
            yield from self._direction(run, prefix, out, run.input.transpose(2, 0, 3))

    def _direction(self, run: RunLayerContext, prefix: str, out: View, x: View) -> Ops:
        if prefix and not self.return_sequences:  # as in NNTrainer, it sees only the last input
            x = x.slice(0, range(x.shape[0])[-1:])
        steps, in_order = x.shape[0], backwards if prefix else lambda view: view
        gates = run.tensor(f"{prefix}gates", (steps, run.batch, self.gate_count * self.unit))
        yield from self.project_input(run, prefix, gates, x)

        shape = (steps + 1, run.batch, self.unit)
        states = {n: run.tensor(prefix + n, shape) for n in ("hidden", "cell")[: self.state_count]}
        for name, state in states.items():
            yield assign(state.slice(0, range(1)), run.caches.get(name, 0))
        before, after = ([s.slice(0, range(t, t + steps)) for s in states.values()] for t in (0, 1))
        yield Scan(tuple(self.step(run, Transition(prefix, in_order(gates), before, after))))

        yield assign(in_order(out), after[0].slice(0, range(steps)[-out.shape[0] :]))
        for name, cache in run.caches.items():
            yield assign(cache.split(0, 1), states[name].slice(0, range(steps, steps + 1)))

    def increment(self, init: InitLayerContext) -> int | None:
        if len(self.prefixes()) > 1 or init.position_axes != [2]:
            raise init.cannot_increment("it looks at later positions")
        for name in ("hidden", "cell")[: self.state_count]:
            init.request_cache(name, (self.unit,))
        return 2 if self.return_sequences else SUMMARY


class RnnLayer(Sequential, Rnn, names="rnn"):
    """h' = tanh(x @ weight_ih + h @ weight_hh + bias), from h = 0.

    1:T:F becomes the last h, 1:1:unit, or with `return_sequences` all of them, 1:T:unit. There
    are two biases, or with `integrate_bias` one. Dropout masks h at each step.
    """


class GruLayer(Sequential, Gru, names="gru"):
    """Like `rnn`, with the gates z, r and g: h' = z * h + (1 - z) * g.

    With `reset_after`, r multiplies h's part of g after the product; otherwise it multiplies h.
    """


class LstmLayer(Sequential, Lstm, names="lstm"):
    """Like `rnn`, with the gates i, f, g and o: c' = f * c + i * g, and h' = o * tanh(c').

    `bidirectional` adds a reverse pass beside it, aligned by position. As in NNTrainer, without
    `return_sequences` that half has seen only the last input. `max_timestep` has no effect.
    """

    bidirectional: Flag = False
    max_timestep: Count | None = None

    def prefixes(self) -> tuple[str, ...]:
        return ("", "reverse_") if self.bidirectional else ("",)
