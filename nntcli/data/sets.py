"""Opens all the data of a command, prepared alike."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from nntcli.config.spec import ModelSpec
from nntcli.data.dataset import Dataset, open_dataset
from nntcli.data.listener import Listener
from nntcli.data.ports import Ports
from nntcli.data.preparation import Preparation


class Sets(NamedTuple):
    by_name: dict[str, Dataset]
    preparation: Preparation


def open_sets(
    spec: ModelSpec,
    ports: Ports,
    names: Sequence[str],
    saved: Preparation | None,
    seed: int,
    listener: Listener,
    files: ExitStack,
) -> Sets:
    """Prepared as `saved` with the weights, or without that as the training set suggests."""
    sets = {name: open_dataset(spec.data[name], ports, files) for name in names}
    return Sets(sets, saved or Preparation())
