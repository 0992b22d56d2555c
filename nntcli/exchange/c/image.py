"""Writes the Image of a linked model; `executable/image.py` describes its records."""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import fsencode
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.c.arguments import Argument
from nntcli.exchange.c.planning import Linked
from nntcli.exchange.c.steps import START_SEQUENCE, TRAIN, UNDO, ExportedSteps
from nntcli.executable.format import WORD_BYTES, Location, Pool, PoolKind, Port, Team
from nntcli.executable.image import (
    BUFFER_BYTES,
    MAX_THREADS,
    Area,
    Array,
    Constant,
    Controls,
    Entry,
    Image,
    Key,
    Layout,
    Note,
    Place,
    SavedTensor,
    Span,
    State,
    WeightFile,
)
from nntcli.executable.target import needed_features
from nntcli.memory.pool import aligned
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nntcli.ops.tensor import View, dense_strides
from nntcli.training.instance import INITIALIZE_MASTERS
from nntcli.weights import safetensors
from nntcli.weights.checkpoint import Checkpoint, Progress

KEY_NAMES = {key: key.name.lower() for key in Key} | {
    Key.FORMAT: "nntcli_format",
    Key.CHECKSUM: safetensors.CHECKSUM_KEY,
}
EXPONENTS = {
    FLOAT32.name: 0x7F800000_7F800000,
    FLOAT16.name: 0x7C00_7C00_7C00_7C00,
    BFLOAT16.name: 0x7F80_7F80_7F80_7F80,
}
NOTHING = Span(0, 0)


class WrittenImage(NamedTuple):
    content: bytes
    start: int  # of the Image record
    record: Image


class _Words:
    """The bytes so far. In its Spans, `address` counts from the start until they are written."""

    def __init__(self) -> None:
        self.content = bytearray()

    def of_bytes(self, content: bytes, item_bytes: int = 1) -> Span:
        span = Span(len(self.content), len(content) // item_bytes)
        self.content += content + bytes(-len(content) % WORD_BYTES)
        return span

    def of_list(self, items: Iterable[Any]) -> Span:
        """Of numbers or records. Whatever they refer to is written before them."""
        listed = list(items)
        start = len(self.content)
        for item in listed:
            self._append(item)
        return Span(start, len(listed))

    def _append(self, item: Any) -> None:
        if isinstance(item, Span):
            item = (item.address - len(self.content), item.length)
        if isinstance(item, tuple):
            for member in item:
                self._append(member)
        else:
            self.content += struct.pack("<q", item)


class ImageWriter:
    def __init__(
        self, steps: ExportedSteps, linked: Linked, code: Mapping[str, int], saved: Checkpoint
    ) -> None:
        """`code` has the kernels' offsets. `saved` outlines what `net_save` writes."""
        self._steps, self._linked, self._code = steps, linked, code
        self._executable, self._words = linked.executable, _Words()
        self._keys = steps.model.spec.model
        self._max_threads = MAX_THREADS
        if self._keys.memory_budget:
            self._max_threads = min(steps.model.threads, MAX_THREADS)
        self._file_header, self._file_entries = _header_of(saved)
        self._tensor_numbers = {name: number for number, name in enumerate(self._file_entries)}
        self._layout, self._starts = self._lay_out(len(self._file_entries))

    def write(self, constants: Mapping[View, NDArray[Any]]) -> WrittenImage:
        """`constants` are the controls' first values."""
        steps, executable, words = self._steps, self._executable, self._words
        kernels, folder, position = (
            executable.kernels,
            self._keys.fsu_path,
            steps.position_arguments,
        )
        lengths = zip(steps.sequence_runs, steps.sequence_lengths, strict=True)
        image = Image(
            features=words.of_list(needed_features(executable.target)),
            max_threads=self._max_threads,
            run_worker=self._code["run_worker"] + kernels["run_worker"].entry,
            run_prefetcher=self._code["run_prefetcher"] + kernels["run_prefetcher"].entry,
            layout=self._layout,
            controls=Controls(*map(self._offset_of, Controls._fields)),
            constants=words.of_list(self._constants(constants)),
            pools=words.of_list(self._place(Location(pool, 0)) for pool in executable.pools),
            uses_files=any(pool.kind is PoolKind.FILE for pool in executable.pools),
            swap_file_bytes=self._linked.layout.swap_file.size,
            swap_folder=words.of_bytes(fsencode(folder.absolute()) + b"\0") if folder else NOTHING,
            weight_file=self._weight_file(self._file_header, self._file_entries),
            inputs=words.of_list(map(self._array, steps.inputs)),
            labels=words.of_list(map(self._array, steps.labels)),
            outputs=words.of_list(map(self._array, steps.outputs)),
            predictions=words.of_list(
                self._entry(name, job.batch) for name, job in steps.predictions.items()
            ),
            train=self._entry(TRAIN),
            undo=self._entry(UNDO),
            initialize_masters=self._entry(INITIALIZE_MASTERS),
            sequence_input=self._array(position[0]) if position else Array(0, 0),
            sequence_output=self._array(position[1]) if position else Array(0, 0),
            sequence_runs=words.of_list(self._entry(name, length) for name, length in lengths),
            start_sequence=self._entry(START_SEQUENCE),
            max_positions=steps.max_positions,
        )
        start = words.of_list([image]).address
        return WrittenImage(bytes(words.content), start, image)

    def _lay_out(self, tensor_count: int) -> tuple[Layout, dict[Pool, int]]:
        """An instance's memory, and where each of its pools starts."""
        _, pools, caches, caches_offset = self._linked
        executable, end = self._executable, 0

        def take(size: int) -> int:
            nonlocal end
            start, end = end, aligned(end + size)
            return start

        take(WORD_BYTES * (State.TEAM + Team.HANDLES + self._max_threads))
        bases, positions = take(WORD_BYTES * len(executable.pools)), take(WORD_BYTES * tensor_count)
        words = take(max(len(entry.words) for entry in executable.entry_points.values()))
        buffer, weights = take(BUFFER_BYTES), take(pools.weights.size)
        arena = take(max(pools.arena.size, caches_offset + caches.size))
        workspaces = [pool for pool in executable.pools if pool.kind is PoolKind.WORKSPACE]
        workspace_bytes = max((pool.size for pool in workspaces), default=0)
        starts = {pools.weights: weights, pools.arena: arena, caches: arena + caches_offset}
        starts |= dict.fromkeys(workspaces, end)
        return Layout(bases, positions, words, buffer, arena, end, workspace_bytes), starts

    def _place(self, location: Location) -> Place:
        pool, offset = location
        match pool.kind:
            case PoolKind.MEMORY | PoolKind.WORKSPACE:
                return Place(Area.MEMORY, self._starts[pool] + offset)
            case PoolKind.WORDS:
                return Place(Area.MEMORY, self._layout.words)
            case PoolKind.CODE:
                return Place(Area.CODE, self._code[pool.name])
            case PoolKind.ARGUMENT:
                return Place(Area.ARGUMENT, 0)
            case PoolKind.FILE if pool == self._linked.layout.swap_file:
                return Place(Area.SWAP_FILE, offset)
            case PoolKind.FILE:
                return Place(Area.WEIGHT_FILE, self._tensor_numbers[pool.name])
            case _:  # the C library's `syscall` and the prefetcher
                return Place(Area[pool.name.upper()], 0)

    def _offset_of(self, control: str) -> int:
        return self._place(self._executable.tensors[control].location).offset

    def _constants(self, constants: Mapping[View, NDArray[Any]]) -> Iterator[Constant]:
        for view, values in constants.items():
            content = self._words.of_bytes(view.tensor.dtype.encode(values).tobytes())
            yield Constant(self._offset_of(view.tensor.name), content)

    def _array(self, argument: Argument) -> Array:
        return Array(self._executable.pools.index(argument.pool), FLOAT32.bytes_of(argument.size))

    def _entry(self, name: str, samples: int = 0) -> Entry:
        if not (entry := self._executable.entry_points.get(name)):
            return Entry(NOTHING, NOTHING, 0, 0)
        words = self._words.of_bytes(entry.words, WORD_BYTES)
        relocations = self._words.of_bytes(entry.relocations, WORD_BYTES)
        return Entry(words, relocations, entry.call_count, samples)

    def _weight_file(self, header: bytes, entries: Mapping[str, Any]) -> WeightFile:
        words, span = self._words, self._words.of_bytes(header)
        metadata = json.loads(header[safetensors.LENGTH_BYTES :])["__metadata__"]

        def note(name: str) -> Note:
            key, value = _spelling(name), _spelling(metadata.get(name, ""))
            before = b'"%s":"' % key
            start = header.find(before + value) + len(before)
            return Note(words.of_bytes(key), Span(span.address + start, len(value)))

        tensors = [self._saved_tensor(name, entry) for name, entry in entries.items()]
        return WeightFile(
            header=span,
            notes=words.of_list(note(KEY_NAMES[key]) for key in Key),
            tensors=words.of_list(tensors),
            state_prefix=words.of_bytes(_spelling(safetensors.STATE_PREFIX)),
            size=len(header) + sum(tensor.size for tensor in tensors),
        )

    def _saved_tensor(self, name: str, entry: Mapping[str, Any]) -> SavedTensor:
        # A layer may be called "optimizer" too.
        ports, words = self._executable.tensors, self._words
        port = ports.get(name) or ports[name.removeprefix(safetensors.STATE_PREFIX)]
        start, end = entry["data_offsets"]
        return SavedTensor(
            name=words.of_bytes(_spelling(name)),
            type_code=words.of_bytes(_spelling(entry["dtype"])),
            shape=words.of_list(port.shape),
            strides=words.of_list(_unusual_strides(port)),
            size=end - start,
            value_bytes=np.dtype(port.storage).itemsize,
            exponents=EXPONENTS.get(port.dtype, 0),
            is_optimizer_state=port.name != name,
            place=self._place(port.location),
        )


def _header_of(saved: Checkpoint) -> tuple[bytes, dict[str, Any]]:
    """That of a save, with room for its numbers; and its entries, in the order of their data."""
    filled_in = Key.ITERATION, Key.STEPS_AT_SCALE, Key.LOSS_SCALE_BITS
    zeros = {KEY_NAMES[key]: "0" * safetensors.NUMBER_DIGITS for key in filled_in}
    header = safetensors.header_of(replace(saved, notes=zeros), Progress(), with_checksum=True)
    entries = json.loads(header[safetensors.LENGTH_BYTES :])
    del entries["__metadata__"]
    return header, entries


def _spelling(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()


def _unusual_strides(port: Port) -> Sequence[int]:
    row_major = dense_strides(port.shape, range(len(port.shape)))
    axes = zip(port.shape, port.strides, row_major, strict=True)
    return () if all(size == 1 or own == usual for size, own, usual in axes) else port.strides
