"""The native format: safetensors with named tensors, shaped as in NNTrainer.

The safetensors library holds a whole file in memory while it saves; this streams.
"""

import json
import os
from typing import IO, Any

import numpy as np

from nntcli.errors import InputError
from nntcli.weights.checkpoint import BFLOAT16, Checkpoint, Contents, Place, Progress, Tensors
from nntcli.weights.values import Values
from nntcli.wording import listed, nearest

FORMAT_VERSION = 2
STATE_PREFIX = "optimizer:"
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": BFLOAT16,
}


def write_safetensors(
    file: IO[bytes], checkpoint: Checkpoint, progress: Progress, **notes: str
) -> None:
    arrays = checkpoint.weights | _prefixed(checkpoint.state)
    metadata = {
        # Only the middle of an epoch would be misread by a reader of version 1.
        "nntcli_format": FORMAT_VERSION if progress.samples else 1,
        "optimizer": checkpoint.optimizer,
        **progress._asdict(),
        **({"preparation": checkpoint.preparation} if checkpoint.preparation else {}),
        **checkpoint.notes,
    }
    header: dict[str, Any] = {
        "__metadata__": {key: str(value) for key, value in metadata.items()} | notes
    }
    end = 0
    for name, array in arrays.items():
        start, end = end, end + array.bytes
        header[name] = {
            "dtype": f"F{8 * array.dtype.block_bytes}",
            "shape": array.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    windows = checkpoint.weights | checkpoint.state
    checkpoint.write(file.write, windows, lambda name: windows[name].dtype.numpy)


class SafetensorsReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            self._parse_header()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            cause = "this is not a whole safetensors file"
            raise InputError(file.name, cause, "NNTrainer's files must be named .bin.") from None
        if self._version > FORMAT_VERSION:
            cause = f"it has format {self._version}, and this nntcli reads up to {FORMAT_VERSION}"
            raise InputError(file.name, cause, "Upgrade nntcli.")

    def _parse_header(self) -> None:
        length = int.from_bytes(self._file.read(8), "little")
        size = os.fstat(self._file.fileno()).st_size
        # Class names can make a header of any length. Checking its start keeps a large file of
        # another format from being read into memory.
        start = os.pread(self._file.fileno(), 64, 8).lstrip()
        if 8 + length > size or not start.startswith(b"{"):
            raise ValueError
        header = json.loads(self._file.read(length))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in self.metadata.values()):
            raise TypeError
        self._version = int(self.metadata.get("nntcli_format", FORMAT_VERSION))
        defaults = Progress._field_defaults.items()
        self.progress = Progress(
            *(type(usual)(self.metadata.get(key, usual)) for key, usual in defaults)
        )
        self._types = {
            name: (str(entry["dtype"]), tuple(entry["shape"])) for name, entry in header.items()
        }
        self._spans = {
            name: range(*(8 + length + offset for offset in entry["data_offsets"]))
            for name, entry in header.items()
        }
        if any(not 8 + length <= span.start <= span.stop <= size for span in self._spans.values()):
            raise ValueError

    @property
    def weight_names(self) -> list[str]:
        return [name for name in self._types if not name.startswith(STATE_PREFIX)]

    def contents(self, checkpoint: Checkpoint, may_have_more: bool = False) -> Contents:
        stored = set(self.weight_names)
        unused = sorted(stored - checkpoint.weights.keys())
        for name in checkpoint.weights:
            if name not in stored:
                hint = f"{nearest(name, unused)} " * bool(unused) + _misfit_hint(name)
                raise InputError(self._file.name, f"it has no weight '{name}'", hint)
        if unused and not may_have_more:
            cause = f"the model has no place for its {listed(unused, 5)}"
            raise InputError(self._file.name, cause, _misfit_hint(unused[0]))
        places = {name: self._place(name, array) for name, array in checkpoint.weights.items()}
        is_same_optimizer = self.metadata.get("optimizer") == checkpoint.optimizer
        if has_state := is_same_optimizer and _prefixed(checkpoint.state).keys() <= {*self._types}:
            places |= {n: self._place(STATE_PREFIX + n, a) for n, a in checkpoint.state.items()}
        return Contents(self._file, self.progress, places, has_state)

    def _place(self, name: str, array: Values) -> Place:
        (code, shape), span = self._types[name], self._spans[name]
        if code not in DTYPES:
            cause = f"'{name}' is stored as {code}, a type that nntcli does not read"
            hint = f"Save the weights as one of {', '.join(DTYPES)}."
            raise InputError(self._file.name, cause, hint)
        if shape != array.shape:
            cause = f"'{name}' has the shape {shape}, but the model needs {array.shape}"
            raise InputError(self._file.name, cause, _misfit_hint(name))
        if len(span) != array.size * DTYPES[code].itemsize:
            cause = f"it is damaged: '{name}' has {len(span):,} bytes for {code} {shape}"
            raise InputError(self._file.name, cause, "Copy the file again.")
        return Place(span.start, DTYPES[code])


def _misfit_hint(name: str) -> str:
    return f"If the model has changed, train with --fresh {name.partition(':')[0]}."


def _prefixed(state: Tensors) -> Tensors:
    return {STATE_PREFIX + name: array for name, array in state.items()}
