"""Failures that are reported as a message and an exit status, never as a traceback."""

from importlib.util import find_spec

MAX_REPORTED_MISTAKES = 30


class KeyHint:
    """A hint that tells the user to set keys of a data set.

    Each `{}` in the template stands for one setting, which is a key or a (key, value) pair. The
    settings are kept as values because they are written differently in a model file and on the
    command line of `init`, where no model file exists yet.
    """

    def __init__(self, template: str, *settings: str | tuple[str, object]) -> None:
        self._template, self._settings = template, settings

    def __str__(self) -> str:
        """The hint for someone who edits a model file."""
        return self._format(key_only="'{}'", key_and_value="`{} = {}`")

    def as_options(self, section: str) -> str:
        """The hint with each setting written as a `--set` option for that section."""
        option = f"--set {section}."
        return self._format(key_only=f"`{option}{{}}=VALUE`", key_and_value=f"`{option}{{}}={{}}`")

    def _format(self, key_only: str, key_and_value: str) -> str:
        texts = [
            key_only.format(setting) if isinstance(setting, str) else key_and_value.format(*setting)
            for setting in self._settings
        ]
        return self._template.format(*texts)


Hint = str | KeyHint


class NntcliError(Exception):
    """`where` is the file and line or row, `cause` what is wrong, and `hint` what to do."""

    exit_status = 1
    status = "error"  # in the report of --json

    def __init__(self, where: object, cause: str, hint: Hint = "") -> None:
        super().__init__(where, cause, hint)
        self.where, self.cause, self.hint = str(where or ""), cause, str(hint)
        self.key_hint = hint if isinstance(hint, KeyHint) else None

    def __str__(self) -> str:
        message = f"{self.where}: {self.cause}" if self.where else self.cause
        return f"{message}. {self.hint}" if self.hint else message


class InputError(NntcliError):
    """The command line, the model, its data or its weights are wrong."""

    exit_status = 2


class InputErrors(InputError):
    """Several mistakes, printed one per line. `where`, `cause` and `hint` describe the first."""

    def __init__(self, errors: list[InputError]) -> None:
        super().__init__(errors[0].where, errors[0].cause, errors[0].hint)
        self.errors = errors
        self.args = (errors,)  # pickle passes these to the constructor

    def __str__(self) -> str:
        lines = [str(error) for error in self.errors]
        if len(lines) > MAX_REPORTED_MISTAKES:
            lines[MAX_REPORTED_MISTAKES:] = ["There are more mistakes. Correct these first."]
        return "\n".join(lines)


class RunError(NntcliError):
    """The input was accepted, but the run failed."""


class UnmetError(NntcliError):
    """The run finished, but a score does not meet a `--require` condition."""

    exit_status = 3
    status = "unmet"


def require_packages(where: object, purpose: str, extra: str, *packages: str) -> None:
    """Refuses work that needs optional packages which are not installed. It imports none."""
    if missing := [name for name in packages if not find_spec(name)]:
        cause = f"{purpose} needs {' and '.join(missing)}, which nntcli does not install by default"
        raise InputError(where, cause, installing_hint(extra))


def installing_hint(extra: str) -> str:
    command = f"pip install '.[{extra}]'"
    return f"Run `{command}` in nntcli's folder, or with its wheel file in place of the dot."
