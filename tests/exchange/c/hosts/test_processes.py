"""The scenarios of host.c, and what else can happen to a process."""

import platform
import subprocess
import time
from pathlib import Path

import pytest

from nntcli.executable.status import Status
from tests.exchange.c.hosts.library import Library
from tests.exchange.c.programs import drive, link, needs

pytestmark = needs("cc")

HOST = Path(__file__).with_name("host.c")
WRAPPERS = "-Wl,--wrap=mmap,--wrap=munmap,--wrap=pthread_create"
SCENARIOS = "resources scarcity file_size_limit signals float_control forks closed_streams"
IS_X86 = platform.machine() == "x86_64"
KILLS = 50


def link_host():
    return link(HOST, "net.o", "-lm", output="host", flags=[WRAPPERS])


def result_of(*command):
    Path("result.safetensors").unlink(missing_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, (command[-1], done.stderr)
    return Path("result.safetensors").read_bytes()


@pytest.mark.parametrize("form", ["plain", "swapping"])
def test_an_awkward_host_gets_the_same_weights(place, form):
    place(form)
    host = link_host()
    expected = result_of(host, "undisturbed")
    for scenario in [*SCENARIOS.split(), "small_stack"]:
        assert result_of(host, scenario) == expected, scenario
    assert Path("child.safetensors").read_bytes() == expected


@needs("unshare", "mount")
def test_a_full_disk_loses_nothing(place):
    """The small file system exists only in the command's own namespace."""
    Path("disk").mkdir()
    shell = "unshare", "--map-root-user", "--mount", "sh", "-ec"
    mount = "mount -t tmpfs -o size=2m none disk"
    if subprocess.run([*shell, mount], capture_output=True).returncode:
        pytest.skip("needs permission to mount")
    place("swapping")
    expected = result_of(link_host(), "undisturbed")
    script = f"{mount}; cd disk; cp ../net.safetensors .; ../host full_disk; cp result* .."
    assert result_of(*shell, script) == expected


@needs("qemu-x86_64")
@pytest.mark.skipif(not IS_X86, reason="the object is for this CPU")
@pytest.mark.parametrize("cpu", ["qemu64", "SandyBridge", "Haswell,-fma", "Haswell,-xsave"])
def test_an_older_cpu_is_refused(place, cpu):
    place()
    link()
    drive("open net.safetensors 2", Status.UNSUPPORTED_CPU, under=["qemu-x86_64", "-cpu", cpu])


@pytest.mark.slow
@needs("valgrind")
@pytest.mark.skipif(not IS_X86, reason="the target is x86-64")
@pytest.mark.parametrize("form", ["plain", "budget"])
def test_valgrind_finds_no_error_or_leak(place, form):
    place(form, target="avx2")  # Valgrind lacks AVX-512
    has_swap_file = "NET_SWAP_FILE_BYTES 0" not in Path("net.h").read_text()
    assert has_swap_file == (form == "budget")
    link()
    valgrind = "valgrind --error-exitcode=99 --leak-check=full --errors-for-leak-kinds=all"
    commands = "open net.safetensors 3 train train.dat 2 save saved.safetensors "
    commands += "open saved.safetensors 2 train train.dat 1 predict train.dat 3 outputs.dat"
    assert len(drive(commands, under=valgrind.split())["loss"]) == 3


@pytest.mark.slow
def test_each_kill_during_a_save_leaves_a_file_that_opens(place, random):
    place("budget")
    host, library, weights = link_host(), Library(), Path("net.safetensors")
    size, draft, moments = weights.stat().st_size, Path(".net.safetensors.part"), []
    for _ in range(10 * KILLS):
        with subprocess.Popen([host, "endless_saves"], stdout=subprocess.PIPE, bufsize=0) as saver:
            assert saver.stdout.read(1) == b"("
            start = time.perf_counter()
            assert saver.stdout.read(1) == b")"
            duration, before = time.perf_counter() - start, weights.read_bytes()
            assert saver.stdout.read(1) == b"("
            time.sleep(random.uniform(0, duration))
            saver.kill()
            was_saving = not saver.stdout.read().endswith(b")")
        assert library.status_of_opening(weights) is Status.OK
        assert weights.stat().st_size > size  # it has the optimizer's state
        if was_saving and draft.exists():  # so the new file was begun, and not yet renamed
            moments.append(draft.stat().st_size / len(before))
        if len(moments) == KILLS:
            break
    print("the drafts' shares of a whole file:", sorted(round(share, 2) for share in moments))
    assert len(moments) == KILLS
    assert min(moments) < 1 == max(moments)
