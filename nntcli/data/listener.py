"""Callbacks through which long work, such as opening data, reports to the user."""

from collections.abc import Callable
from typing import NamedTuple

from nntcli.config.source import Notice


class Listener(NamedTuple):
    notice: Notice = lambda message: None
    progress: Callable[[str, float], None] = lambda what, share: None
    """Takes what is being done, and how much of it, from 0 to 1. It may be called often."""
