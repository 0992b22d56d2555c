"""An Executable as a file.

    magic         8 bytes
    version       uint32
    checksum      uint32, the CRC-32 of all that follows
    index length  uint64
    index         JSON: the executable, in which a pool is its number and bytes are [start, length]
    data          machine code, words and relocations; each start counts from here

Numbers are little-endian. The checksum finds damage, not tampering: the file holds machine code,
so it must be trusted as any program is.
"""

import json
import struct
from pathlib import Path
from typing import Any
from zlib import crc32

from nntcli.errors import InputError
from nntcli.executable.format import (
    EntryPoint,
    Executable,
    Location,
    MachineCode,
    OpRecord,
    Pool,
    PoolKind,
    Port,
)
from nntcli.executable.target import Target

MAGIC = b"nntcli\0x"
VERSION = 3  # raise it with any change to this layout or to executable/format.py
HEADER = struct.Struct("<8sII")
INDEX_LENGTH = struct.Struct("<Q")


def to_bytes(executable: Executable) -> bytes:
    data = bytearray()
    numbers = {pool: number for number, pool in enumerate(executable.pools)}

    def encode(value: Any) -> Any:
        if isinstance(value, bytes):
            data.extend(value)
            return [len(data) - len(value), len(value)]
        if isinstance(value, Location):
            return [numbers[value.pool], value.offset]
        if isinstance(value, range):
            return [value.start, value.stop]
        if isinstance(value, dict):
            return {key: encode(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [encode(member) for member in value]
        return value

    index = json.dumps(encode(executable), separators=(",", ":")).encode()
    body = INDEX_LENGTH.pack(len(index)) + index + data
    return HEADER.pack(MAGIC, VERSION, crc32(body)) + body


def read_executable(path: Path) -> Executable:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from None
    if len(content) < HEADER.size or not content.startswith(MAGIC):
        raise InputError(path, "is not an nntcli executable")
    _, version, checksum = HEADER.unpack_from(content)
    if version != VERSION:
        cause = f"has format version {version}, but this nntcli reads version {VERSION}"
        raise InputError(path, cause, "Compile the model again.")
    body = content[HEADER.size :]
    if len(body) < INDEX_LENGTH.size or crc32(body) != checksum:
        raise InputError(path, "is damaged: its checksum is wrong", "Compile the model again.")
    end = INDEX_LENGTH.size + INDEX_LENGTH.unpack_from(body)[0]
    return _decode(json.loads(body[INDEX_LENGTH.size : end]), body[end:])


def _decode(index: list[Any], data: bytes) -> Executable:
    target, threads, kernels, listed_pools, entry_points, tensors = index
    pools = [Pool(name, PoolKind(kind), size) for name, kind, size in listed_pools]

    def part(start: int, length: int) -> bytes:
        return data[start : start + length]

    def port(fields: list[Any]) -> Port:
        name, (pool, offset), dtype, storage, shape, strides = fields
        location = Location(pools[pool], offset)
        return Port(name, location, dtype, storage, tuple(shape), tuple(strides))

    def entry_point(fields: list[Any]) -> EntryPoint:
        words, relocations, call_count, segments, inputs, labels, outputs, profile = fields
        return EntryPoint(
            part(*words),
            part(*relocations),
            call_count,
            {name: range(*ends) for name, ends in segments.items()},
            list(map(port, inputs)),
            list(map(port, labels)),
            list(map(port, outputs)),
            [OpRecord(*record) for record in profile],
        )

    return Executable(
        Target(*target),
        threads,
        {name: MachineCode(part(*code), *rest) for name, (code, *rest) in kernels.items()},
        pools,
        {name: entry_point(fields) for name, fields in entry_points.items()},
        {name: port(fields) for name, fields in tensors.items()},
    )
