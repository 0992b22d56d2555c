import subprocess
import sys

import pytest

from nntcli.graph.lowering import Mode
from nntcli.kernels.schedule import estimated_seconds, schedule_of
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32
from nntcli.ops.map import assign
from nntcli.ops.matmul import matmul
from nntcli.ops.op import Input, Op, Output, RowOp
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import Role, new_tensor
from tests.harness import ROOT, build, model_text, source

# Each op is looked up in a process of its own, in which no schedule has been imported yet.
OPS_WHOSE_SCHEDULE_IS_MISSED = """
import importlib, os, pkgutil
import nntcli.ops
from nntcli.kernels.schedule import _schedule_type
from nntcli.ops.op import Op
for module in pkgutil.iter_modules(nntcli.ops.__path__, "nntcli.ops."):
    importlib.import_module(module.name)
def subclasses(base):
    return [kind for child in base.__subclasses__() for kind in (child, *subclasses(child))]
found = {}
for kind in subclasses(Op):
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, repr(_schedule_type(kind)).encode())
        os._exit(0)
    os.close(writer)
    found[kind] = os.read(reader, 1000).decode()
    os.wait()
import tests.kernels.bench  # imports every schedule
print([kind for kind in found if kind.kernel and found[kind] != repr(_schedule_type(kind))])
"""


def tensor(*shape, dtype=FLOAT32):
    return new_tensor("tensor", shape, Role.ACTIVATION, dtype=dtype)


@pytest.mark.slow
def test_each_op_finds_its_schedule_without_importing_the_others():
    command = [sys.executable, "-c", OPS_WHOSE_SCHEDULE_IS_MISSED]
    assert subprocess.check_output(command, text=True, cwd=ROOT).strip() == "[]"


class Divided(Op):
    """Like a plug-in's op, it has no schedule."""

    y: Output
    x: Input

    @property
    def tasks(self):
        return 7

    @property
    def workspace_bytes(self):
        return 128


class RowsInThrees(RowOp):
    y: Output
    x: Input

    @property
    def task_rows(self):
        return 3


def test_an_op_without_a_schedule_states_its_own_tasks():
    schedule = schedule_of(Divided(tensor(4), tensor(4)))
    assert (schedule.tasks, schedule.workspace_bytes) == (7, 128)
    schedule = schedule_of(RowsInThrees(tensor(10, 2), tensor(10, 2)))
    assert (schedule.tasks, schedule.argument("task_rows"), schedule.argument("rows")) == (4, 3, 10)


def test_a_variant_names_the_types_other_than_float32():
    op = Softmax(tensor(2, 3, dtype=FLOAT16), tensor(2, 3, dtype=BFLOAT16), tensor(2))
    assert schedule_of(op).variants == {"softmax.y=float16.x=bfloat16"}


def test_an_estimate_grows_with_the_memory_touched_and_the_arithmetic():
    out, a, b = (tensor(1024, 1024) for _ in range(3))
    ops = assign(out, tensor(1024)), assign(out, a), matmul("rc <- rd, dc", out, a, b)
    broadcast, copy, product = (estimated_seconds([op]) for op in ops)
    assert copy == pytest.approx(2 * broadcast, rel=0.05)
    assert product > 10 * copy


def executed_and_counted(layers, kernel, *settings):
    """The flops of a forward pass's one op with that kernel."""
    model = build(model_text(layers), *settings, mode=Mode.INFER)
    (op,) = (op for op in model.step(Mode.INFER, 8).ops if op.kernel == kernel)
    return {dtype: n for dtype, n in schedule_of(op).executed_flops.items() if n}, op.flops


def test_winograd_executes_36_multiplications_for_144():
    conv = {"name": "c", "type": "conv2d", "filters": 64, "kernel_size": [3, 3], "padding": "same"}
    executed, counted = executed_and_counted([source("64:32:32"), conv], "winograd_convolve")
    assert (executed, counted) == ({FLOAT32: counted // 4}, 2 * 8 * 32 * 32 * 64 * 64 * 9)


def test_a_recurrence_executes_its_bodys_type():
    layers = [source("1:20:64"), {"name": "r", "type": "rnn", "unit": 128}]
    executed, _ = executed_and_counted(layers, "run_serially", "model.model_tensor_type=BF16-BF16")
    assert executed == {BFLOAT16: 2 * 20 * 8 * 128 * 128}


def test_causal_attention_executes_ten_of_sixteen_half_blocks():
    attention = {"name": "a", "type": "multi_head_attention", "input_layers": ["in"] * 3}
    layers = [source("1:128:32"), attention | {"num_heads": 2, "causal_mask": True}]
    executed, counted = executed_and_counted(layers, "attend")
    assert executed == {FLOAT32: counted * 10 // 16}
