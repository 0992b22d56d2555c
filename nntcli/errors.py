"""Failures that are reported as a message and an exit status, never as a traceback."""

MOST_MISTAKES = 30
"""That one message lists."""


class NntcliError(Exception):
    """`where` names the file and line or row, `cause` the fault, and `hint` what to do."""

    exit_status, status = 1, "error"

    def __init__(self, where: object, cause: str, hint: str = "") -> None:
        super().__init__(where, cause, hint)
        self.where, self.cause, self.hint = str(where or ""), cause, hint

    def __str__(self) -> str:
        message = f"{self.where}: {self.cause}" if self.where else self.cause
        return f"{message}. {self.hint}" if self.hint else message


class InputError(NntcliError):
    """The command line, the model, its data or its weights are wrong."""

    exit_status = 2


class InputErrors(InputError):
    """Several mistakes, with a line for each. `where`, `cause` and `hint` are the first one's."""

    def __init__(self, errors: list[InputError]) -> None:
        super().__init__(errors[0].where, errors[0].cause, errors[0].hint)
        self.errors, self.args = errors, (errors,)

    def __str__(self) -> str:
        lines = [str(error) for error in self.errors]
        if len(lines) > MOST_MISTAKES:
            lines[MOST_MISTAKES:] = ["There are more mistakes. Correct these first."]
        return "\n".join(lines)


class RunError(NntcliError):
    """The input was accepted, but the run failed."""


class UnmetError(NntcliError):
    """The work was done, but a score is not what was required."""

    exit_status, status = 3, "unmet"
