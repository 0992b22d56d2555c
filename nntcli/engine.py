"""Joins the compiler to the runtime, for code that is built in order to run here and now."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from nntcli import system
from nntcli.config.source import Notice
from nntcli.executable.format import EXECUTOR_KERNELS, Location, Pool, PoolKind
from nntcli.executable.target import check_runnable
from nntcli.kernels.cache import KernelCache, Progress, chosen_target
from nntcli.linker import PlacedStep, link
from nntcli.memory.pool import Memory
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import View
from nntcli.runtime.loading import Program, Runtime
from nntcli.runtime.pools import LoadedPool, TensorPool


class Engine(Runtime):
    """A runtime that also has the kernels for this machine."""

    def __init__(
        self,
        threads: int,
        notice: Notice = lambda message: None,
        is_timed: bool = False,
        progress: Progress = lambda what, share: None,
    ) -> None:
        """`notice` shows the user a message, such as that kernels are being compiled."""
        super().__init__(threads, is_timed)
        self.notice, self._progress = notice, progress

    @cached_property
    def kernel_cache(self) -> KernelCache:
        target = chosen_target()
        hint = (
            "Only `nntcli compile` works for another CPU. Unset it, or use one of: "
            f"{', '.join(system.cpu_families())}."
        )
        check_runnable(target, "NNTCLI_CPU", hint)
        return KernelCache(target, self.notice, self._progress)

    def require_kernels(self, names: Iterable[str]) -> None:
        """Name all that a run needs at once, so that the kernel compiler starts only once."""
        self.kernel_cache.get([*names, *EXECUTOR_KERNELS])

    def load_ops(self, ops: Sequence[Op], memory: Memory, workspace: View | None = None) -> Program:
        """Links and loads ops whose tensors already have memory."""
        pools: dict[LoadedPool, Pool] = {}
        locations = {}
        for tensor, (loaded, offset) in memory.places.items():
            if loaded not in pools:
                pools[loaded] = _describe(loaded, f"pool {len(pools)}")
            locations[tensor] = Location(pools[loaded], offset)
        placed = PlacedStep(Step(list(ops), [], [], []), locations, workspace)
        executable = link({"ops": placed}, [], self.kernel_cache, self.threads)
        given = {pool: loaded for loaded, pool in pools.items()}
        return self.load(executable, given).program("ops")


def _describe(loaded: LoadedPool, name: str) -> Pool:
    if isinstance(loaded, TensorPool):
        return Pool(name, PoolKind.MEMORY, len(loaded.pages))
    return Pool(name, PoolKind.FILE)
