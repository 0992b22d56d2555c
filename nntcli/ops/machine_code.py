"""The names under which machine code is cached. They change whenever its sources do."""

from importlib.util import find_spec
from pathlib import Path
from zlib import adler32, crc32


def digest(content: bytes) -> str:
    """The same in every Python. It is not from hashlib, whose import costs 3 MiB."""
    return f"{crc32(content):08x}{adler32(content):08x}"


def sources_digest(folder: Path, pattern: str = "**/*.py") -> str:
    """Of the names and contents of a folder's Python files, wherever the folder is."""
    start = len(str(folder))
    names = sorted(str(path)[start + 1 :] for path in folder.glob(pattern))
    lines = (f"{name} {digest((folder / name).read_bytes())}\n" for name in names)
    return digest("".join(lines).encode())


def foreign_name(module: str, kernel: str) -> str:
    """For a plug-in's kernel. A cache folder's name covers only nntcli's own sources."""
    spec = find_spec(module.partition(".")[0])
    assert spec, f"there is no module {module}"
    if folders := spec.submodule_search_locations:
        sources = digest("".join(sources_digest(Path(folder)) for folder in folders).encode())
    else:  # a single file, whose folder may hold anything
        sources = sources_digest(Path(spec.origin or "").parent, "*.py")
    return "@".join([kernel, module.replace(".", "+"), sources])


def origin_of(name: str) -> tuple[str, str]:
    """The module and the kernel that a name stands for. nntcli's own kernels have no module."""
    if "@" not in name:
        return "", name
    kernel, module, _ = name.split("@")
    return module.replace("+", "."), kernel
