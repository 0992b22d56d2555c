"""Collects the mistakes of a model file, so that one run reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from nntcli.config.source import Origin, SectionError
from nntcli.errors import MOST_MISTAKES, InputError, InputErrors


class Mistakes:
    """As a context manager, it raises what it has collected when its block ends or fails."""

    def __init__(self, main_file: str = "") -> None:
        self._main_file = main_file
        self._found: dict[tuple[str, str], InputError] = {}
        self._consequence: InputError | None = None  # raised only if its cause is not known here

    def __bool__(self) -> bool:
        return bool(self._found or self._consequence)

    def __enter__(self) -> "Mistakes":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):
            self.add(error)
        elif error:
            return
        if self._found:
            raise self._report() from None
        if self._consequence:
            raise self._consequence from None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A mistake ends the block, and the work goes on after it."""
        try:
            yield
        except InputError as error:
            self.add(error)

    def add(self, error: InputError) -> None:
        """Raises once there are more than can be shown.

        The copies of a block have other names, but a mistake in it counts once.
        """
        for each in error.errors if isinstance(error, InputErrors) else [error]:
            if not isinstance(each, SectionError):
                self._found.setdefault((each.where, each.cause), each)
            elif each.is_consequence:
                self._consequence = each
            else:
                self._found.setdefault((each.where, each.problem), each)
        if len(self._found) > MOST_MISTAKES:
            raise self._report() from None

    def _report(self) -> InputError:
        errors = sorted(self._found.values(), key=self._place)
        return errors[0] if len(errors) == 1 else InputErrors(errors)

    def _place(self, error: InputError) -> tuple[int, str, int]:
        """The main file by line, then its backbones, then the command line in its own order."""
        origin = error.args[0]
        if not (isinstance(origin, Origin) and origin.line):
            return 2, "", 0
        return 0 if origin.source == self._main_file else 1, origin.source, origin.line
