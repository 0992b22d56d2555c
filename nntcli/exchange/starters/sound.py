"""The starter for sounds: a small convolutional network on a log-mel spectrogram.

The spectrogram is relative to the clip's peak, so loudness does not matter. The last convolution
spans all frequencies, so pitch does. Only the maximum over time is kept, so position does not.
"""

from math import ceil

from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import (
    Design,
    Overrides,
    convolution_layers,
    input_layer,
    is_validated,
    model_section,
    output_layers,
)
from nntcli.layers.spectrogram import USUAL_FRAME_SECONDS, USUAL_HOP_SECONDS

BANDS = 40
FILTERS = (16, 32, 64)  # each stage halves the frames and the bands
MIN_FRAME, MIN_HOP = 200, 80  # in samples, which only rates below 8 kHz need
USUAL_FRAMES = 200  # longer clips get longer hops, until their frames no longer overlap
TARGET_STEP_COUNT, MIN_EPOCHS, MAX_EPOCHS = 3200, 10, 100


def sound_design(task: Task, overrides: Overrides) -> Design:
    batch = 8 if task.samples < 200 else 16 if task.samples < 10_000 else 64
    epochs = min(max(TARGET_STEP_COUNT * batch // task.samples, MIN_EPOCHS), MAX_EPOCHS)
    model = model_section(task, overrides, batch, epochs)
    if is_validated(model, task, overrides):
        model["monitor"] = "loss"  # a few clips are all right long before the model is at its best
    sections: dict[str, Values] = {
        "model": model,
        "optimizer": {"type": "adamw", "learning_rate": 0.003, "weight_decay": 0.1},
        "learning_rate_scheduler": {"type": "cosine"},
        **task.sets,
    }
    seconds = task.shape.width / task.sample_rate
    clips = f"{seconds:g} s of mono sound at {task.sample_rate:,} Hz"
    layers: list[Values | str] = [
        f"A clip is {clips}. Shorter sounds are padded, and longer ones are cut.",
        input_layer(task),
        "The spectrogram is 1:frames:bands, and the same for a loud and a quiet clip.",
        _spectrogram(task),
        "In training only, each clip is moved, stretched, partly masked, and may get noise.",
        {
            "type": "preprocess_spectrogram",
            "time_shift": 0.1,
            "time_stretch": 0.2,
            "time_mask": 0.1,
            "band_mask": 0.15,
            "noise": 45,
        },
        "Each stage halves the frames and the bands.",
    ]
    first, *others = FILTERS
    layers += convolution_layers(first, kernel_size=(5, 5), stride=(2, 2), padding="same")
    for filters in others:
        layers += convolution_layers(filters, kernel_size=(3, 3), padding="same")
        layers.append({"type": "pooling2d", "pooling": "max", "pool_size": (2, 2)})
    layers += [
        "These filters span all the bands. Each reports its best match at any time.",
        *convolution_layers(128, kernel_size=(3, BANDS >> len(FILTERS)), padding="1,0"),
        {"type": "pooling2d", "pooling": "global_max"},
        {"type": "flatten"},
        {"type": "dropout", "dropout_rate": 0.2},
    ]
    return Design(sections, layers + output_layers(task), [f"Each sound becomes {clips}."])


def _spectrogram(task: Task) -> Values:
    rate = task.sample_rate
    frame = max(round(rate * USUAL_FRAME_SECONDS), MIN_FRAME)
    hop = max(round(rate * USUAL_HOP_SECONDS), MIN_HOP, task.shape.width // USUAL_FRAMES)
    return {
        "name": "spectrogram",
        "type": "log_mel",
        "sample_rate": rate,
        "frame_length": frame,
        "hop_length": min(hop, frame),
        "bands": BANDS,
        "min_frequency": ceil(rate / frame),  # a microphone's constant offset reaches no higher
        "dynamic_range": 60,
    }
