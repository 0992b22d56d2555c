"""Which files hold a run's last and best epochs.

The best is saved before the last, which names it. It counts only if it matches what the last says.
"""

import os
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from nntcli.config.source import Notice
from nntcli.config.spec import ModelSpec
from nntcli.errors import InputError
from nntcli.training.options import TrainOptions
from nntcli.weights.saving import Header, read_header


class Targets(NamedTuple):
    last: Path | None
    best: Path | None


def targets_of(spec: ModelSpec, options: TrainOptions) -> Targets:
    """Without a file for the best epoch, that takes the usual name, where people will look."""
    path, best = options.save_path, options.save_best_path
    if best or not (path and spec.keeps_best):
        return Targets(path, best if "valid_set" in spec.scored_sets else None)
    return Targets(_last_beside(path), path)


def latest_of(path: Path) -> Path | None:
    """The file from which the run that was saved as `path` goes on, if there is such a run."""
    last = _last_beside(path)
    if last.exists() and best_of(last, path) == path:
        return last
    return path if path.exists() else None


def result_of(path: Path, best_path: Path | None, notice: Notice) -> Path:
    """The weights that stand for the run that was saved as `path`."""
    if not (named := _named_best(path, read_header(path))):
        return path
    if not (best := best_of(path, best_path)):
        notice(f"{named} no longer has this run's best epoch, so the last is used, from {path}.")
    return best or path


def best_of(last: Path, expected: Path | None) -> Path | None:
    """The file with that run's best epoch: the `expected` one, or else the one that it names."""
    header = read_header(last)
    for path in filter(None, (expected, _named_best(last, header))):
        with suppress(InputError):  # missing or damaged
            if _is_best(read_header(path), header):
                return path
    return None


def _is_best(candidate: Header, last: Header) -> bool:
    own, known = candidate.progress, last.progress
    has_that_loss = own.best_loss == known.best_loss
    if not (settings := candidate.metadata.get("settings")):  # older files note no more than that
        return has_that_loss and isfinite(own.best_loss)
    place = (known.best_epoch, 0) if known.best_epoch else (known.epoch, own.samples)
    is_known = has_that_loss and (own.epoch, own.samples) == place
    is_newer = own.best_epoch == own.epoch == known.epoch + 1  # killed between the two saves
    return settings == last.metadata.get("settings") and (is_known or is_newer)


def naming_best(best: Path | None, last: Path) -> dict[str, str]:
    """The last file's metadata. The name is relative, so that the folder may move."""
    if not best:
        return {}
    return {"best_file": os.path.relpath(best.parent.resolve() / best.name, last.parent.resolve())}


def _named_best(path: Path, header: Header) -> Path | None:
    name = header.metadata.get("best_file")
    return path.parent / name if name else None


def _last_beside(path: Path) -> Path:
    return path.with_suffix(f".last{path.suffix}")
