"""A compiled kernel as a file: what the compiler's process leaves for the training process."""

import json
import os
from importlib.util import find_spec, source_hash
from pathlib import Path
from typing import NamedTuple
from zlib import crc32


class MachineCode(NamedTuple):
    code: bytes
    entry: int
    parameters: dict[str, bool]  # those that it reads from its words, and whether each is a float

    def write(self, folder: Path, name: str) -> None:
        # Readers check the sum, so a file cut short needs no other protection.
        body = json.dumps([name, self.entry, self.parameters]).encode() + b"\n" + self.code
        path = folder / f"{name}.kernel"
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(_checksum(body) + body)

    @classmethod
    def read(cls, folder: Path, name: str) -> "MachineCode | None":
        """None if the file is missing or damaged."""
        try:
            content = (folder / f"{name}.kernel").read_bytes()
        except OSError:
            return None
        header, _, code = content[4:].partition(b"\n")
        if not code or content[:4] != _checksum(content[4:]):
            return None
        stored_name, entry, parameters = json.loads(header)
        return cls(code, entry, parameters) if stored_name == name else None


def foreign_name(module: str, kernel: str) -> str:
    """The cache knows only nntcli's own sources, so this changes with those beside the module."""
    spec = find_spec(module)
    assert spec and spec.origin, f"there is no module {module}"
    sources = b"".join(map(Path.read_bytes, sorted(Path(spec.origin).parent.glob("*.py"))))
    return "@".join([kernel, module.replace(".", "+"), source_hash(sources).hex()])


def origin_of(name: str) -> tuple[str, str]:
    """The module, if it is another package's, and the kernel."""
    kernel, module, *_ = *name.split("@"), ""
    return module.replace("+", "."), kernel


def _checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(4, "little")
