"""--require"""

from collections.abc import Callable, Sequence

from nntcli.cli.output import Output
from nntcli.cli.styles import GOOD, Styled
from nntcli.errors import UnmetError
from nntcli.training.metrics import Metric, Requirement


def enforce(
    output: Output, requirements: Sequence[Requirement], value_of: Callable[[Metric], float]
) -> None:
    verdicts, unmet = [], []
    for requirement in requirements:
        value = value_of(requirement.metric)
        is_met = requirement.is_met_by(value)
        verdicts.append({"require": requirement.text, "value": value, "met": is_met})
        text = f"{requirement.text} (it is {value:.6g})"
        if is_met:
            output.lines([[Styled("Met:", GOOD), f" {text}."]])
        else:
            unmet.append(text)
    if verdicts:
        output.report["requirements"] = verdicts
    if unmet:
        raise UnmetError("", f"Not met: {'; '.join(unmet)}.")
