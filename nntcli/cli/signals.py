"""SIGINT and SIGTERM: they end a command at once, but wait for training to save."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


class Stopped(BaseException):
    """By a signal. Raised in the main thread, so that half-written files are cleared away."""

    def __init__(self, number: int, aftermath: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {aftermath}".strip())
        self.exit_status = 128 + number


def stop_on_signals() -> None:
    _handle(_stop)


@contextmanager
def signals_noted(numbers: list[int]) -> Iterator[None]:
    """Meanwhile, they are only added to `numbers`. A second one too: `timeout` sends two."""
    _handle(lambda number, frame: numbers.append(number))
    try:
        yield
    finally:
        if not numbers:
            stop_on_signals()


def _stop(number: int, frame: object) -> NoReturn:
    _handle(lambda number, frame: None)  # another would interrupt the clearing away
    raise Stopped(number)


def _handle(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
