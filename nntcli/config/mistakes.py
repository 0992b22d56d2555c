"""Collects the mistakes of a model file, so that one run reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from nntcli.config.source import Origin, SectionError
from nntcli.errors import InputError, InputErrors

MOST_MISTAKES = 30


class Mistakes:
    """As a context manager, it raises what it has collected when its block ends or fails."""

    def __init__(self, main_file: str = "") -> None:
        self._main_file = main_file
        self._found: dict[tuple[str, str], InputError] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def __enter__(self) -> "Mistakes":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):
            self.add(error)
        elif error:
            return
        if self._found:
            raise self._report() from None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A mistake ends the block, and the work goes on after it."""
        try:
            yield
        except InputError as error:
            self.add(error)

    def add(self, error: InputError) -> None:
        """The copies of a block have other names, but a mistake in it counts once."""
        for each in error.errors if isinstance(error, InputErrors) else [error]:
            problem = each.problem if isinstance(each, SectionError) else each.cause
            self._found.setdefault((each.where, problem), each)
        if len(self._found) > MOST_MISTAKES:
            raise self._report() from None

    def _report(self) -> InputError:
        found = list(self._found.values())
        errors = [each for each in found if not _is_consequence(each)] or found
        errors.sort(key=self._place)
        if len(found) > MOST_MISTAKES:
            errors[MOST_MISTAKES:] = [InputError("", "There may be more. Correct these first.")]
        return errors[0] if len(errors) == 1 else InputErrors(errors)

    def _place(self, error: InputError) -> tuple[int, str, int]:
        """The main file by line, then its backbones, then the command line in its own order."""
        origin = error.args[0]
        if not (isinstance(origin, Origin) and origin.line):
            return 2, "", 0
        return 0 if origin.source == self._main_file else 1, origin.source, origin.line


def _is_consequence(error: InputError) -> bool:
    return isinstance(error, SectionError) and error.is_consequence
