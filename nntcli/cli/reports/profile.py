"""--profile and --trace"""

import json
from pathlib import Path
from typing import Any

from nntcli.cli.output import Output
from nntcli.config.spec import ModelSpec
from nntcli.training.profile import count_steps, profile_rows, trace_events
from nntcli.training.session import Pass
from nntcli.weights.atomic import check_writable, replacing


def check_trace(path: Path | None, spec: ModelSpec, *other_files: Path) -> None:
    if path:
        check_writable(path, [spec.save_path, *spec.read_paths, *other_files])


def report_profile(output: Output, data: Pass, trace: Path | None) -> None:
    if not (steps := count_steps(data)):
        return
    rows = profile_rows(data)
    total = sum(row.seconds for row in rows)
    report: list[dict[str, Any]] = [
        {
            "layer": row.layer,
            "phase": row.phase,
            "seconds_per_step": row.seconds / steps,
            "share": row.seconds / total,
            "gflops": row.flops / row.seconds / 1e9 if row.flops else None,
        }
        for row in rows
    ]
    output.report["profile"] = report
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps({"traceEvents": list(trace_events(data))}).encode())
    if not output.as_json:
        gflops = sum(row.flops for row in rows) / total / 1e9
        last_row = ("(step)", "", f"{1e3 * total / steps:.3f}", "", f"{gflops:.0f}")
        header = ("Layer", "Phase", ">ms/step", ">Share", ">GFLOP/s")
        output.table(header, [*map(_cells, report), last_row])


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        row["layer"],
        row["phase"],
        f"{1e3 * row['seconds_per_step']:.3f}",
        f"{row['share']:.1%}",
        f"{row['gflops']:.0f}" if row["gflops"] else "",
    )
