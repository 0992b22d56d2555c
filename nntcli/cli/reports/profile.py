"""--profile and --trace"""

import json
from pathlib import Path
from typing import Any

from nntcli.cli.output import Output
from nntcli.config.spec import ModelSpec
from nntcli.engine import Engine
from nntcli.training.profile import Row, count_steps, profile_rows, total_row, trace_events
from nntcli.training.session import Pass
from nntcli.weights.atomic import check_writable, replacing


def check_trace(path: Path | None, spec: ModelSpec, *other_files: Path) -> None:
    if path:
        check_writable(path, [spec.save_path, *spec.read_paths, *other_files])


def report_profile(output: Output, engine: Engine, data: Pass, trace: Path | None) -> None:
    from nntcli.training.peak import peak_rates

    if not (steps := count_steps(data)):
        return
    rows = profile_rows(data)
    whole = total_row("(step)", "", rows)
    peaks = peak_rates(engine, whole.executed_flops)

    def describe(row: Row) -> dict[str, Any]:
        return {
            "layer": row.layer,
            "phase": row.phase,
            "seconds_per_step": row.seconds / steps,
            "share": row.seconds / whole.seconds,
            "gflops": row.flops / row.seconds / 1e9 if row.flops else None,
            "type": "+".join(name for name, _ in row.executed_flops.most_common()) or None,
            "peak_share": row.peak_share(peaks) if row.flops else None,
        }

    output.report["profile"] = report = list(map(describe, rows))
    output.report["peak_gflops"] = peak_gflops = {name: peaks[name] / 1e9 for name in peaks}
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps({"traceEvents": list(trace_events(data))}).encode())
    if not output.as_json:
        header = ("Layer", "Phase", ">ms/step", ">Share", ">GFLOP/s", ">Of peak", "Type")
        output.table(header, [*map(_cells, report), _cells(describe(whole) | {"type": None})])
        if peaks:
            rates = ", ".join(f"{name} {rate:.0f}" for name, rate in peak_gflops.items())
            output.line(f"Peak GFLOP/s of these threads: {rates}.")


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        row["layer"],
        row["phase"],
        f"{1e3 * row['seconds_per_step']:.3f}",
        f"{row['share']:.1%}",
        f"{row['gflops']:.0f}" if row["gflops"] else "",
        f"{row['peak_share']:.0%}" if row["peak_share"] else "",
        row["type"] or "",
    )
