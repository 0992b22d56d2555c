"""Objects for aarch64 run under QEMU, and must agree with those for this machine.

QEMU emulates a core with just the target's instructions, so any other one would fault.
"""

import re
import subprocess
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli.exchange.c import building
from nntcli.executable.status import Status
from tests.exchange.c.every_kernel import CASES
from tests.exchange.c.programs import DRIVER, drive, export_object, link, needs
from tests.kernels.bench import ALL_KERNELS
from tests.kernels.machines import QEMU
from tests.tiny_tokenizer import write_tokenizer

COMPILER, SYMBOL_LISTER = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-nm"
LIBRARIES = "/usr/aarch64-linux-gnu"  # from Debian's libc6-dev-arm64-cross

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aarch64"), needs("cc", COMPILER, QEMU)]

EMULATED = {
    "cortex-a72": "cortex-a72",
    "cortex-a76": "cortex-a76",
    "neoverse-v1": "max,sve=off,sme=off",  # QEMU 7 names no core with i8mm
}
OLDEST, *NEWER = EMULATED
WITH_DOT_PRODUCTS = "quantized", "bfloat16"  # what the newer cores do differently
RUNS = [  # each core's kernels take about 40 seconds to compile
    *((OLDEST, name) for name in CASES),
    *((core, name) for core in NEWER for name in WITH_DOT_PRODUCTS),
]

NEVER_EXPORTED = {
    *("read_samples", "shuffle"),  # they load data sets, which a C program does for itself
    *("peak_float32", "peak_bfloat16", "peak_int8"),  # they measure the CPU for --profile
}
TOLERANCE = 1e-3  # of an array's largest value
RECORDS, STEPS, SAMPLES, THREADS = 64, 4, 11, 3


class Program(NamedTuple):
    """The driver, linked with one model for one CPU, in a folder of its own."""

    folder: Path
    emulator: tuple[str, ...]
    entries: dict[str, int]  # of each kernel, from the start of the object's code

    def drive(self, commands, *options, **keys):
        with chdir(self.folder):
            return drive(commands, under=[*self.emulator, *options], **keys)

    def floats(self, name):
        return np.fromfile(self.folder / name, np.float32)

    def predictions_with(self, weights):
        self.drive(f"open {weights} {THREADS} predict ../inputs.dat {SAMPLES} again.dat")
        return self.floats("again.dat")


class Run(NamedTuple):
    program: Program
    results: dict[str, np.ndarray]
    kernels_called: set[str]  # known only under QEMU


def write_case(case):
    random = np.random.default_rng(0)
    inputs, labels = np.float32(case.inputs(random, RECORDS)), case.labels(random, RECORDS)
    inputs.tofile("inputs.dat")
    np.float32(np.hstack([inputs, labels])).tofile("train.dat")
    np.savez("numbered.npz", x=inputs, y=labels.argmax(axis=1))
    Path("model.yaml").write_text(case.model)
    write_tokenizer(Path("tokenizer"))


def build_program(core):
    """In the current folder. Without a core, it is for this machine."""
    with mock.patch.object(building, "object_file", wraps=building.object_file) as writer:
        export_object("../model.yaml", target=core, threads=THREADS)
    _, _, code, *_ = writer.call_args.args
    entries = {name: code.offsets[name] + kernel.entry for name, kernel in code.kernels.items()}
    if not core:
        link()
        return Program(Path.cwd(), (), entries)
    link(compiler=COMPILER, flags=["-static"])
    return Program(Path.cwd(), (QEMU, "-cpu", EMULATED[core]), entries)


def use_every_function(program, /, *options, **keys):
    """Returns all that the program computed."""
    commands = (
        f"open net.safetensors {THREADS} train ../train.dat {STEPS} save trained.safetensors "
        f"predict ../inputs.dat {SAMPLES} outputs.dat"
    )
    continues = "net_continue" in program.entries
    if continues:
        commands += " continue ../inputs.dat 0 11 next.dat continue ../inputs.dat 11 1 next.dat"
    results = {"loss": np.float32(program.drive(commands, *options, **keys)["loss"])}
    results["outputs"] = program.floats("outputs.dat")
    if continues:
        results["next"] = program.floats("next.dat")
    return results | load_file(program.folder / "trained.safetensors")


def traced_run(program):
    """QEMU logs code when it first reaches it. Here it logs only the kernels' entry points."""
    symbols = subprocess.check_output([SYMBOL_LISTER, program.folder / "driver"], text=True)
    start = int(re.search(r"(\w+) t net_kernels", symbols)[1], 16)
    names = {start + entry: name.partition(".")[0] for name, entry in program.entries.items()}
    ranges, log = ",".join(f"{address:#x}+4" for address in names), program.folder / "code.log"
    results = use_every_function(program, "-d", "in_asm", "-dfilter", ranges, "-D", log)
    reached = re.findall(r"IN:.*\n0x(\w+):", log.read_text())
    return Run(program, results, {names[int(address, 16)] for address in reached})


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """Runs a case on a core, or with None on this machine, once for all tests."""

    @cache
    def folder_of(name):
        with chdir(tmp_path_factory.mktemp("case")):
            write_case(CASES[name])
            return Path.cwd()

    @cache
    def run_of(core, name):
        folder = folder_of(name) / (core or "here")
        folder.mkdir(exist_ok=True)
        with chdir(folder):
            program = build_program(core)
        return traced_run(program) if core else Run(program, use_every_function(program), set())

    return run_of


def assert_agree(actual, expected, what):
    assert np.isfinite(expected).all(), what
    if np.issubdtype(expected.dtype, np.integer):  # packed weights
        np.testing.assert_array_equal(actual, expected, what)
    else:
        limit = TOLERANCE * float(np.abs(expected).max())
        np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, err_msg=what)


@pytest.mark.parametrize(("core", "name"), RUNS)
def test_results_agree_with_this_machines(run_of, core, name):
    expected, actual = run_of(None, name).results, run_of(core, name).results
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert_agree(actual[key], values, key)


def test_the_models_call_every_kernel(run_of):
    called = set().union(*(run_of(OLDEST, name).kernels_called for name in CASES))
    functions = "open", "train", "predict", "continue", "save", "close"
    others = {*building.THREAD_KERNELS, *(f"net_{name}" for name in functions)}
    assert called == ALL_KERNELS - NEVER_EXPORTED | others


@pytest.mark.parametrize("core", NEWER)
def test_the_newer_cores_run_their_dot_products(run_of, core):
    called = set().union(*(run_of(core, name).kernels_called for name in WITH_DOT_PRODUCTS))
    assert called >= {"matmul_int8", "matmul_bfloat16"}


@pytest.mark.parametrize("name", CASES)
def test_each_architecture_opens_the_others_save(run_of, name):
    here, there = run_of(None, name), run_of(OLDEST, name)
    for reader, writer in (here, there), (there, here):
        saved = f"../{writer.program.folder.name}/trained.safetensors"
        assert_agree(reader.program.predictions_with(saved), writer.results["outputs"], saved)


@pytest.mark.parametrize("is_in_library", [False, True])
def test_dynamic_linking_gives_the_same_bits(run_of, is_in_library):
    program, expected, _ = run_of(OLDEST, "swapped")
    with chdir(program.folder):
        if is_in_library:
            link("net.o", output="libnet.so", compiler=COMPILER, flags=["-shared"])
        link(
            DRIVER, "./libnet.so" if is_in_library else "net.o", output="dynamic", compiler=COMPILER
        )
    actual = use_every_function(program, "-L", LIBRARIES, program="./dynamic")
    for key, values in expected.items():
        assert actual[key].tobytes() == values.tobytes(), key


@pytest.mark.parametrize(
    ("core", "older"),
    [("cortex-a76", "cortex-a72"), ("neoverse-v1", "cortex-a72"), ("neoverse-v1", "cortex-a76")],
)
def test_an_older_core_refuses_the_object(run_of, core, older):
    program = run_of(core, "quantized").program._replace(emulator=(QEMU, "-cpu", older))
    program.drive("open net.safetensors 1", status=Status.UNSUPPORTED_CPU)
