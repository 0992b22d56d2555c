import os
import re
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.data.opening import Opening
from nntcli.data.ports import Port, Ports
from nntcli.data.preparation import Preparation
from nntcli.data.sound.clips import Clips
from nntcli.data.sound.decoding import read_clip
from nntcli.data.sound.survey import choose_clips
from nntcli.data.sources import MediaSource
from nntcli.errors import InputError
from tests.exchange.onnx.graphs import run_onnx
from tests.harness import nntcli, report

pytestmark = pytest.mark.usefixtures("folder")

SECOND = Clips(8000, 8000)
UNPREPARED = Preparation()


def tone(hertz=440, seconds=1, rate=8000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def save(name, samples=None, rate=8000, subtype=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, tone() if samples is None else samples, rate, subtype)
    return name


def opened(path, preparation=UNPREPARED, rate=8000):
    """The classes, the samples' names and the notices."""
    notices = []
    ports = Ports([Port("x", Shape(1, 1, 8000), sample_rate=rate)], [])
    with ExitStack() as files:
        opening = Opening(ports, preparation, Listener(notice=notices.append), files)
        found = MediaSource().open_paths(Path(path), opening)
        return found.preparation.classes, list(found.names), " ".join(notices)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "tolerance"),
    [
        ("a.wav", 8000, "PCM_16", 1e-4),
        ("a.WAV", 44100, "PCM_24", 1e-3),
        ("a.wav", 4000, "FLOAT", 1e-3),
        ("a.wav", 11025, "PCM_U8", 0.02),
        ("a.wav", 8000, "ULAW", 0.02),
        ("a.flac", 96000, None, 1e-3),
        ("a.aiff", 22050, None, 1e-3),
        ("a.ogg", 48000, None, 0.05),
    ],
)
def test_any_format_is_mixed_resampled_and_padded(name, rate, subtype, tolerance):
    channels = np.outer(tone(seconds=0.5, rate=rate), [1.5, 0.5])
    clip, is_cut = read_clip(save(name, channels, rate, subtype), SECOND)
    np.testing.assert_allclose(clip[200:3800], tone()[200:3800], atol=tolerance)
    assert (len(clip), is_cut, clip[4000:].any()) == (8000, False, False)


def test_what_is_too_high_for_the_rate_does_not_fold_down():
    clip, _ = read_clip(save("a.wav", tone(5000, 1, 44100), 44100), SECOND)
    assert abs(clip[200:-200]).max() < 1e-3


@pytest.mark.parametrize("start", [0, 12000, 15920, 23920, 32000])
def test_a_longer_sound_gives_its_loudest_part(start):
    samples = tone(100, 5) / 10
    samples[start : start + 8000] = tone()
    clip, is_cut = read_clip(save("a.wav", samples), SECOND)
    np.testing.assert_allclose(clip, tone(), atol=1e-4)
    assert is_cut


def test_a_long_file_is_searched_whole_in_little_memory():
    samples = np.pad(tone(rate=11025), (200 * 11025, 30 * 11025))
    path = save("a.wav", samples, 11025)
    tracemalloc.start()
    clip, _ = read_clip(path, SECOND)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(clip[200:-200], tone()[200:-200], atol=1e-3)
    assert peak < 1 << 20  # the whole sound would take 7 MiB


def test_a_codec_that_cannot_seek_is_read():
    clip, _ = read_clip(save("a.wav", tone(seconds=0.5), subtype="GSM610"), SECOND)
    assert np.corrcoef(clip[:4000], tone()[:4000])[0, 1] > 0.9


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.touch(), "this file is empty"),
        (lambda path: path.write_text("<html>Not found</html>"), "damaged, or in an unknown"),
        (lambda path: save(path, np.zeros(0)), "has no samples"),
        (lambda path: save(path, [0, 0, np.nan], 1000, "FLOAT"), "at 0.002 s is nan"),
        (lambda path: save(path, [[0, -np.inf]], 1000, "FLOAT"), "at 0.000 s is -inf"),
        (lambda path: save(path, [1e30], 1000, "FLOAT"), "is 1e+30"),
        (lambda path: save(path, rate=1), "sample rate is 1 Hz"),
        (lambda path: path.symlink_to("gone.wav"), "cannot read it"),
        (os.mkfifo, "not a file"),
    ],
)
def test_a_bad_file_is_named(make, message):
    save("set/a/1.wav")
    make(Path("set/a/2.wav"))
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        opened("set")
    assert str(refusal.value.where) == "set/a/2.wav"


def test_notices_are_repeated_from_the_cache():
    names = [save("set/a/1.wav"), save("set/b/2.flac", tone(seconds=2))]
    names.append(save("set/b/3.wav", np.outer(tone(), [1, -1]), subtype="FLOAT"))
    for stray in "set/a/notes.txt", "set/b/cover.png":
        Path(stray).touch()
    classes, found, notices = opened("set")
    assert (classes, found) == (["a", "b"], names)
    assert "mixes pictures and sounds" in notices
    assert "skipped 2 file(s) that are not sounds" in notices
    assert "1 sound(s) are longer than the model's 1 s, such as set/b/2.flac" in notices
    assert "1 sound(s) are silent, or their channels cancel out, such as set/b/3.wav" in notices
    assert opened("set") == (classes, found, notices)


def test_the_model_must_suit_the_sounds_and_the_weights():
    save("set/a/1.wav")
    with pytest.raises(InputError, match="no log_mel layer"):
        opened("set", rate=0)
    with pytest.raises(InputError, match="for sound at 16,000 Hz"):
        opened("set", Preparation(clips=Clips(16000, 8000)))
    assert "clips of 0.5 s, not 1 s" in opened("set", Preparation(clips=Clips(8000, 4000)))[2]


@pytest.mark.parametrize(
    ("rate", "hertz", "lengths", "expected"),
    [
        (8000, 440, [0.4, 0.5, 0.62], Clips(8000, 5600)),
        (8000, 440, [1, 1, 20], Clips(8000, 24000)),
        (8000, 440, [20], Clips(8000, 80000)),
        (8000, 440, [0.01], Clips(8000, 2400)),
        (44100, 440, [1.1], Clips(16000, 17600)),
        (44100, 11000, [1], Clips(32000, 32000)),
    ],
)
def test_the_rate_and_the_length_follow_the_data(rate, hertz, lengths, expected):
    paths = [save(f"{n}.wav", tone(hertz, each, rate), rate) for n, each in enumerate(lengths)]
    assert choose_clips(paths) == expected


@pytest.mark.slow
def test_the_starter_learns_and_exports_within_a_budget(random):
    """The test sounds are quieter and later than any in training, and have another format."""
    pitches = {"high": 900, "low": 500, "middle": 700}
    clips = []
    for name, hertz in pitches.items():
        for number in range(8):
            beep = np.pad(tone(hertz * random.uniform(0.95, 1.05), 0.2, 44100), (4410, 22050))
            noisy = beep[:, None] + random.normal(0, 0.01, (len(beep), 2))
            save(f"set/train/{name}/{number}.flac", noisy, 44100)
        late = np.pad(tone(hertz, 0.2, 16000), (6400, 3200)) + random.normal(0, 0.005, 12800)
        clips.append(late / 100)
        save(f"set/test/{name}/0.wav", clips[-1], 16000, "FLOAT")
    nntcli("init", "set")
    refusal = nntcli("train", "--memory-budget", "20MiB", "--threads", 1, status=2).stderr
    budget = re.findall(r"can is (\d+)MiB", refusal)[-1]
    trained = report("train", "--memory-budget", f"{budget}MiB", "--threads", 1)
    assert trained["test"]["accuracy"] == 1
    assert trained["peak_rss_bytes"] <= int(budget) << 20
    nntcli("infer", "--input", "set/test/high", "set/test/low/0.wav", "--output", "shares.npy")
    nntcli("export", "--output", "model.onnx")
    (shares,) = run_onnx("model.onnx", np.reshape(clips[:2], (2, 1, 1, -1)))
    np.testing.assert_allclose(shares.reshape(2, 3), np.load("shares.npy").reshape(2, 3), atol=1e-4)
