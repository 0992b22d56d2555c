"""How the opening of data tells the user what it does."""

from collections.abc import Callable
from typing import NamedTuple

from nntcli.config.source import Notice


class Listener(NamedTuple):
    notice: Notice = lambda message: None
    progress: Callable[[str, float], None] = lambda what, share: None
    """Of a long job, from 0 to 1. It may be told often."""
