"""Runs one compiled kernel on arrays: on this CPU, or under QEMU on an aarch64 core."""

import mmap
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from nntcli import system
from nntcli.engine import Engine
from nntcli.memory.pool import aligned
from nntcli.ops.dividing import round_up
from tests.kernels.bench import GUARD_BYTE

QEMU = "qemu-aarch64"

# The emulated program is one segment: its headers and START, then the kernel, then the memory.
BASE, PAGE = 0x400000, 0x10000
HEADER_BYTES, SEGMENT_HEADER_BYTES = 64, 56
ET_EXEC, EM_AARCH64, PT_LOAD, READ_WRITE_RUN = 2, 183, 1, 7
ELF_HEADER = (
    struct.pack("<16s2HI", b"\x7fELF\2\1\1", ET_EXEC, EM_AARCH64, 1)
    + struct.pack("<3QI", BASE + HEADER_BYTES + SEGMENT_HEADER_BYTES, HEADER_BYTES, 0, 0)
    + struct.pack("<6H", HEADER_BYTES, SEGMENT_HEADER_BYTES, 1, 0, 0, 0)
)
START = (
    0xD2A02003,  # mov x3, #1 << 24
    0xD51B4403,  # msr fpcr, x3       denormals are flushed, as in a step
    0x58000180,  # ldr x0, memory     which starts with the arguments
    0x580001E3,  # ldr x3, entry
    0xD63F0060,  # blr x3
    0xD2800020,  # mov x0, #1
    0x58000101,  # ldr x1, memory
    0x58000122,  # ldr x2, size
    0xD2800808,  # mov x8, #64
    0xD4000001,  # svc #0             write(1, memory, size)
    0xD2800000,  # mov x0, #0
    0xD2800BA8,  # mov x8, #93
    0xD4000001,  # svc #0             exit(0)
    0xD503201F,  # nop                `memory`, `size` and `entry` follow, as 64-bit words
)


def run_kernel(kernel, core, output, **arguments):
    """Returns what the array named `output` holds afterwards. `core` is QEMU's, or None."""
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    offsets, size = {}, aligned(8 * len(kernel.parameters))
    for name, array in arrays.items():
        offsets[name] = size
        size += aligned(array.nbytes + 1)

    def memory_at(address):
        words = arguments | {name: address + offset for name, offset in offsets.items()}
        memory = bytearray([GUARD_BYTE]) * size
        struct.pack_into(f"<{len(words)}q", memory, 0, *map(words.get, kernel.parameters))
        for name, array in arrays.items():
            memory[offsets[name] : offsets[name] + array.nbytes] = array.tobytes()
        return memory

    before, after = _emulate(kernel, memory_at, core) if core else _call(kernel, memory_at, size)
    array, start = arrays[output], offsets[output]
    end = start + array.nbytes
    assert (after[:start], after[end:]) == (before[:start], before[end:]), "it wrote elsewhere"
    return np.frombuffer(after[start:end], array.dtype).reshape(array.shape)


def _call(kernel, memory_at, size):
    """Through `run_calls`, which flushes denormals as it does in a step."""
    pages = mmap.mmap(-1, size)
    pages[:] = before = memory_at(system.address_of(pages))
    with Engine(threads=1) as engine:
        function = engine.code_address(kernel) + kernel.entry
        call = np.array([function, system.address_of(pages), 1, 0, 0])
        (run_calls,) = engine.kernel_cache.get(["run_calls"]).values()
        engine.bind_kernel(run_calls, calls=call.ctypes.data, count=1, faults=0, elapsed=0)()
    return before, pages[:]


def _emulate(kernel, memory_at, core):
    memory_start = PAGE + round_up(len(kernel.code), PAGE)
    memory = memory_at(BASE + memory_start)
    size = memory_start + len(memory)
    head = ELF_HEADER + struct.pack(
        "<2I6Q", PT_LOAD, READ_WRITE_RUN, 0, BASE, BASE, size, size, PAGE
    )
    head += struct.pack(f"<{len(START)}I", *START)
    head += struct.pack("<3Q", BASE + memory_start, len(memory), BASE + PAGE + kernel.entry)
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program")
        program.write_bytes((head.ljust(PAGE) + kernel.code).ljust(memory_start) + memory)
        program.chmod(0o700)
        return memory, subprocess.check_output([QEMU, "-cpu", core, program])
