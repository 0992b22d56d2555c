"""Time the sound reader and the log_mel layer at two sizes each, and print Markdown tables.

The times are those of one thread. The reader is compared with soundfile alone, and the layer with
the same spectrogram from PyTorch's FFT.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch
import yaml
from compare import report_in

from nntcli.data.sound.clips import Clips
from nntcli.data.sound.decoding import read_clip

FORMATS = ("wav", 16_000, 1), ("wav", 44_100, 2), ("flac", 44_100, 2), ("ogg", 44_100, 2)
RATE, BATCH, REPEATS = 16_000, 16, 10


def write_noise(path, seconds, rate, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    second = np.random.default_rng(0).uniform(-0.1, 0.1, (rate, channels))
    with soundfile.SoundFile(path, "w", rate, channels) as file:
        for _ in range(seconds):
            file.write(second)


def milliseconds(work):
    work()
    start = time.process_time()
    for _ in range(REPEATS):
        work()
    return 1e3 * (time.process_time() - start) / REPEATS


def reader_row(folder, suffix, rate, channels, seconds):
    path = folder / f"noise.{suffix}"
    write_noise(path, seconds, rate, channels)
    own = milliseconds(lambda: read_clip(str(path), Clips(RATE, RATE * seconds)))
    library = milliseconds(lambda: soundfile.read(path, dtype="float32"))
    return f"| {suffix}, {rate} Hz, {channels} channel(s) | {seconds} | {own:.2f} | {library:.2f} |"


def torch_milliseconds(keys, length):
    frame, hop = keys["frame_length"], keys["hop_length"]
    clips, window = torch.randn(BATCH, length), torch.hann_window(frame)
    filters = torch.rand(keys["bands"], frame // 2 + 1)

    def log_mel():
        spectrum = torch.stft(clips, frame, hop, window=window, center=False, return_complex=True)
        mel = filters @ (spectrum.real**2 + spectrum.imag**2)
        return torch.log(mel / (mel.amax((1, 2), keepdim=True) * 1e-6) + 1)

    return milliseconds(log_mel)


def layer_row(folder, rate, seconds):
    """Profiles the starter that `init` writes for such clips."""
    folder /= f"{rate}-{seconds}"
    for number in range(200):
        write_noise(folder / "sounds" / str(number % 2) / f"{number}.wav", seconds, rate)

    report_in(folder, "init sounds")
    options = f"--batch-size {BATCH} --epochs 3 --threads 1 --no-save --profile"
    trained = report_in(folder, f"train {options}")
    rows = trained["profile"]
    step, spectrogram, augmentation = (
        1e3 * sum(row["seconds_per_step"] for row in rows if row["layer"].startswith(start))
        for start in ("", "spectrogram", "preprocess_spectrogram")
    )
    keys = yaml.safe_load((folder / "model.yaml").read_text())["layers"][1]
    times = step, augmentation, spectrogram, torch_milliseconds(keys, rate * seconds)
    return f"| {rate} | {seconds} | {' | '.join(f'{each:.2f}' for each in times)} |"


def main():
    torch.set_num_threads(1)
    with TemporaryDirectory() as name:
        print("| File | Seconds | ms to a clip at 16 kHz | ms for soundfile to decode it |")
        print("|---|--:|--:|--:|")
        for each in FORMATS:
            for seconds in 1, 10:
                print(reader_row(Path(name), *each, seconds))
        print(f"\n| Rate | Seconds | ms for {BATCH} clips | Augmentation | log_mel | PyTorch's |")
        print("|--:|--:|--:|--:|--:|--:|")
        for rate, seconds in (8000, 1), (RATE, 1), (RATE, 10):
            print(layer_row(Path(name), rate, seconds))


if __name__ == "__main__":
    main()
