"""The stages from a model's steps to its object file and header."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nntcli.exchange.c.header import Header
from nntcli.exchange.c.image import ImageWriter
from nntcli.exchange.c.interface import functions_of
from nntcli.exchange.c.object_file import join_kernels, object_file
from nntcli.exchange.c.planning import ObjectPlanning, program_bytes
from nntcli.exchange.c.steps import ExportedSteps
from nntcli.executable.format import PoolKind
from nntcli.executable.target import baseline_of
from nntcli.kernels.cache import KernelCache
from nntcli.ops.tensor import View
from nntcli.training.planning import unmet
from nntcli.weights.checkpoint import Checkpoint

THREAD_KERNELS = ("run_worker", "run_prefetcher")
"""The other EXECUTOR_KERNELS are inlined into the C functions."""


class Built(NamedTuple):
    object_file: bytes
    header: str
    memory_bytes: int  # that `net_open` takes, with the model's number of threads
    swap_file_bytes: int
    slowdown: float  # of the first step, because of the budget
    piece: int  # the samples that go through the graph together, or 0 unless a batch is split
    schedule_steps: int  # the length of the run, or 0 unless the schedule depends on it


def build(
    prefix: str,
    steps: ExportedSteps,
    saved: Checkpoint,
    constants: Mapping[View, NDArray[Any]],
    kernels: KernelCache,
) -> Built:
    """`saved` outlines what `net_save` writes. `constants` are the controls' first values."""
    model, planning, functions = steps.model, ObjectPlanning(steps), functions_of(steps)
    budget, baseline = model.spec.model.memory_budget, baseline_of(kernels.target)
    while True:
        # Plans are chosen by estimates, but only the linked object is accepted or refused.
        fitting = planning.choose()
        run, summary = fitting or planning.smallest()
        linked = planning.link(run, kernels)
        called = [pool.name for pool in linked.executable.pools if pool.kind is PoolKind.CODE]
        interface = kernels.for_target(baseline).get(function.name for function in functions)
        code = join_kernels(kernels.get([*called, *THREAD_KERNELS]) | interface)
        image = ImageWriter(steps, linked, code.offsets, saved).write(constants)
        layout = image.record.layout
        memory_bytes = layout.workspaces + model.threads * layout.workspace_bytes
        peak = program_bytes(steps) + len(code.content) + len(image.content) + memory_bytes
        if not budget or peak <= budget:
            break
        if not fitting:
            raise unmet(steps.first_job.model, peak)
        planning.other_bytes += peak - summary.peak

    run_steps = model.optimizer.run_steps
    schedule_steps = int(constants[run_steps][0]) if run_steps and run_steps in constants else 0
    header = Header(prefix, steps, image.record, kernels.target).text(functions, schedule_steps)
    content = object_file(prefix, functions, code, image, baseline)
    options = summary.options
    piece = options.piece if options and options.piece < steps.first_job.batch else 0
    return Built(
        content, header, memory_bytes, run.swap_file_bytes, summary.slowdown, piece, schedule_steps
    )
