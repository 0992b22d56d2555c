"""Ops bound to addresses, ready to be run again and again."""

from collections.abc import Sequence

from nntcli.memory.pool import Memory
from nntcli.ops.op import Op
from nntcli.ops.tensor import View
from nntcli.runtime.engine import Engine, Words


class Program:
    def __init__(
        self, engine: Engine, ops: Sequence[Op], memory: Memory, workspace: View | None = None
    ) -> None:
        """`workspace` has a row for each thread, as long as any op needs."""
        engine.load(op.kernel for op in ops)
        self._engine, self._memory = engine, memory
        self._arguments = [self._bind(op) for op in ops]
        scratch = (memory.address(workspace), 4 * workspace.strides[0]) if workspace else (0, 0)
        self._calls = Words(  # in the order of `Call`
            word
            for op, arguments in zip(ops, self._arguments, strict=True)
            for word in (engine.kernels[op.kernel].address, arguments.address, op.tasks, *scratch)
        )
        self._lead = engine.arguments("lead", calls=self._calls.address, count=len(ops))

    def run(self) -> None:
        self._engine.lead(self._lead)

    def _bind(self, op: Op) -> Words:
        def argument(name: str) -> object:
            value = self._engine.shared_arguments.get(name) or getattr(op, name)
            if isinstance(value, View):
                return self._memory.address(value)
            return 0 if value is None else value

        return Words(map(argument, self._engine.kernels[op.kernel].parameters))
