"""Measures how fast a run's threads can multiply. Only a profile imports this."""

from collections.abc import Collection
from time import perf_counter

from nntcli.engine import Engine
from nntcli.kernels.peak.schedule import PEAKS, Peak
from nntcli.memory.pool import allocate_each
from nntcli.ops.tensor import Role, new_tensor

THREAD_TASKS = 16  # so that a thread which starts late holds up little
ROUNDS = 2**15  # a task then takes 0.1 to 1 ms
ATTEMPTS = 20  # the quickest counts, since other work can only slow one down


def peak_rates(engine: Engine, types: Collection[str]) -> dict[str, float]:
    """The operations per second in each of those types."""
    engine.require_kernels(PEAKS[name].kernel for name in types)
    return {name: _measure(engine, PEAKS[name]) for name in types}


def _measure(engine: Engine, peak: type[Peak]) -> float:
    counts = new_tensor("flops", (THREAD_TASKS * engine.threads,), Role.ACTIVATION)
    memory = allocate_each([counts.tensor])
    program, flops_done = engine.load_ops([peak(counts, ROUNDS)], memory), memory.array(counts)
    seconds = []
    for _ in range(ATTEMPTS):
        flops_done[:] = 0
        start = perf_counter()
        program.run()
        seconds.append(perf_counter() - start)
    return float(flops_done.sum()) / min(seconds)
