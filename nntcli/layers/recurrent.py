"""Recurrent layers over whole sequences: 1:T:F becomes 1:1:unit, or 1:T:unit."""

from typing import Any, Literal

from nntcli.config.values import Count, Flag, Shape
from nntcli.layers.cells import Gru, Lstm, Recurrence, Rnn, Transition
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import SUMMARY, Ops
from nntcli.ops.dtypes import BFLOAT16, FLOAT32
from nntcli.ops.map import assign
from nntcli.ops.scan import Scan, backwards
from nntcli.ops.tensor import View


class Sequential(Recurrence):
    """Runs a recurrence over a whole sequence, in one direction or in both."""

    return_sequences: Flag = False
    """Whether to output h at every step, and not only at the last."""
    bidirectional: Flag = False
    """Whether a second pass reads the sequence backwards, which doubles the width."""

    def prefixes(self) -> tuple[str, ...]:
        return ("", "reverse_") if self.bidirectional else ("",)

    @property
    def has_reverse_summary(self) -> bool:
        """Whether the output has the reverse direction's last state, and no earlier one."""
        return self.bidirectional and not self.return_sequences

    @property
    def reverse_reads_one_step(self) -> bool:
        return False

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
        """x is [steps, batch, width]. The reverse direction is the one that has a prefix."""

        def in_order(view: View) -> View:
            return backwards(view) if prefix else view

        if prefix and self.reverse_reads_one_step:
            x = x.slice(0, range(x.shape[0])[-1:])
        steps = x.shape[0]
        # The gates are the largest tensor by far. Float16 could overflow, and the states are sums.
        dtype = BFLOAT16 if run.dtype is BFLOAT16 else FLOAT32
        width = self.gate_count * self.unit
        gates = run.tensor(f"{prefix}gates", (steps, run.batch, width), dtype=dtype)
        yield from self.project_input(run, prefix, gates, x)

        # Step t reads row t of each state and writes row t + 1.
        shape = (steps + 1, run.batch, self.unit)
        states = {name: run.tensor(prefix + name, shape) for name in self.state_names}
        for name, state in states.items():
            yield assign(state.slice(0, range(1)), run.caches.get(name, 0))
        before = [state.slice(0, range(steps)) for state in states.values()]
        after = [state.slice(0, range(1, steps + 1)) for state in states.values()]
        yield Scan(tuple(self.step(run, Transition(prefix, in_order(gates), before, after))))

        returned_steps = range(steps - out.shape[0], steps)
        yield assign(in_order(out), after[0].slice(0, returned_steps))
        for name, cache in run.caches.items():
            yield assign(cache.split(0, 1), states[name].slice(0, range(steps, steps + 1)))

    def increment(self, init: InitLayerContext) -> int | None:
        if self.bidirectional or init.position_axes != [2]:
            raise init.cannot_increment("it looks at later positions")
        for name in self.state_names:
            init.request_cache(name, (self.unit,))
        return 2 if self.return_sequences else SUMMARY


class RnnLayer(Sequential, Rnn, names="rnn"):
    """A simple recurrent layer, which reads a sequence row by row and keeps a state h.

    h' = tanh(x @ weight_ih + h @ weight_hh + bias), from h = 0. A sequence 1:T:F becomes the last
    h, 1:1:unit, or with `return_sequences` all of them, 1:T:unit.

    `bidirectional` puts the reverse pass beside it along W, aligned by position. Without
    `return_sequences`, each half is the h of a pass that has read the whole sequence. `lora_rank`
    adapts both matrices.
    """


class GruLayer(Sequential, Gru, names="gru"):
    """A gated recurrent unit, which remembers for longer than `rnn` and has the same shapes.

    From the update gate z, the reset gate r and the candidate g, h' = z * h + (1 - z) * g.
    """


class LstmLayer(Sequential, Lstm, names="lstm"):
    """A long short-term memory, which remembers for longer than `rnn` and has the same shapes.

    It keeps a second state c. From the gates i, f and o and the candidate g, c' = f * c + i * g,
    and h' = o * tanh(c').
    """

    reverse_summary: Literal["whole_sequence", "last_step"] = "whole_sequence"
    """What the reverse pass reads if the layer is bidirectional and has no `return_sequences`: the
    whole sequence, or only its last step, as in NNTrainer."""
    max_timestep: Count | None = None
    """It has no effect, and is accepted because NNTrainer's files have it."""

    @property
    def reverse_reads_one_step(self) -> bool:
        return self.has_reverse_summary and self.reverse_summary == "last_step"

    def unusual(self) -> dict[str, Any]:
        # Resuming compares these with a saved record, where no `reverse_summary` means `last_step`.
        values = super().unusual()
        values.pop("reverse_summary", None)
        if self.has_reverse_summary and not self.reverse_reads_one_step:
            values["reverse_summary"] = self.reverse_summary
        return values
