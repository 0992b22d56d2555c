"""Fuzzes net_open. For a longer run: NNTCLI_FUZZ_SECONDS=600 pytest -s THIS_FILE"""

import json
import os
import subprocess
from pathlib import Path

from nntcli.executable.status import Status
from tests.exchange.c.programs import drive, link, needs
from tests.harness import nntcli

pytestmark = needs("cc")

FUZZER = Path(__file__).with_name("fuzzer.c")
SEED, EXECUTIONS = 1, 5000
OUTCOMES = "OK", "DAMAGED_FILE", "NEWER_FILE", "OTHER_MODEL", "OTHER_PREPARATION"


def test_no_weight_file_crashes_or_hangs_the_program(place):
    place()
    link()
    drive("open net.safetensors 1 train train.dat 2 save device.safetensors")
    nntcli("train", "model.yaml", "--set", "model.save_path=command.safetensors")
    flags = "-O2", "-Wl,--wrap=mmap,--wrap=munmap"
    fuzzer = link(FUZZER, "net.o", output="fuzzer", flags=flags)

    originals = [f"{writer}.safetensors" for writer in ("net", "device", "command")]
    seconds = os.environ.get("NNTCLI_FUZZ_SECONDS", "0")
    command = [fuzzer, str(SEED), str(EXECUTIONS), seconds, *originals]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}The input is {Path('mutant.safetensors').resolve()}"
    counts = {Status(n).name: count for n, count in enumerate(json.loads(done.stdout)) if count}
    print(sum(counts.values()), "executions:", counts)
    assert counts.keys() == set(OUTCOMES)
