import numpy as np
import pytest

from nntcli.engine import Engine
from nntcli.memory.pool import allocate_each
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.tensor import Role, new_tensor


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_every_task_runs_exactly_once_and_in_order(threads):
    total, one = (new_tensor(name, (100_000,), Role.ACTIVATION) for name in "ab")
    memory = allocate_each([total.tensor, one.tensor])
    memory.array(one)[:] = 1
    with Engine(threads) as engine:
        program = engine.load_ops([assign(total, value(total) + one)] * 100, memory)
        for _ in range(50):
            program.run()
    assert set(memory.array(total)) == {5000}


def test_denormals_are_zero_in_kernels_but_not_in_python(engine):
    out, tiny = (new_tensor(name, (200_000,), Role.ACTIVATION) for name in "ab")
    memory = allocate_each([out.tensor, tiny.tensor])
    memory.array(tiny)[:] = 1e-40
    engine.load_ops([assign(out, value(tiny) + tiny)], memory).run()
    assert not memory.array(out).any()
    assert np.float32(1e-40) * np.float32(2) > 0
