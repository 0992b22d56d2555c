"""The object links in every usual way, and its header is valid whatever things are called."""

import _ctypes
import csv
import subprocess
from pathlib import Path

import pytest
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

from nntcli.errors import InputError
from tests.exchange.c.hosts.conftest import FORMS
from tests.exchange.c.hosts.library import Batch, Library
from tests.exchange.c.programs import DRIVER, drive, export_object, link, needs

pytestmark = needs("cc")

TWO_MODELS = Path(__file__).with_name("two_models.c")
NO_TEXT_RELOCATIONS = "-Wl,-z,text"
ODD_NAMES = ['a "b"', "*/ c /*", "back\\", "what??/", "größe 猫", "%s%n", "é7", "net_open"]


def saved_by_driver():
    drive("open net.safetensors 2 train train.dat 3 save saved.safetensors")
    return Path("saved.safetensors").read_bytes()


def has_executable_stack(path):
    with Path(path).open("rb") as file:
        (stack,) = ELFFile(file).iter_segments("PT_GNU_STACK")
        return bool(stack["p_flags"] & P_FLAGS.PF_X)


@pytest.mark.parametrize(
    ("compiler", "ways"),
    [
        ("cc", ["-static", "-static-pie -fPIE", "-no-pie -fno-pie -Wl,--gc-sections"]),
        pytest.param("musl-gcc", ["", "-static"], marks=needs("musl-gcc")),
    ],
)
def test_each_way_of_linking_gives_the_same_weights(place, compiler, ways):
    place("swapping")
    link("-c", DRIVER, output="driver.o")
    link("driver.o", "net.o")
    expected = saved_by_driver()
    for way in ways:
        link(compiler=compiler, flags=[*way.split(), NO_TEXT_RELOCATIONS])
        assert not has_executable_stack("driver"), way
        assert saved_by_driver() == expected, way


def test_a_shared_library_shows_only_its_functions_and_can_be_unloaded(place):
    place("swapping")
    states = []
    for _ in range(2):
        library = Library()
        with library.open() as model:
            model.train(Batch())
            states.append(model.state())
        assert str(Path("libnet.so").resolve()) in Path("/proc/self/maps").read_text()
        _ctypes.dlclose(library.c._handle)
        assert str(Path("libnet.so").resolve()) not in Path("/proc/self/maps").read_text()
    assert states[0] == states[1]
    assert not has_executable_stack("libnet.so")
    with Path("libnet.so").open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        defined = {
            each.name
            for each in symbols
            if each["st_info"]["type"] == "STT_FUNC" and each["st_value"]
        }
    verbs = "open", "predict", "train", "save", "close", "error"
    assert defined == {f"net_{verb}" for verb in verbs}


def test_models_and_instances_do_not_disturb_each_other(place):
    place()
    export_object("model.yaml", *FORMS["swapping"], output="other.o")
    subprocess.run([link(TWO_MODELS, "net.o", "other.o")], check=True)
    saves = [Path(f"{number}.safetensors").read_bytes() for number in range(8)]
    assert saves == saves[:2] * 4
    assert saves[0] != saves[1]


@needs("g++")
@pytest.mark.parametrize(
    ("stem", "prefix"), [("model", "model"), ("llvm", "llvm"), ("My net-v1.2", "My_net_v1_2")]
)
def test_odd_names_give_a_header_for_c99_and_cpp(folder, stem, prefix):
    with Path("data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["x", "kind"], *enumerate(ODD_NAMES)])
    Path("odd.yaml").write_text(
        "model: {loss: cross, batch_size: 2}\n"
        "train_set: {path: data.csv, label: kind}\n"
        "layers: [{type: fully_connected, input_shape: 1, unit: 8, activation: softmax}]"
    )
    export_object("odd.yaml", output=f"{stem}.o")
    Path("names.c").write_text(
        f'#include "{stem}.h"\n#include "{stem}.h"\n#include <stdio.h>\n'
        f"static const char *const names[] = {prefix.upper()}_CLASS_NAMES;\n"
        "int main(void) {\n"
        f"    for (int i = 0; i < {prefix.upper()}_CLASS_COUNT; i++) puts(names[i]);\n"
        f"    {prefix} *opened;\n"
        f'    return {prefix}_open(&opened, "{stem}.safetensors", 1);\n'
        "}\n"
    )
    for compiler, standard in ("cc", "-std=c99"), ("g++", "-std=c++11"):
        program = link("names.c", f"{stem}.o", compiler=compiler, flags=[standard])
        printed = subprocess.run([program], capture_output=True, check=True).stdout
        assert sorted(printed.decode().splitlines()) == sorted(ODD_NAMES)


@pytest.mark.parametrize("stem", ["2nd", "größe", 'a"b', "a*", "_net", "int", "xor", "sem"])
def test_a_name_that_c_cannot_have_is_refused(place, stem):
    place()
    with pytest.raises(InputError, match="the C functions are named after the file"):
        export_object(output=f"{stem}.o")
    assert not Path(f"{stem}.safetensors").exists()
