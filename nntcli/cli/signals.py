"""Handles SIGINT and SIGTERM. They stop a command at once, except that training saves first."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


class Stopped(BaseException):
    """A signal stopped the command. As an exception, it lets partial files be removed."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {detail}".strip())
        self.exit_status = 128 + number


def stop_on_signals() -> None:
    _handle(_stop)


@contextmanager
def signals_noted(numbers: list[int]) -> Iterator[None]:
    """Within the block, a signal does not stop the command but is appended to `numbers`.

    That holds for a second signal too, because `timeout` sends two.
    """
    _handle(lambda number, frame: numbers.append(number))
    try:
        yield
    finally:
        if not numbers:
            stop_on_signals()


def _stop(number: int, frame: object) -> NoReturn:
    _handle(lambda number, frame: None)  # a second signal must not interrupt the clean-up
    raise Stopped(number)


def _handle(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
