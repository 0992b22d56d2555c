"""nntcli init"""

from collections.abc import Sequence
from pathlib import Path

from nntcli.cli.output import Output
from nntcli.config.source import YAML_SUFFIXES
from nntcli.data.listener import Listener
from nntcli.data.tasks import find_task
from nntcli.errors import InputError
from nntcli.formats.atomic import check_suffix, check_writable, replacing
from nntcli.formats.starter import starter_text


def run(
    output: Output,
    data: Path,
    label: str | None,
    task: str | None,
    settings: Sequence[str],
    target: Path,
) -> None:
    check_suffix(target, YAML_SUFFIXES, "to write")
    if target.exists() or target.is_symlink():
        raise InputError(target, "this file exists", "Choose another name with --output.")
    check_writable(target)
    found = find_task(data, label, Listener(output.notice, output.progress))
    with replacing(target) as file:
        file.write(starter_text(found, data, target.parent).encode(errors="surrogateescape"))
    output.table(("Name", "Role"), found.roles.items())
    output.line(f"Wrote {target} for {found.samples:,} samples. Next: nntcli train {target}")
    output.finish(model=str(target), samples=found.samples, roles=found.roles)
