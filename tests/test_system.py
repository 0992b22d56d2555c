"""Unusual systems, through a made-up /proc and /sys."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nntcli import system
from nntcli.errors import InputError
from nntcli.kernels.cache import chosen_target

MIB = 2**20


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def proc(folder, monkeypatch):
    monkeypatch.setattr(system, "PROC", folder / "proc")


@pytest.mark.parametrize(
    ("controllers", "limited", "own"),
    [
        ("cpu", "cpu/pod/job", "cpu/pod/job"),
        ("cpu", "cpu/pod", "cpu/pod/job"),
        ("cpu,cpuacct", "cpu,cpuacct/pod", "cpu,cpuacct/pod/job"),
        ("cpuacct,cpu", "cpu,cpuacct/pod/job", "cpu,cpuacct/pod/job"),
        ("cpu,cpuacct", "cpu/job", "cpu/job"),  # a container's mount starts at /pod
        ("cpu,cpuacct", "cpu", "cpu"),
    ],
)
def test_a_nested_quota_of_cgroup_v1_counts(proc, monkeypatch, controllers, limited, own):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    write({"proc/self/cgroup": f"4:cpuset:/other\n3:{controllers}:/pod/job\n0::/\n"})
    for group, quota in {"cpu/other": 100_000, own: -1, limited: 250_000}.items():
        write({f"sys/{group}/cpu.cfs_quota_us": f"{quota}\n"})
        write({f"sys/{group}/cpu.cfs_period_us": "100000\n"})
    assert system.usable_cpus(Path("sys")) == 3


def test_a_cpu_without_sse_4_1_is_refused(proc, monkeypatch):
    monkeypatch.setattr(system, "machine", lambda: "x86_64")
    write({"proc/cpuinfo": "flags\t\t: fpu sse2 ssse3 sse4_1\n"})
    system.check_cpu()
    write({"proc/cpuinfo": "flags\t\t: fpu sse2 ssse3 sse4a\n"})
    with pytest.raises(InputError, match=r"this CPU lacks SSE4\.1"):
        chosen_target()


@pytest.mark.skipif(system.machine() != "x86_64", reason="needs x86-64")
def test_a_command_refuses_such_a_cpu_before_it_imports_numpy(folder):
    write({"cpuinfo": "flags\t\t: fpu sse2\n"})
    program = (
        "import pathlib, sys; sys.modules['numpy'] = None; from nntcli import system;"
        "system.PROC = pathlib.Path(); from nntcli.cli.main import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", program, "plan"], capture_output=True, text=True)
    assert (done.returncode, "lacks SSE4.1" in done.stderr) == (2, True)


@pytest.mark.parametrize(("maximum_rss", "peak"), [(500, 90), (600, 600)])
def test_memory_is_measured_under_gvisor(proc, monkeypatch, maximum_rss, peak):
    """It has neither VmHWM nor RssAnon. Here the process starts with its parent's peak of 500."""
    monkeypatch.setattr(system, "_usage", system._Usage(inherited_peak=500 * MIB))
    monkeypatch.setattr(system, "_maximum_rss", lambda: maximum_rss * MIB)
    write({"proc/meminfo": "MemAvailable: 102400 kB\n"})
    for size in (90, 60):
        write({"proc/self/status": f"Name:\tnntcli\nGroups:\t \nVmRSS:\t{size << 10} kB\n"})
        system.note_peak()
    assert system.resident_bytes() == 60 * MIB
    assert system.peak_resident_bytes() == peak * MIB
    assert system.available_bytes(Path("sys")) == 160 * MIB
    assert system.run_in_child(system.resident_bytes) > 60 * MIB


def test_a_childs_peak_counts_with_the_pages_that_it_has_copied():
    """In a child itself, whose peak starts anew."""

    def peaks():
        shared = np.ones(40 * MIB, np.uint8)
        found = [system.peak_resident_bytes()]
        for work in (shared.max, lambda: np.ones(30 * MIB, np.uint8).max(), lambda: shared.fill(2)):
            system.run_in_child(work)
            found.append(system.peak_resident_bytes())
        return found

    before, reading, allocating, writing = np.array(system.run_in_child(peaks)) / MIB
    np.testing.assert_allclose([reading, allocating, writing] - before, [0, 30, 40], atol=4)


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({}, False),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
    ],
)
def test_threads_respect_a_containers_quota(tmp_path, files, is_limited):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert system.usable_cpus(tmp_path) == (1 if is_limited else len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": 300 * MIB,
            "memory.current": 250 * MIB,
            "memory.stat": "{0}active_file {1} {0}inactive_file {1}",
        },
        {
            "memory/memory.limit_in_bytes": 300 * MIB,
            "memory/memory.usage_in_bytes": 250 * MIB,
            "memory/memory.stat": "active_file 0 total_active_file {1} total_inactive_file {1}",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limit_counts_as_available(folder, files):
    (folder / "memory").mkdir()
    for name, content in files.items():
        (folder / name).write_text(str(content).format("", 10 * MIB))
    own = 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    assert system.available_bytes(folder) - own == pytest.approx(70 * MIB, abs=MIB)
