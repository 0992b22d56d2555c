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
SCENARIOS = (
    *("resources", "scarcity", "file_size_limit", "signals", "float_control", "forks"),
    *("closed_streams", "small_stack"),
)
IS_X86 = platform.machine() == "x86_64"
EMULATOR = "qemu-x86_64", "-cpu"
KILLS = 50


def link_host(compiler="cc"):
    return link(HOST, "net.o", "-lm", output="host", compiler=compiler, flags=[WRAPPERS])


def result_of(*command):
    Path("result.safetensors").unlink(missing_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, (command[-1], done.stderr)
    return Path("result.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("form", "compiler"),
    [
        ("plain", "cc"),
        ("swapping", "cc"),
        pytest.param("swapping", "musl-gcc", marks=[needs("musl-gcc"), pytest.mark.slow]),
    ],
)
def test_an_awkward_host_gets_the_same_weights(place, form, compiler):
    place(form)
    host = link_host(compiler)
    expected = result_of(host, "undisturbed")
    for scenario in SCENARIOS:
        assert result_of(host, scenario) == expected, scenario
    assert Path("child.safetensors").read_bytes() == expected


@pytest.fixture
def shell_with_disk(folder):
    """Makes a command that runs a script in a small file system, which only it can see."""

    def command(script):
        mount = "mount -t tmpfs -o size=2m none disk; cd disk"
        return "unshare", "--map-root-user", "--mount", "sh", "-ec", f"{mount}; {script}"

    Path("disk").mkdir()
    if subprocess.run(command("true"), capture_output=True).returncode:
        pytest.skip("needs permission to mount")
    return command


@needs("unshare", "mount")
def test_a_full_disk_loses_nothing(place, shell_with_disk):
    place("swapping")
    expected = result_of(link_host(), "undisturbed")
    script = "cp ../net.safetensors .; ../host full_disk; cp result.safetensors .."
    assert result_of(*shell_with_disk(script)) == expected


@needs("unshare", "mount")
def test_weights_on_a_read_only_disk_can_be_trained_and_saved_elsewhere(place, shell_with_disk):
    place("swapping")
    link()
    shell = shell_with_disk('cp ../net.safetensors .; mount -o remount,ro,bind .; "$0" "$@"')
    commands = "open net.safetensors 2 train ../train.dat 1 save ../saved save net.safetensors"
    values = drive(commands, Status.CANNOT_WRITE, program="../driver", under=shell)
    assert len(values["save_seconds"]) == 1


@needs("qemu-x86_64")
@pytest.mark.skipif(not IS_X86, reason="the object is for this CPU")
def test_the_oldest_cpu_is_refused(place):
    place()
    link()
    drive("open net.safetensors 2", Status.UNSUPPORTED_CPU, under=[*EMULATOR, "qemu64"])


@pytest.mark.slow
@needs("qemu-x86_64")
@pytest.mark.skipif(not IS_X86, reason="the target is x86-64")
def test_a_cpu_needs_all_of_the_target_and_no_more(place):
    place(target="avx2")
    link()
    commands = "open net.safetensors 2 train train.dat 1 save saved.safetensors"
    for cpu in ("SandyBridge", "Haswell,-avx2", "Haswell,-fma", "Haswell,-xsave"):
        drive(commands, Status.UNSUPPORTED_CPU, under=[*EMULATOR, cpu])
    drive(commands, under=[*EMULATOR, "Haswell"])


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
    exported_size, draft, shares = weights.stat().st_size, Path(".net.safetensors.part"), []
    for _ in range(10 * KILLS):
        with subprocess.Popen([host, "endless_saves"], stdout=subprocess.PIPE, bufsize=0) as saver:
            assert saver.stdout.read(1) == b"("
            start = time.perf_counter()
            assert saver.stdout.read(1) == b")"
            duration = time.perf_counter() - start
            assert saver.stdout.read(1) == b"("
            time.sleep(duration * random.uniform() ** 3)  # later, it only waits for the disk
            saver.kill()
        assert library.status_of_opening(weights) is Status.OK
        assert weights.stat().st_size > exported_size  # it has the optimizer's state
        if draft.exists():  # the kill came after a save began, and before it renamed its file
            shares.append(draft.stat().st_size / weights.stat().st_size)
        if len(shares) >= KILLS and min(shares) < 1:
            break
    print(f"{len(shares)} kills during a save, {sum(share < 1 for share in shares)} while writing")
    assert len(shares) >= KILLS
    assert min(shares) < 1
