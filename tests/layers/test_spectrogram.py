import numpy as np
import pytest

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from tests import reference
from tests.harness import Runner, build, dense, exact, model_text, source
from tests.layers.test_training_mode import observed, trained_output


def log_mel(rate=8000, **keys):
    return {"name": "mel", "type": "log_mel", "sample_rate": rate, **keys}


def computed(engine, x, layer, **model):
    """The layer's results, and those of float64."""
    text = model_text([source(x.shape[1]), layer], model=model)
    runner = Runner(build(text, mode=Mode.INFER), engine, len(x))
    runner.inputs = [exact(x[:, None, None])]
    with np.errstate(invalid="ignore"):
        (expected,) = reference.run_graph(runner.model.graph, {}, runner.inputs)[1]
    return runner.step(Mode.INFER, poison=True)[1][0], expected


def tone_in_noise(random, length):
    """The tone's band has over 50 dB more than the others."""
    return np.sin(0.7 * np.arange(length)) + random.normal(0, 0.01, (3, length))


@pytest.mark.parametrize(
    ("length", "layer"),
    [
        (2000, log_mel()),
        (200, log_mel(dynamic_range=60)),
        (3001, log_mel(22050, bands=64, min_frequency=50, max_frequency=8000, dynamic_range=80)),
        (999, log_mel(frame_length=33, hop_length=50, bands=3, epsilon=0.1)),
        (5000, log_mel(48000, frame_length=4096, hop_length=301, bands=128)),
        (999, log_mel(frame_length=211)),  # a prime
        (9, log_mel(frame_length=4, hop_length=1, bands=1)),
    ],
)
def test_log_mel_agrees_with_float64(engine, random, length, layer):
    np.testing.assert_allclose(*computed(engine, tone_in_noise(random, length), layer), atol=2e-3)


@pytest.mark.parametrize("types", ["BF16-BF16", "QINT8-FP32", "Q4_0-FP32", "FP16-FP16"])
def test_log_mel_is_float32_in_any_model(engine, random, types):
    layers = [source(4000), log_mel(dynamic_range=60), dense("head", 32)]
    model = build(model_text(layers, model={"model_tensor_type": types}), mode=Mode.INFER)
    node = model.graph.nodes["mel"]
    assert (node.dtype.name, node.precision.name, node.weights) == ("float32", "float32", {})
    x = tone_in_noise(random, 4000)
    got, expected = computed(engine, x, layers[1], model_tensor_type=types)
    np.testing.assert_allclose(got, expected, atol=2e-3)


@pytest.mark.slow
def test_log_mel_agrees_with_transformers(engine, random):
    audio = pytest.importorskip("transformers.audio_utils")
    x = tone_in_noise(random, 4000)
    filters = audio.mel_filter_bank(201, 40, 20, 7600, 16000, mel_scale="htk")
    window = audio.window_function(400, "hann")
    keys = {"power": 2, "center": False, "mel_filters": filters}
    expected = [np.log(audio.spectrogram(each, window, 400, 160, **keys).T + 1e-6) for each in x]
    got, _ = computed(engine, x, log_mel(16000, min_frequency=20, max_frequency=7600))
    np.testing.assert_allclose(got[:, 0], expected, atol=2e-3)


def test_a_dynamic_range_removes_loudness_and_leaves_silence_zero(engine, random):
    x = np.outer([1, 1e-6, 2**31, 0], random.uniform(-1, 1, 1000))
    got, _ = computed(engine, x, log_mel(dynamic_range=60))
    np.testing.assert_allclose(got[1:3], got[[0, 0]], atol=1e-3)
    assert got[0].max() == pytest.approx(np.log(1e6 + 1))
    assert not got[3].any()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([source(100), log_mel()], "a frame has 200 samples, but at most 100"),
        ([source(9000), log_mel(frame_length=5000)], "at most 4,096"),
        ([source("2:1:400"), log_mel()], "must be 1:1:W"),
        ([source(400), log_mel(bands=200)], "band 1 lies between"),
        ([source(400), log_mel(max_frequency=4001)], "above half"),
        ([source(400), log_mel(min_frequency=4000)], "below 4000 Hz"),
        ([source(400), log_mel(dynamic_range=500)], "at most 150"),
        ([source(4), dense("a", 400), log_mel()], "passes no derivative"),
    ],
)
def test_impossible_spectrograms_are_refused(layers, message):
    with pytest.raises(InputError, match=message):
        build(model_text(layers, model={"loss": "mse"}))


def augmented(engine, **keys):
    """300 training outputs, for 20 frames of 10 bands that hold their frame's number from 1."""
    layer = {"name": "last", "type": "preprocess_spectrogram", **keys}
    runner = observed(engine, "20:10", source("20:10"), layer)
    runner.inputs[0][...] = np.arange(1, 21)[:, None]
    return [trained_output(runner).round().astype(int).reshape(20, 10) for _ in range(300)]


def test_a_shift_wraps_around(engine):
    frames = {tuple(y[:, 3]) for y in augmented(engine, time_shift=0.1)}
    assert frames == {tuple(np.roll(np.arange(1, 21), shift)) for shift in range(-2, 3)}


def test_a_stretch_reads_frames_at_another_speed(engine):
    outputs = augmented(engine, time_stretch=0.2)
    assert {y[10, 0] - 1 for y in outputs} == set(range(8, 13))
    assert all(set(np.diff(y[:, 0]) % 20) <= {0, 1, 2} for y in outputs)


@pytest.mark.parametrize(("key", "axis", "widest"), [("time_mask", 1, 6), ("band_mask", 0, 3)])
def test_a_mask_clears_one_run_anywhere(engine, key, axis, widest):
    runs = []
    for y in augmented(engine, **{key: 0.3}):
        runs.append(np.flatnonzero(~y.any(axis)))
        assert (np.diff(runs[-1]) == 1).all()
        assert (y == 0).sum() == len(runs[-1]) * y.shape[axis]
    assert set(map(len, runs)) == set(range(widest + 1))
    assert set(np.concatenate(runs)) == set(range(y.shape[1 - axis]))


def test_noise_adds_power_to_half_of_the_samples(engine):
    layer = {"name": "last", "type": "preprocess_spectrogram", "noise": 30}
    runner = observed(engine, "200:10", source("200:10"), layer)
    runner.inputs[0][...] = np.log(5)
    added = np.array([np.exp(trained_output(runner)).reshape(200, 10) - 5 for _ in range(200)])
    means = added.mean(1)
    is_noisy = means.min(1) > 0.8
    assert 80 < is_noisy.sum() < 120
    np.testing.assert_allclose(added[~is_noisy], 0, atol=1e-3)
    decibels = 10 * np.log10(means[is_noisy])
    assert decibels.min() < 2 < 28 < decibels.max() < 30.5
    assert abs(np.diff(decibels, 2)).max() < 2 < np.diff(decibels).max()
