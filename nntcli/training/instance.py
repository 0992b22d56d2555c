"""An Instance is a model that is ready to run: planned, compiled, loaded and given its memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from nntcli import system
from nntcli.compiler import build_executable
from nntcli.data.loader import LOADER_KERNELS, Loader
from nntcli.engine import Engine
from nntcli.errors import InputError, RunError
from nntcli.executable.format import Executable, Location, Pool, PoolKind
from nntcli.graph.lowering import Mode
from nntcli.layers.weight import Weight
from nntcli.memory.manager import Manager, PoolLayout
from nntcli.memory.swap_file import open_swap_file
from nntcli.ops.controls import BAD_INDEX, BAD_TRANSFER, CLOCK
from nntcli.ops.dtypes import BFLOAT16, FLOAT32
from nntcli.ops.gather import EXACT_HALF_INDICES, EXACT_INDICES
from nntcli.ops.map import Map
from nntcli.ops.op import Op
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import View
from nntcli.runtime.loading import LoadedExecutable
from nntcli.runtime.pools import FilePool
from nntcli.training.footprint import NOISE_BYTES, add_to_runtime
from nntcli.training.frozen import dtypes_of, in_own_file
from nntcli.training.jobs import Job, PlanSummary
from nntcli.training.lasting import ManagedValues
from nntcli.training.model import Model
from nntcli.training.planning import Planning, measured_peak
from nntcli.weights.checkpoint import Checkpoint
from nntcli.weights.loading import WeightSource, load
from nntcli.weights.tensor_file import StoredValues, TensorFile
from nntcli.weights.values import Array, Values
from nntcli.wording import size_text

INITIALIZE_WEIGHTS, INITIALIZE_MASTERS = "initialize weights", "initialize masters"
"""Entry points. Each has a segment for every tensor that it sets, under that tensor's name."""

Compiled = tuple[PoolLayout, Executable]

INEXACT_INDEX_HINTS = {
    EXACT_INDICES: "Indices are float32, which rounds larger ones. Use several smaller tables.",
    EXACT_HALF_INDICES: "If the table is larger, a float16 layer has rounded the index.",
    BFLOAT16.exact_integers: "If the table is larger, a cast to BF16 has rounded the index.",
}


class BoundStep:
    """A step that is bound to memory: its program, and arrays for its inputs and results."""

    def __init__(
        self,
        loaded: LoadedExecutable,
        entry_point: str,
        size: int,
        place_of: Callable[[int], str],
        loader: Loader | None,
    ) -> None:
        """`place_of` says, for an error message, where a sample of the batch came from.

        Without a `loader`, the caller fills the inputs and labels of all `size` samples.
        """
        self._loaded, self.size, self._place_of, self._loader = loaded, size, place_of, loader
        faults = [loaded.executable.tensors[view.tensor.name] for view in (BAD_INDEX, BAD_TRANSFER)]
        self.program = loaded.program(entry_point, faults)
        self._bad_index, self._bad_transfer = map(loaded.array, faults)
        entry = self.program.entry
        self._pieces = list(entry.segments.values())
        if loader:
            loader.feed(size, entry, loaded)
        self.inputs: list[Array] = list(map(loaded.array, entry.inputs))
        self.labels: list[Array] = list(map(loaded.array, entry.labels))
        self.outputs: list[Array] = list(map(loaded.array, entry.outputs))

    def run(self) -> None:
        if self._pieces:
            self._run_pieces()
        else:
            self.program.run()
        if descriptor := self._bad_transfer[0]:
            raise self._loaded.file(descriptor).failure
        if limit := self._bad_index[0]:
            cause = f"an index that the model receives or works out is not from 0 to {limit - 1}"
            hint = INEXACT_INDEX_HINTS.get(int(limit), "")
            self._bad_index[0] = 0
            raise InputError(self._place_of(self._bad_index[1]), cause, hint)

    def with_texts(self, count: int) -> "BoundStep":
        """The step as seen when that many slots are used: without the results of the others."""
        step = copy(self)
        step.size = count
        step.labels = [label[:count] for label in self.labels]
        step.outputs = [output[:count] for output in self.outputs]
        return step

    def _run_pieces(self) -> None:
        """The first piece of the batch is already loaded."""
        assert self._loader
        for number, calls in enumerate(self._pieces):
            if number:
                self._loader.load(self.size, number)
            self.program.run_segment(calls)


class Instance:
    """It keeps the Executable. The ops and their plans are dropped once the steps are bound."""

    def __init__(
        self, engine: Engine, jobs: Sequence[Job], weights: WeightSource | None = None
    ) -> None:
        """Loads the `weights`. Those that they do not supply must then be initialized."""
        self.model, self.engine = jobs[0].model, engine
        self.entry_points = _name_entry_points(jobs)
        self.frozen = in_own_file(self.model, weights)
        """The weights that the run never changes and that a file holds. This keeps it open."""
        self._rounded = {w.name: w for w in self.model.graph.weights if w.is_rounded}
        self._unrounded: dict[str, Values] = {}  # what each of those was made from
        engine.resources.callback(self.frozen.clear)
        engine.resources.callback(self._unrounded.clear)
        engine.resources.callback(system.note_peak)
        needs_initializers = self.model.mode is Mode.TRAIN or not weights or bool(weights.fresh)
        while not self._set_up(jobs, needs_initializers):
            continue
        if weights:
            self.load_weights(weights)

    def bind(
        self,
        job: Job,
        place_of: Callable[[int], str] = "sample {}".format,
        loader: Loader | None = None,
    ) -> BoundStep:
        return BoundStep(self._load(), self.entry_points[job], job.batch, place_of, loader)

    def checkpoint(self, with_state: bool) -> Checkpoint:
        """To read between steps. Weights that the run has rounded have their float values."""
        held = self.model.checkpoint(self.values_of, with_state)
        return replace(held, weights=held.weights | self._unrounded)

    def values_of(self, view: View) -> Values:
        """A weight or a part of the optimizer's state, as the run holds it."""
        name = view.tensor.name
        if name in self.manager.layout.streamed:
            return StoredValues(name, self.frozen[name], view.tensor.dtype)
        if name in self._rounded and self._rounded[name].is_packed:
            from nntcli.training.rounded import PackedValues  # a float32 run needs none of it

            return PackedValues(self.manager, self._rounded[name])
        return ManagedValues(self.manager, view)

    def load_weights(self, weights: WeightSource) -> None:
        held = self.model.checkpoint(self.values_of, weights.has_state)
        load(weights, held, self.manager.layout.streamed)
        for name in self._rounded.keys() & weights.tensors.keys():
            self._unrounded[name] = StoredValues(name, weights.tensors[name], FLOAT32)

    def initialize_weights(self, names: Collection[str] | None = None) -> None:
        """Gives the named weights, or all of them, their initial values."""
        if names is None:
            self._initialize(INITIALIZE_WEIGHTS, None)
        elif plain := [name for name in names if name not in self._rounded]:
            self._initialize(INITIALIZE_WEIGHTS, plain)
        for name, weight in self._rounded.items():
            if names is None or name in names:
                self._initialize_rounded(weight)

    def initialize_masters(self) -> None:
        """Copies the weights to the optimizer's masters, and to its raw weights if it averages."""
        self._initialize(INITIALIZE_MASTERS, None)

    def _initialize_rounded(self, weight: Weight) -> None:
        from nntcli.training.rounded import InitialValues

        self._unrounded[weight.name] = InitialValues(self.engine, weight, self.array(CLOCK))
        self.values_of(weight.view).copy_from(self._unrounded[weight.name])

    def _initialize(self, entry_point: str, names: Collection[str] | None) -> None:
        loaded = self._load()  # anew, so that the workspace is freed afterwards
        program = loaded.program(entry_point)
        if names is None:
            program.run()
        else:
            for name in names:
                program.run_segment(program.entry.segments[name])
        if descriptor := self.array(BAD_TRANSFER)[0]:
            raise loaded.file(descriptor).failure

    def _load(self) -> LoadedExecutable:
        return self.engine.load(self.executable, self.manager.pools)

    def _set_up(self, jobs: Sequence[Job], needs_initializers: bool) -> bool:
        """Plans, compiles and binds the steps. Returns False if they then exceed the budget.

        In that case the prediction is corrected, so the next plan fits or the budget is refused.
        """
        summary = self._load_executable(jobs, needs_initializers)
        self._bind_all()
        system.release_free_memory()  # of compiling, before the first step touches the pools
        budget = self.model.spec.model.memory_budget
        if budget and (peak := measured_peak(self.model, self.manager.layout)) > budget:
            add_to_runtime(self.model, peak - summary.peak + NOISE_BYTES)
            return False
        if summary.options:
            self.engine.notice(
                f"To stay within {size_text(budget or summary.peak)}, a step takes about "
                f"{summary.slowdown:.1f} times as long; `nntcli plan` shows why."
            )
        return True

    def _load_executable(self, jobs: Sequence[Job], needs_initializers: bool) -> PlanSummary:
        """Plans and compiles the steps, and allocates their pools. No op outlives this call."""
        planning = Planning(jobs, dtypes_of(self.frozen))
        files, in_weight_files = self._weight_files()
        compile_plan = partial(self._compile, planning, in_weight_files, needs_initializers)

        def kernels_for(summary: PlanSummary) -> set[str]:
            has_swap_file = summary.swap_file_bytes > 0
            return summary.kernels | kernels_around_steps(needs_initializers, has_swap_file)

        def compile_if_cached(summary: PlanSummary) -> tuple[PlanSummary, Compiled | None]:
            """Building kernels takes long, so whatever can still be refused comes before that."""
            is_cached = not self.engine.kernel_cache.missing(kernels_for(summary))
            return summary, compile_plan(summary) if is_cached else None

        summary, compiled = planning.decide(compile_if_cached)
        planning.check_available(summary.peak)
        swap_file = self._open_swap_file(summary.swap_file_bytes)
        if not compiled:
            self.engine.require_kernels(kernels_for(summary))
            finish = partial(compile_plan, summary)
            compiled = planning.in_child(finish) if summary.options else finish()
        layout, self.executable = compiled
        if swap_file:
            files[layout.swap_file] = swap_file
        self.manager = Manager(layout, self.model.lasting_tensors, files)
        self.array = self.manager.weight_pool.array
        return summary

    def _weight_files(self) -> tuple[dict[Pool, FilePool], dict[str, Location]]:
        """A pool for each file that holds frozen weights, and where each of those weights is."""
        pools: dict[TensorFile, Pool] = {}
        files, locations = {}, {}
        for name, stored in self.frozen.items():
            if stored.file not in pools:
                pool = pools[stored.file] = Pool(f"weight file {len(pools)}", PoolKind.FILE)
                cause = "the weights cannot be read"
                failure = RunError(stored.file.path, cause, "Did the file change?")
                files[pool] = FilePool(stored.file.handle, failure)
            locations[name] = Location(pools[stored.file], stored.offset)
        return files, locations

    def _open_swap_file(self, size: int) -> FilePool | None:
        if not size:
            return None
        spec, folder = self.model.spec, self.model.spec.model.fsu_path
        file = open_swap_file(size, folder, spec.path.parent, self.engine.resources)
        if folder and system.is_in_memory(folder):
            self.engine.notice(f"{folder} is itself in memory, so swapping there frees none.")
        return file

    def _compile(
        self,
        planning: Planning,
        in_weight_files: Mapping[str, Location],
        needs_initializers: bool,
        summary: PlanSummary,
    ) -> Compiled:
        run = planning.plan_for(summary)
        layout = PoolLayout(run, in_weight_files)
        return layout, build_executable(
            run,
            layout,
            list(self.entry_points.values()),
            initializers_of(self.model, layout.streamed) if needs_initializers else {},
            self.model.lasting_views,
            self.engine.kernel_cache,
            with_profile=self.engine.is_timed,
        )

    def _bind_all(self) -> None:
        """A subclass binds its steps here, so that their memory counts towards the budget."""


def initializers_of(model: Model, streamed: Collection[str]) -> dict[str, dict[str, Op]]:
    """For each entry point, the op that sets each tensor. Streamed or rounded ones have none."""
    weights = (w for w in model.graph.weights if w.name not in streamed and not w.is_rounded)
    masters = model.optimizer.master_initializers
    return {
        INITIALIZE_WEIGHTS: {weight.name: weight.initialize() for weight in weights},
        INITIALIZE_MASTERS: {op.writes[0].tensor.name: op for op in masters},
    }


def kernels_around_steps(needs_initializers: bool, has_swap_file: bool) -> set[str]:
    """Those that load the data and initialize the weights."""
    kernels = set(LOADER_KERNELS)
    if needs_initializers:
        kernels.add(Map.kernel)
        if has_swap_file:
            kernels |= {SwapIn.kernel, SwapOut.kernel}
    return kernels


def _name_entry_points(jobs: Sequence[Job]) -> dict[Job, str]:
    """Such as "train 32". The steps of further models, such as a frozen front, also say which."""
    models = list(dict.fromkeys(job.model for job in jobs))
    names = {}
    for job in jobs:
        names[job] = f"{job.mode} {job.batch}"
        if number := models.index(job.model):
            names[job] += f" of model {number}"
    return names
