"""Exports models as objects, and links them with C programs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from nntcli.api.exporting import ObjectOptions, export
from nntcli.config.load import load_spec
from nntcli.config.overrides import parse_override
from nntcli.data.listener import Listener
from nntcli.training.model import Model

DRIVER = Path(__file__).with_name("driver.c")
WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wl,--fatal-warnings"


def needs(*programs):
    """Skips without those programs. `.ci/run` installs them all."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def export_object(
    model="model.yaml", *settings, output="net.o", weights=None, threads=2, lora="keep", **options
):
    """In this process, which saves the start of a command. Returns the notices."""
    spec, notices = load_spec(Path(model), map(parse_override, settings)), []
    arguments = weights and Path(weights), [Path(output)], lora, Listener(notices.append)
    export(Model(spec, None, threads), *arguments, for_object=ObjectOptions(**options))
    return notices


def link(*files, output="driver", compiler="cc", flags=()):
    """By default it links the driver with net.o. Returns the path of the result."""
    sources = files or (DRIVER, "net.o")
    command = [compiler, *WARNINGS, *flags, "-I.", *sources, "-pthread", "-o", output]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Path(output).absolute()


def drive(commands, status=0, program="./driver", under=()):
    """Runs the driver's commands, perhaps under an emulator. Returns each key's reported values."""
    done = subprocess.run([*under, program, *commands.split()], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    values = {}
    for line in done.stdout.splitlines():
        for key, value in json.loads(line).items():
            values.setdefault(key, []).append(value)
    return values
