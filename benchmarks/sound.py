"""Time the sound reader and the log_mel layer at two sizes each, and print Markdown tables.

The times are those of one thread, and the reader's are CPU time.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

from nntcli.data.sound.clips import Clips
from nntcli.data.sound.decoding import read_clip

FORMATS = ("wav", 16_000, 1), ("wav", 44_100, 2), ("flac", 44_100, 2), ("ogg", 44_100, 2)
RATE, READS = 16_000, 10


def write_noise(path, seconds, rate, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    second = np.random.default_rng(0).uniform(-0.1, 0.1, (rate, channels))
    with soundfile.SoundFile(path, "w", rate, channels) as file:
        for _ in range(seconds):
            file.write(second)


def milliseconds(work):
    work()
    start = time.process_time()
    for _ in range(READS):
        work()
    return 1e3 * (time.process_time() - start) / READS


def reader_row(folder, suffix, rate, channels, seconds):
    path = folder / f"noise.{suffix}"
    write_noise(path, seconds, rate, channels)
    own = milliseconds(lambda: read_clip(str(path), Clips(RATE, RATE * seconds)))
    library = milliseconds(lambda: soundfile.read(path, dtype="float32"))
    return f"| {suffix}, {rate} Hz, {channels} channel(s) | {seconds} | {own:.2f} | {library:.2f} |"


def layer_row(folder, rate, seconds):
    """Profiles the starter that `init` writes for such clips."""
    folder /= f"{rate}-{seconds}"
    for number in range(200):
        write_noise(folder / "sounds" / str(number % 2) / f"{number}.wav", seconds, rate)

    def nntcli(command):
        arguments = [sys.executable, "-m", "nntcli", *command.split(), "--json"]
        done = subprocess.run(arguments, cwd=folder, capture_output=True, check=True)
        return json.loads(done.stdout)

    nntcli("init sounds")
    rows = nntcli("train --epochs 3 --threads 1 --no-save --profile")["profile"]
    step, spectrogram, augmentation = (
        1e3 * sum(row["seconds_per_step"] for row in rows if row["layer"].startswith(start))
        for start in ("", "spectrogram", "preprocess_spectrogram")
    )
    return f"| {rate} | {seconds} | {step:.2f} | {spectrogram:.2f} | {augmentation:.2f} |"


def main():
    with TemporaryDirectory() as name:
        print("| File | Seconds | ms to a clip at 16 kHz | ms for soundfile to decode it |")
        print("|---|--:|--:|--:|")
        for each in FORMATS:
            for seconds in 1, 10:
                print(reader_row(Path(name), *each, seconds))
        print("\n| Rate | Seconds | ms for a step of 16 clips | log_mel | Augmentation |")
        print("|--:|--:|--:|--:|--:|")
        for rate, seconds in (8000, 1), (RATE, 1), (RATE, 10):
            print(layer_row(Path(name), rate, seconds))


if __name__ == "__main__":
    main()
