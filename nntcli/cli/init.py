"""`nntcli init`: writes a starter model for a data set, and shows the role of each column."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from nntcli.api.starting import InitRequest, write_starter
from nntcli.cli.output import Output
from nntcli.config.overrides import parse_override
from nntcli.data.listener import Listener
from nntcli.data.task import TaskKind
from nntcli.errors import InputError


def run(
    output: Output,
    data: Path,
    source: str | None,
    input_shape: str | None,
    label: str | None,
    task: str | None,
    settings: Sequence[str],
    target: Path,
) -> None:
    overrides = [parse_override(setting) for setting in settings]
    listener = Listener(output.notice, output.progress)
    request = InitRequest.checked(data, label, cast(TaskKind | None, task), overrides, target)
    if source is not None:
        from nntcli.api.fine_tuning import write_fine_tuner
        from nntcli.cli.exchange import parse_input_shape

        starter = write_fine_tuner(request, source, parse_input_shape(input_shape), listener)
    elif input_shape:
        raise InputError("--input-shape", "it goes with --from", "Edit the file that init writes.")
    else:
        starter = write_starter(request, listener)
    samples, roles, files = starter.task.samples, starter.task.roles, list(map(str, starter.files))
    output.table(("Name", "Role"), roles.items())
    for remark in starter.remarks:
        output.line(remark)
    beside = f", with {' and '.join(files)}" if files else ""
    output.line(f"Wrote {target} for {samples:,} samples{beside}. Next: nntcli train {target}")
    output.finish(model=str(target), samples=samples, roles=roles, files=files, cut=starter.cut)
