"""What a person at a terminal sees."""

import json
import re
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

from nntcli.cli.display.styles import text_of
from nntcli.cli.display.tables import table_lines
from nntcli.cli.reports.loss_curve import LossCurve
from nntcli.cli.reports.progress import TimeLeft, clock_text
from nntcli.training.epoch_log import Epoch
from tests.cli.terminal import STYLE, on_terminal
from tests.harness import dense, model_text, nntcli, report, source
from tests.marks import sweep
from tests.project import write_project

MIB = 2**20
ODD_NAMES = ["[bold]", ":smile:", "[/]", "企鹅" * 9, "a\x1b[2Jb", "a long name " * 4 + "end"]
ENDLESS = "train", "--no-save", "--epochs", 10**6


@pytest.fixture(autouse=True)
def project(folder):
    write_project()


def script(text):
    """A command that runs this with an `output`."""
    start = "from nntcli.cli.output import Output; output = Output(as_json=False)\n"
    return [sys.executable, "-c", start + text]


def write_table_of_classes(names):
    rows = (f"{number % len(names)},{names[number % len(names)]}\n" for number in range(120))
    Path("t.csv").write_text("x,y\n" + "".join(rows))
    data = {"path": "t.csv", "label": "y", "header": True}
    layers = [source(1), dense("out", len(names), activation="softmax")]
    keys = {"loss": "cross", "epochs": 3}
    Path("model.yaml").write_text(model_text(layers, model=keys, train_set=data, test_set=data))


@pytest.mark.parametrize("width", sweep([50, 80], quick=1))
def test_every_command_fits_the_width_in_colour(width):
    for line in ("train --profile", "eval", "compile", "plan", "plan --show-memory"):
        shown = on_terminal(*line.split(), width=width)
        assert max(map(cell_len, shown.drawn)) <= width, shown.text
        assert "\x1b[36m" in shown.raw
        assert "\x1b" not in STYLE.sub("", shown.raw)  # so the cursor is never hidden
    failed = on_terminal("train", "--set", f"out.{'x' * 90}=1", width=width, status=2)
    assert max(map(cell_len, failed.drawn)) <= width
    assert failed.raw.startswith("\x1b[1;31mError: ")


def test_epochs_are_a_table_or_else_keep_their_labels():
    piped = nntcli("train", "--no-save").stdout.split()
    wide, narrow = (on_terminal("train", "--no-save", width=width).lines for width in (80, 30))
    assert wide[0].split() == ["Epoch", "Loss", "Valid", "loss", "Accuracy", "Time", "Samples/s"]
    assert wide[1].split()[:4] == ["1/4", piped[3], piped[6], piped[8]]
    assert narrow[:2] == [f"epoch 1/4  loss {piped[3]}", f"  valid loss {piped[6]}"]


@pytest.mark.slow
def test_a_narrow_graph_still_has_every_key_and_connection():
    layers = [source(2), dense("a", 3), dense("b", 3, "in")]
    layers.append({"name": "sum", "type": "addition", "input_layers": ["a", "b"]})
    Path("model.yaml").write_text(model_text(layers))
    words = on_terminal("compile", width=50).text.split()
    keys = [word for word in nntcli("compile").stdout.split() if "=" in word]
    assert len(keys) > 3
    assert set(words) >= {*keys, "input_layers=a,b"}


@pytest.mark.parametrize("variables", sweep([{"NO_COLOR": "1"}, {"TERM": "dumb"}], quick=1))
def test_without_colour_nothing_is_escaped_and_all_still_fits(variables):
    for line, status in (("compile", 0), ("train --require test_loss<0", 3)):
        shown = on_terminal(*line.split(), width=60, status=status, **variables)
        assert "\x1b" not in shown.raw
        assert max(map(len, shown.drawn)) <= 60


@pytest.mark.parametrize(
    ("options", "pipe", "is_plain"),
    sweep(
        [
            ([], None, False),
            (["--quiet"], None, True),
            (["--json"], None, True),
            ([], "stdout", True),
            ([], "stderr", True),
        ],
        quick=2,
    ),
)
def test_only_a_terminal_imports_rich(options, pipe, is_plain):
    for arguments, status in ((["plan"], 0), (["plan", "--nope"], 2)):
        shown = on_terminal(
            *arguments, *options, pipe=pipe, status=status, PYTHONPROFILEIMPORTTIME="1"
        )
        everything = shown.raw + shown.piped
        assert (" rich" not in everything) == ("\x1b" not in everything) == is_plain


def test_help_and_the_schema_need_no_rich():
    assert " rich" not in on_terminal("train", "--help", PYTHONPROFILEIMPORTTIME="1").raw
    assert json.loads(on_terminal("schema", width=40).text) == json.loads(nntcli("schema").stdout)


@pytest.mark.parametrize(
    ("pipe", "number"),
    sweep([(None, signal.SIGINT), (None, signal.SIGTERM), ("stdout", signal.SIGINT)], quick=1),
)
def test_the_bar_has_the_time_left_and_the_rate_and_is_erased(pipe, number):
    schedule = "--set=optimizer.decay_rate=0.5", "--set=optimizer.decay_steps=13000"
    shown = on_terminal(*ENDLESS, *schedule, pipe=pipe, stop=(" lr ", number), status=128 + number)
    bar = next(line for line in shown.drawn if " lr " in line)
    epoch, rate = re.match(r"epoch (\d+)/1000000  [\d:]+ left  lr (\S+)  loss", bar).groups()
    assert float(rate) == pytest.approx(0.03 * 0.5 ** (int(epoch) / 1000), rel=0.01)
    assert len(bar) < 80
    assert " left" not in shown.text
    assert shown.lines[-2].startswith(f"Stopped by {number.name}.")
    assert ("\x1b" in shown.raw) == (pipe is None)
    epochs = list(map(int, re.findall(r"(\d+)/1000000", shown.text + shown.piped)))
    assert epochs == list(range(1, epochs[-1] + 1))


def test_all_that_can_take_long_has_a_bar():
    every_redraw = script(
        "from nntcli.cli import main, output; output.REFRESH_SECONDS = 0; main.main()"
    )
    expected = {
        "train": [" left  validating 32%", "32% scoring test_set"],
        "eval": ["32% scoring test_set"],
        "infer": ["32% predicting"],
    }
    for name, texts in expected.items():
        shown = on_terminal(name, command=every_redraw)
        assert all(text in shown.raw and text not in shown.text for text in texts)
    stop = "compiling kernels", signal.SIGINT
    shown = on_terminal("compile", stop=stop, status=130, NNTCLI_CACHE_DIR="cache")
    assert shown.lines[-2:] == ["Stopped by SIGINT.", ""]


def test_the_time_left_is_the_whole_runs():
    """Resumed halfway through epoch 3 of 5. A sample takes 0.1 s, and validating and saving 7 s."""
    left = TimeLeft(epochs=5, samples=100, valid_samples=30, test_samples=60, first_position=250)
    testing = 2
    assert left.seconds(3, position=260, elapsed=1) == pytest.approx(24 + 3 * 1 + testing)
    left.finish_epoch(Epoch(3, 0.5, seconds=5, samples=50, valid=None), elapsed=12)
    assert left.seconds(4, position=320, elapsed=14) == pytest.approx(18 + 2 * 7 + testing)
    assert [clock_text(seconds) for seconds in (59.7, 3725)] == ["1:00", "1:02:05"]


def test_a_parent_erases_the_bar_of_a_child_that_failed():
    program = script(
        "import os, time\n"
        "if not os.fork():\n"
        "    time.sleep(0.3); output.progress('reading ' + '企鹅' * 50, 0.5); os._exit(1)\n"
        "os.wait(); output.fail('error', 'one\\ntwo', 2)"
    )
    shown = on_terminal(command=program)
    assert "50% reading" in shown.raw
    assert max(map(cell_len, shown.drawn)) < 80
    assert shown.lines == ["Error: one", "Error: two", ""]


@pytest.mark.parametrize("width", sweep([40, 120], quick=1))
def test_names_stay_text_and_the_confusion_matrix_stays_whole(width):
    write_table_of_classes([*ODD_NAMES, *"uvwxyz"])
    nntcli("train")
    shown = on_terminal("eval", width=width)
    assert max(map(cell_len, shown.drawn)) <= width
    assert all(name in shown.text for name in ("[bold]", ":smile:", "[/]", "a?[2Jb", "end"))
    counts = re.findall(r"\x1b\[3[12]m(\d+)\x1b", shown.raw)
    confusion = np.array(report("eval")["confusion"])
    assert sorted(map(int, counts)) == sorted(confusion[confusion > 0])


@pytest.mark.slow
def test_a_terminal_without_unicode_gets_ascii():
    write_table_of_classes(ODD_NAMES)
    nntcli("train")
    shown = on_terminal("eval", PYTHONIOENCODING="ascii")
    assert "\\u4f01" in shown.text
    assert "\\u2500" not in shown.text
    assert max(map(len, shown.drawn)) <= 80


@pytest.mark.parametrize("width", range(30, 130, 9))
def test_a_table_loses_no_character_at_any_width(width):
    rows = [(name, f"{10**number:,}", "key=value " * number) for number, name in enumerate("abc")]
    rows += [("企鹅" * 30, "1.5 MiB", "x" * 150), ("block/" * 9 + "layer_name", "", "")]
    headers = "Name", ">Size", "Keys"
    lines = list(map(text_of, table_lines(headers, rows, str, width, "─")))
    assert max(map(cell_len, lines)) <= width
    assert any("1.5 MiB" in line for line in lines)
    given = "NameSizeKeys" + "".join(map("".join, rows))
    assert sorted(re.sub("[ ─]", "", "".join(lines))) == sorted(given.replace(" ", ""))


def test_a_long_table_takes_no_memory():
    rows = [(f"column_{number}_" * 9, "input: a number") for number in range(2000)]
    tracemalloc.start()
    count = sum(1 for _ in table_lines(("Name", "Role"), rows, str, 80, "-"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count > 2 * len(rows)
    assert peak < 100_000


def test_the_curve_fits_a_narrow_window_and_its_ticks_differ():
    curve = LossCurve()
    for number in range(1, 65):
        curve.add(Epoch(number, 1.0001 - number * 1e-6, 1.0, 1, None))
    lines = curve.lines(40)
    assert max(map(len, lines)) == 40
    assert len({line.split()[0] for line in lines if re.match(r" *[\d.]+ \|", line)}) == 3


@pytest.mark.slow
def test_the_smallest_budget_counts_rich_to_the_very_end():
    write_table_of_classes([*ODD_NAMES, *"uvwxyz"])
    measured = script(
        "import atexit; from nntcli import system; from nntcli.cli.main import main\n"
        "atexit.register(lambda: print('peak', system.peak_resident_bytes())); main()"
    )
    for line in ("train --profile", "eval", "infer --profile"):
        refusal = on_terminal(*line.split(), "--memory-budget=1MiB", status=2)
        budget = int(re.search(r"(\d+)MiB\.", refusal.text)[1]) * MIB
        shown = on_terminal(*line.split(), "--memory-budget", budget, command=measured)
        assert int(shown.lines[-2].removeprefix("peak ")) <= budget

    def predicted(text):
        return float(re.search(r"takes ([\d.]+) MiB", text)[1]) * MIB

    peak = int(on_terminal("train", command=measured).lines[-2].removeprefix("peak "))
    assert peak <= predicted(on_terminal("plan").text) <= peak + 4 * MIB
