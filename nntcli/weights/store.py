"""The weight store: a weight file that is opened once, together with its shards and its base."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.weights.atomic import check_suffix
from nntcli.weights.backups import kept_base_path
from nntcli.weights.checkpoint import Progress
from nntcli.weights.nntrainer_bin import BESIDE_KEY, companion_of, is_bin
from nntcli.weights.safetensors import (
    BASE_CRC_KEY,
    BASE_FILE_KEY,
    BASE_WEIGHTS_KEY,
    MALFORMED,
    STATE_PREFIX,
    Header,
    read_header,
    read_shards,
)
from nntcli.weights.tensor_file import StoredTensor, TensorFile, checksum_of

NAMES_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")


class WeightStore:
    """Says where each tensor of a weight file is, and what was saved with it.

    A run on `pretrained` weights saves only what it changed. The other weights are in its *base*,
    a whole safetensors file or set of shards, which is opened and verified when one is asked for.

    A .bin has no header, so its names and metadata are those of its companion, if it has one.
    """

    def __init__(
        self, path: Path, files: list[TensorFile], header: Header, pretrained: Path | None = None
    ) -> None:
        """`files` are the one at `path`, or else its shards. See `open_weights`."""
        self.path, self.files, self.pretrained = path, files, pretrained
        self.metadata, self.progress, self.own_tensors = header
        self.is_bin = is_bin(path)

    @cached_property
    def checksum(self) -> str:
        return checksum_of(self.files)

    @property
    def weight_names(self) -> list[str]:
        own = [name for name in self.own_tensors if not name.startswith(STATE_PREFIX)]
        return [*self._names_in_base, *own]

    def tensor(self, name: str) -> StoredTensor:
        """One of `weight_names`, or of `own_tensors`."""
        found = self.own_tensors.get(name)
        if found is None and self.base:
            found = self.base.own_tensors.get(name)
        if found is None:
            raise InputError(self.path, f"it is damaged: neither it nor its base has '{name}'")
        if isinstance(found, InputError):
            raise found
        return found

    @property
    def has_preparation(self) -> bool:
        return bool(self.metadata.get("preparation"))

    @cached_property
    def preparation(self) -> Preparation | None:
        if not self.has_preparation:
            return None
        return Preparation.from_json(self.metadata["preparation"], self.path)

    @cached_property
    def settings(self) -> dict[str, str]:
        """Those of the run that saved it; empty if it has no such record."""
        try:
            return dict(json.loads(self.metadata.get("settings") or "{}"))
        except MALFORMED:
            raise InputError(self.path, "its record of the run's settings is damaged") from None

    @property
    def is_half_saved(self) -> bool:
        """Whether the run was killed after writing the companion, but before writing the .bin."""
        if not (self.is_bin and self.metadata):
            return False
        return not self.metadata[BESIDE_KEY].startswith(self.checksum)

    def is_at(self, path: Path) -> bool:
        """Whether `open_weights` would open this store's file for that path."""
        names = [path, *(path / name for name in NAMES_IN_A_FOLDER)]
        return os.path.realpath(self.path) in map(os.path.realpath, names)

    def is_still_at_path(self) -> bool:
        """False if it has been moved, replaced or changed since it was opened."""
        return self.path.exists() and all(file.is_still_at_path() for file in self.files)

    @property
    def shard_paths(self) -> list[Path]:
        return [file.path for file in self.files if file.path != self.path]

    @property
    def paths(self) -> list[Path]:
        """Those of its own files, without its base."""
        paths = [self.path, *self.shard_paths]
        if self.is_bin:
            paths.append(companion_of(self.path))
        return paths

    @cached_property
    def base(self) -> "WeightStore | None":
        if BASE_FILE_KEY not in self.metadata:
            return None
        name, checksum = self.metadata[BASE_FILE_KEY], self.metadata.get(BASE_CRC_KEY, "")
        if not (name.isprintable() and Path(name).suffix and checksum.isalnum()):
            raise self._damaged_base_record()
        folder = self.path.resolve().parent
        recorded = Path(os.path.normpath(folder / name))
        places = [kept_base_path(recorded, checksum), recorded, folder / recorded.name]
        for candidate in self._base_candidates(places):
            if candidate.checksum == checksum:
                return candidate
        raise self._base_error(recorded, checksum)

    def _base_candidates(self, places: list[Path]) -> Iterator["WeightStore"]:
        """Opens each of the places and `pretrained` once, skipping what is missing or damaged."""
        for path in dict.fromkeys(places):
            with suppress(InputError):
                yield open_weights(path)
        if self.pretrained and self.pretrained.absolute() not in places:
            with suppress(InputError):
                pretrained = open_weights(self.pretrained)
                # If `pretrained` is another run's save, this file has the same base as it.
                yield pretrained.base or pretrained

    @cached_property
    def _names_in_base(self) -> list[str]:
        if BASE_FILE_KEY not in self.metadata:
            return []
        try:
            return [str(name) for name in json.loads(self.metadata[BASE_WEIGHTS_KEY])]
        except MALFORMED:
            raise self._damaged_base_record() from None

    def _damaged_base_record(self) -> InputError:
        return InputError(self.path, "its record of its base is damaged", "Copy the file again.")

    def _base_error(self, recorded: Path, checksum: str) -> InputError:
        fault = "is missing"
        if os.path.exists(recorded):  # noqa: PTH110 - it accepts a name of any length
            try:
                open_weights(recorded)
                fault = "has changed"
            except InputError as error:
                fault = f"cannot be opened ({error.cause})"
        cause = f"it holds only what training changed, and its base {recorded} {fault}"
        hint = (
            f"Put back the base with the CRC-32 {checksum}, or say where it is now: "
            "--set model.pretrained=FILE."
        )
        return InputError(self.path, cause, hint)


def open_weights(path: Path, pretrained: Path | None = None) -> WeightStore:
    """Opens a .safetensors or .bin file, an index of shards, or a folder with one of those.

    If the file has a base that is not where it says, the base is looked for at `pretrained`.
    """
    if os.path.isdir(path):  # noqa: PTH112 - it accepts a name of any length
        path = _file_in(path)
    check_suffix(path, (".safetensors", ".bin", ".json"), "the weights have")
    if path.suffix.lower() == ".json":
        return WeightStore(path, *read_shards(path), pretrained)
    file = TensorFile(path)
    if not is_bin(path):
        return WeightStore(path, [file], read_header(file), pretrained)
    store = WeightStore(path, [file], Header({}, Progress(), {}), pretrained)
    if companion_of(path).exists():
        header = read_header(TensorFile(companion_of(path)))
        # NNTrainer may have trained the .bin further since the companion was written.
        if store.checksum in header.metadata.get(BESIDE_KEY, "").split():
            store.metadata, store.progress, store.own_tensors = header
    return store


def _file_in(folder: Path) -> Path:
    for name in NAMES_IN_A_FOLDER:
        if (folder / name).exists():
            return folder / name
    cause = f"this folder has neither {' nor '.join(NAMES_IN_A_FOLDER)}"
    raise InputError(folder, cause, "Name the weight file itself.")
