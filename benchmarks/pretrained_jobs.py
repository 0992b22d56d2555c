"""The fine-tuning jobs that `pretrained.py` gives to nntcli and to Transformers."""

from typing import NamedTuple

STEPS = 5  # the first is not timed


class Job(NamedTuple):
    model: str
    task: str  # language, texts or pictures; the last two have two classes
    batch: int
    length: int  # tokens, or the side of a picture
    lora_rank: int  # on every projection; with 0, all weights are trained


JOBS = {
    "smollm2_135m": Job("HuggingFaceTB/SmolLM2-135M-Instruct", "language", 4, 256, 8),
    "smollm2_360m": Job("HuggingFaceTB/SmolLM2-360M-Instruct", "language", 1, 512, 8),
    "distilgpt2": Job("distilbert/distilgpt2", "language", 4, 256, 8),
    "minilm": Job("sentence-transformers/all-MiniLM-L6-v2", "texts", 16, 64, 0),
    "distilbert": Job("distilbert/distilbert-base-uncased", "texts", 8, 128, 8),
    "dinov2": Job("facebook/dinov2-small", "pictures", 4, 224, 8),
}
