"""`nntcli init`: writes a starter model for a data set, and shows the role of each column."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from nntcli.api.starting import write_starter
from nntcli.cli.output import Output
from nntcli.config.overrides import parse_override
from nntcli.data.listener import Listener
from nntcli.data.task import TaskKind


def run(
    output: Output,
    data: Path,
    label: str | None,
    task: str | None,
    settings: Sequence[str],
    target: Path,
) -> None:
    overrides = [parse_override(setting) for setting in settings]
    listener = Listener(output.notice, output.progress)
    found = write_starter(data, label, cast(TaskKind | None, task), overrides, target, listener)
    output.table(("Name", "Role"), found.roles.items())
    output.line(f"Wrote {target} for {found.samples:,} samples. Next: nntcli train {target}")
    output.finish(model=str(target), samples=found.samples, roles=found.roles)
