"""Runs single ops on tensors that have guards around them."""

import ctypes
import importlib
from mmap import PAGESIZE
from pathlib import Path
from typing import ClassVar

import numpy as np

import nntcli
from nntcli.engine import Engine
from nntcli.kernels.scan.schedule import ADVANCE
from nntcli.kernels.schedule import schedule_of
from nntcli.kernels.selection import expand
from nntcli.memory.pool import Memory, aligned
from nntcli.ops.dividing import round_up
from nntcli.ops.dtypes import BY_NAME
from nntcli.ops.op import Op
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.runtime.pools import TensorPool

PACKAGE = Path(nntcli.__file__).parent
GUARD_BYTE = 0xFF  # NaN, so a read outside a tensor shows in the result too
LEAST_GUARD_BYTES = 256
NO_ACCESS = 0
BFLOAT16_ROUNDING = 2**-8  # the largest relative error of rounding to 8 significant bits

# Around one vector, one task and several tasks.
FLAT_SIZES = [1, 3, 15, 16, 17, 16383, 16385, 50001]
MATRIX_SIZES = [(1, 1), (2, 3), (5, 16), (17, 17), (70, 65), (1100, 5), (4099, 40), (3, 20011)]

_MAGNITUDES = np.append(np.logspace(-30, 38, 3000), np.linspace(0, 100, 3000))
EVERYWHERE = np.float32([*_MAGNITUDES, *-_MAGNITUDES, np.nan])


def op_types(base=Op):
    """The product's ops: those of the language, and the CPU's own beside their schedules."""
    for path in [*PACKAGE.glob("ops/[a-z]*.py"), *PACKAGE.glob("kernels/*/*schedule.py")]:
        importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    return [kind for child in base.__subclasses__() for kind in (child, *op_types(child))]


ALL_KERNELS = {kind.kernel for kind in op_types()} - {""} | {ADVANCE}


class RecordingEngine(Engine):
    kernels_used: ClassVar[set[str]] = set()  # by all tests so far

    def load_ops(self, ops, memory, workspace=None):
        variants = [variant for op in ops for variant in schedule_of(op).variants]
        self.kernels_used.update(variant.partition(".")[0] for variant in variants)
        return super().load_ops(ops, memory, workspace)


def between_guards(tensors):
    """Each tensor follows some guard bytes, and ends at a page that cannot be touched.

    A C program's array may end so too. Returns their memory, and the guard bytes.
    """
    rooms = [round_up(tensor.bytes + LEAST_GUARD_BYTES, PAGESIZE) for tensor in tensors]
    pool = TensorPool(sum(rooms) + PAGESIZE * len(rooms))
    everything = np.frombuffer(pool.pages, np.uint8)
    offsets, guards, start = {}, [], 0
    for tensor, room in zip(tensors, rooms, strict=True):
        end = start + room
        everything[start:end] = GUARD_BYTE
        protect(everything[end : end + PAGESIZE], NO_ACCESS)
        offsets[tensor] = end - tensor.bytes
        guards.append(everything[start : offsets[tensor]])
        start = end + PAGESIZE
    return Memory.within(pool, offsets), guards


def protect(pages, access):
    start, length = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    assert ctypes.CDLL(None).mprotect(start, length, access) == 0


class Bench:
    def __init__(self, engine, random):
        self.engine, self.random = engine, random
        self._given = {}

    def empty(self, *shape, layout=None, dtype="float32"):
        return new_tensor("tensor", shape, Role.ACTIVATION, layout, BY_NAME[dtype])

    def given(self, values, layout=None, dtype="float32"):
        values = BY_NAME[dtype].encode(np.array(values))
        view = self.empty(*values.shape, layout=layout, dtype=dtype)
        self._given[view] = values
        return view

    def set(self, view, values):
        self._given[view] = values

    def normal(self, *shape, layout=None, dtype="float32"):
        """A view, and its values in float64."""
        view = self.given(self.random.standard_normal(shape), layout, dtype)
        return view, view.tensor.dtype.decode(self._given[view]).astype(np.float64)

    def run(self, *ops):
        ops = [part for op in ops for part in expand(op)]
        floats = aligned(max(1, *(schedule_of(op).workspace_bytes for op in ops))) // 4
        workspace = self.empty(self.engine.threads, floats)
        views = [
            workspace,
            *self._given,
            *(view for op in ops for view in op.views if view.tensor.role is not Role.VIRTUAL),
        ]
        tensors = list(dict.fromkeys(view.tensor for view in views))
        self._memory, guards = between_guards(tensors)
        for view, values in self._given.items():
            self._memory.array(view)[...] = values

        self.engine.load_ops(ops, self._memory, workspace).run()

        assert all((guard == GUARD_BYTE).all() for guard in guards), "a kernel wrote out of bounds"

    def __getitem__(self, view: View):
        return self._memory.array(view).copy()

    def check(self, view, expected, tolerance=2e-6):
        """To `tolerance` of the largest expected value."""
        scale = max(np.abs(expected).max(), 1e-30)
        assert view.shape == np.shape(expected)
        np.testing.assert_allclose(self[view], expected, rtol=0, atol=tolerance * scale)

    def numbers(self, view):
        """Its values in float64, whatever type stores them."""
        return view.tensor.dtype.decode(self[view]).astype(np.float64)
