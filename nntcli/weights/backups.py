"""Keeps the files of earlier runs, as NAME.earlier-1.EXT and so on."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.weights.atomic import replacing

EARLIER_RUNS_KEPT = 3


def keep_aside(path: Path, notice: Notice, *companions: Callable[[Path], Path]) -> None:
    """Gives the file a second name, so that it stays in place until it is replaced.

    Doing it again after a kill finishes the job, and pushes out no further file.
    """
    names = [path.with_suffix(f".earlier-{n + 1}{path.suffix}") for n in range(EARLIER_RUNS_KEPT)]
    if not (names[0].exists() and names[0].samefile(path)):
        _push_back(path, names, companions)
    notice(f"The earlier {path} is kept as {names[0]}.")


def _push_back(path: Path, names: list[Path], companions: Sequence[Callable[[Path], Path]]) -> None:
    free = next((n for n, name in enumerate(names) if not name.exists()), len(names) - 1)
    for newer, older in reversed(list(pairwise(names[: free + 1]))):
        for locate in (*companions, Path):
            if locate(newer).exists():
                locate(newer).replace(locate(older))
    for locate in (*companions, Path):
        locate(names[0]).unlink(missing_ok=True)
        if locate(path).exists():
            _link_or_copy(locate(path).resolve(), locate(names[0]))


def _link_or_copy(source: Path, name: Path) -> None:
    try:
        name.hardlink_to(source)
    except OSError:  # FAT and some network file systems have no links
        import shutil

        with source.open("rb") as file, replacing(name) as copy:
            shutil.copyfileobj(file, copy)
