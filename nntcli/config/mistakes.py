"""Collects the mistakes of a model file, so that one run reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from nntcli.config.source import Origin, SectionError
from nntcli.errors import MAX_REPORTED_MISTAKES, InputError, InputErrors


class Mistakes:
    """Collects InputErrors. As a context manager, it raises them together when its block ends."""

    def __init__(self, main_file: str = "") -> None:
        self._main_file = main_file
        self._found: dict[tuple[str, str], InputError] = {}
        # An error that follows from another mistake is raised only if nothing else was found.
        self._consequence: InputError | None = None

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
        """Records an InputError that the block raises, and continues after the block."""
        try:
            yield
        except InputError as error:
            self.add(error)

    def add(self, error: InputError) -> None:
        """Records an error, and raises all of them as soon as there are too many to show.

        Errors with the same origin and problem count once, so a mistake in a block is not repeated
        for each copy of the block.
        """
        for each in error.errors if isinstance(error, InputErrors) else [error]:
            if not isinstance(each, SectionError):
                self._found.setdefault((each.where, each.cause), each)
            elif each.is_consequence:
                self._consequence = each
            else:
                self._found.setdefault((each.where, each.problem), each)
        if len(self._found) > MAX_REPORTED_MISTAKES:
            raise self._report() from None

    def _report(self) -> InputError:
        errors = sorted(self._found.values(), key=self._sort_key)
        return errors[0] if len(errors) == 1 else InputErrors(errors)

    def _sort_key(self, error: InputError) -> tuple[int, str, int]:
        """Orders errors by line: those of the main file, then of backbones, then of options."""
        origin = error.args[0]
        if not (isinstance(origin, Origin) and origin.line):
            return 2, "", 0
        return 0 if origin.source == self._main_file else 1, origin.source, origin.line
