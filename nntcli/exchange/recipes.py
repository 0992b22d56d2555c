"""Chooses how a starter model fine-tunes a pretrained one: what is trained, and how quickly."""

from math import ceil, inf, log2
from typing import Literal, NamedTuple

from nntcli.data.task import Task
from nntcli.exchange.description import COMMENT, Values
from nntcli.executable.target import WIDENING, Target
from nntcli.graph.network import NetworkGraph
from nntcli.layers.multi_head_attention import MultiHeadAttention
from nntcli.layers.weight import Use

Method = Literal["lora", "full", "head"]
"""What is trained besides the fresh layers: adapters, all other layers too, or nothing."""

LORA_RANK = 8
LARGEST_FULLY_TUNED = 25_000_000
"""The weights of an encoder's blocks. Up to here, a step in full costs little more than LoRA's."""

RATE_TIMES_WIDTH = {"lora": 0.5, "full": 0.04}
"""Wider models need lower rates. These give the usual 5e-5 for BERT, and 2e-4 for LoRA at 2,048."""
HEAD_RATE = 2e-3
"""For fresh layers."""
HIGHEST_RATE = {"lora": 1e-3, "full": 3e-4, "head": HEAD_RATE}

QUICK_AT_INT8 = ("vpdpbusd", "sdot", "smmla")
VALIDATED_SAMPLES = 500
MIN_SAMPLES_TO_SPLIT = 50


FRESH_COMMENT = (
    "Fresh layers learn faster than the others. FP32 keeps them exact in eval and infer."
)
EMBEDDING_COMMENT = "Frozen, since it is large and a step would change few of its rows."


class Pace(NamedTuple):
    """The epochs are as many as give `steps`, within their range."""

    batch_sizes: tuple[int, int]
    steps: int
    epochs: tuple[int, int]


LANGUAGE_PACE = Pace(batch_sizes=(1, 16), steps=200, epochs=(1, 3))
TEXT_PACE = Pace(batch_sizes=(4, 32), steps=600, epochs=(3, 10))
PICTURE_PACE = Pace(batch_sizes=(4, 8), steps=200, epochs=(2, 10))
HEAD_PACE = Pace(batch_sizes=(4, 16), steps=2000, epochs=(10, 100))
LANGUAGE_TOKENS, CLASSIFIER_TOKENS = 512, 2048
"""The most that a batch should have."""


class Lesson(NamedTuple):
    """What there is to learn."""

    task: Task
    mean_length: float = 0  # of a text, in tokens; 0 for other data
    is_language: bool = False  # whether the labels are the texts' own next tokens


class Recipe(NamedTuple):
    method: Method
    lesson: Lesson
    fresh: list[str]
    learning_rate: float
    tensor_types: str

    @classmethod
    def choose(
        cls,
        graph: NetworkGraph,
        fresh: list[str],
        lesson: Lesson,
        lora_rank: int | None,
        cpu: Target,
    ) -> "Recipe":
        """`lora_rank` is the user's choice, if there is one."""
        attention = [
            node for node in graph.nodes.values() if isinstance(node.layer, MultiHeadAttention)
        ]
        method: Method
        if lora_rank:
            method = "lora"
        elif not attention:
            method = "head"
        elif lora_rank == 0 or (lesson.mean_length and _is_small_encoder(graph)):
            method = "full"
        else:
            method = "lora"
        rate = HIGHEST_RATE[method]
        if attention:
            rate = min(
                _one_digit(RATE_TIMES_WIDTH[method] / attention[0].input_shapes[0].width), rate
            )
        return cls(method, lesson, fresh, rate, _quickest_types(method, cpu))

    @property
    def summary(self) -> str:
        trained = {"lora": "LoRA adapters", "full": "every block", "head": ""}[self.method]
        parts = filter(None, (trained, "a new head" if self.fresh else ""))
        return f"{' and '.join(parts)}, in {self.tensor_types}"

    def sections(self) -> dict[str, Values]:
        """All but the layers, and the keys that name the pretrained model's files."""
        task = self.lesson.task
        model: Values = {"fresh": self.fresh}
        if self.method == "lora":
            model |= {"lora_rank": LORA_RANK, "lora_alpha": 2 * LORA_RANK}
        elif self.method == "head":
            model |= {"freeze_before": self.fresh[:1], "cache_features": True}
        batch, epochs = self._batch_and_epochs()
        model |= {
            "model_tensor_type": self.tensor_types,
            "loss": "cross" if task.target.has_classes else "mse",
            "batch_size": batch,
            "epochs": epochs,
            "validation_split": self._validation_split(),
        }
        optimizer = {
            "type": "adamw",
            "learning_rate": self.learning_rate,
            "weight_decay": 0.01,
            "decay_norms_and_biases": False,
        }
        return {
            "model": model,
            "optimizer": optimizer,
            "learning_rate_scheduler": {"type": "linear", "warmup_ratio": 0.05},
            **task.sets,
        }

    def layers(self, pretrained: dict[str, Values]) -> dict[str, Values]:
        """The model's layers, with the keys that the recipe adds."""
        layers = {name: dict(keys) for name, keys in pretrained.items()}
        if self.lesson.task.target.has_classes:
            layers[list(layers)[-1]]["activation"] = "softmax"
        factor = round(HEAD_RATE / self.learning_rate)
        for name in self.fresh:
            layers[name] |= {"learning_rate_factor": factor} if factor > 1 else {}
            layers[name]["weight_dtype"] = "FP32"
        if self.fresh:
            layers[self.fresh[0]][COMMENT] = FRESH_COMMENT
            # A random head would send large and meaningless derivatives into the pretrained layers.
            layers[self.fresh[-1]]["weight_initializer"] = "zeros"
        if self.method == "full" and not self.lesson.is_language:
            for keys in layers.values():
                if keys.get("type") == "embedding":
                    keys |= {"trainable": False, COMMENT: EMBEDDING_COMMENT}
        return layers

    def _batch_and_epochs(self) -> tuple[int, int]:
        task, mean_length, is_language = self.lesson
        if is_language:
            pace, batch = LANGUAGE_PACE, LANGUAGE_TOKENS / mean_length
        elif mean_length:
            pace, batch = TEXT_PACE, CLASSIFIER_TOKENS / mean_length
        else:
            pace, batch = (HEAD_PACE if self.method == "head" else PICTURE_PACE), inf
        # A small set gets smaller batches, so that an epoch has some ten steps.
        size = _clamped(1 << int(log2(max(min(batch, task.samples / 10), 1))), pace.batch_sizes)
        return size, _clamped(ceil(pace.steps * size / task.samples), pace.epochs)

    def _validation_split(self) -> float:
        """Enough to show overfitting. A small set has no samples to spare."""
        task = self.lesson.task
        if "valid_set" in task.sets or task.samples < max(
            MIN_SAMPLES_TO_SPLIT, 10 * task.target.size
        ):
            return 0.0
        most = 0.05 if self.lesson.is_language else 0.1
        return _one_digit(min(VALIDATED_SAMPLES / task.samples, most))


def _is_small_encoder(graph: NetworkGraph) -> bool:
    layers = [node.layer for node in graph.nodes.values()]
    is_causal = any(isinstance(layer, MultiHeadAttention) and layer.causal_mask for layer in layers)
    size = sum(weight.view.size for weight in graph.weights if weight.use is not Use.TABLE)
    return not is_causal and size <= LARGEST_FULLY_TUNED


def _quickest_types(method: Method, cpu: Target) -> str:
    """Weights are 8-bit only under adapters, which learn to make up for the rounding."""
    floats = "FP32" if cpu.bfloat16 == WIDENING else "BF16"
    weights = "QINT8" if method == "lora" and cpu.int8 in QUICK_AT_INT8 else floats
    return f"{weights}-{floats}"


def _clamped(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])


def _one_digit(value: float) -> float:
    return float(f"{value:.0e}")
