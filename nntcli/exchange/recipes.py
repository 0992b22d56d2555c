"""Chooses how a starter model fine-tunes a pretrained one: what is trained, and how quickly."""

from math import ceil, inf, log2
from typing import Literal, NamedTuple

from nntcli.config.augmentation import USUAL_CHANGES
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


class RunSize(NamedTuple):
    """The epochs are as many as give `steps`, within their range."""

    batch_sizes: tuple[int, int]
    steps: int
    epochs: tuple[int, int]


LANGUAGE_RUN = RunSize(batch_sizes=(1, 16), steps=200, epochs=(1, 3))
TEXT_RUN = RunSize(batch_sizes=(2, 32), steps=600, epochs=(3, 10))
PICTURE_RUN = RunSize(batch_sizes=(4, 8), steps=200, epochs=(2, 10))
HEAD_RUN = RunSize(batch_sizes=(4, 16), steps=2000, epochs=(10, 100))
LANGUAGE_TOKENS, CLASSIFIER_TOKENS = 512, 2048
"""The most that a batch should have."""


class Recipe(NamedTuple):
    method: Method
    task: Task
    fresh: list[str]
    learning_rate: float
    tensor_types: str
    augments: bool

    @property
    def summary(self) -> str:
        trained = {"lora": "LoRA adapters", "full": "every block", "head": ""}[self.method]
        parts = filter(None, (trained, "a new head" if self.fresh else ""))
        return f"{' and '.join(parts)}, in {self.tensor_types}"

    def sections(self) -> dict[str, Values]:
        """All but the layers, and the keys that name the pretrained model's files."""
        task = self.task
        model: Values = {"fresh": self.fresh}
        if self.method == "lora":
            model |= {"lora_rank": LORA_RANK, "lora_alpha": 2 * LORA_RANK}
        elif self.method == "head":
            model |= {"freeze_before": self.fresh[:1], "cache_features": not self.augments}
        if self.augments:
            model["augment"] = USUAL_CHANGES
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
        if self.task.target.has_classes:
            layers[list(layers)[-1]]["activation"] = "softmax"
        factor = round(HEAD_RATE / self.learning_rate)
        for name in self.fresh:
            if factor > 1:
                layers[name]["learning_rate_factor"] = factor
            layers[name]["weight_dtype"] = "FP32"
        if self.fresh:
            layers[self.fresh[0]][COMMENT] = FRESH_COMMENT
            # A random head would send large and meaningless derivatives into the pretrained layers.
            layers[self.fresh[-1]]["weight_initializer"] = "zeros"
        if self.method == "full" and not self.task.predicts_tokens:
            for keys in layers.values():
                if keys.get("type") == "embedding":
                    keys |= {"trainable": False, COMMENT: EMBEDDING_COMMENT}
        return layers

    def _batch_and_epochs(self) -> tuple[int, int]:
        task = self.task
        if task.predicts_tokens:
            run, batch = LANGUAGE_RUN, LANGUAGE_TOKENS / task.mean_length
        elif task.mean_length:
            run, batch = TEXT_RUN, CLASSIFIER_TOKENS / task.mean_length
        else:
            run, batch = (HEAD_RUN if self.method == "head" else PICTURE_RUN), inf
        # A small set gets smaller batches, so that an epoch has some ten steps.
        size = _clamped(1 << int(log2(max(min(batch, task.samples / 10), 1))), run.batch_sizes)
        return size, _clamped(ceil(run.steps * size / task.samples), run.epochs)

    def _validation_split(self) -> float:
        """Enough to show overfitting. A small set has no samples to spare."""
        task = self.task
        fewest = max(MIN_SAMPLES_TO_SPLIT, 10 * task.target.size)
        if "valid_set" in task.sets or task.samples < fewest:
            return 0.0
        most = 0.05 if self.task.predicts_tokens else 0.1
        return _one_digit(min(VALIDATED_SAMPLES / task.samples, most))


def choose_recipe(
    graph: NetworkGraph, fresh: list[str], task: Task, lora_rank: int | None, cpu: Target
) -> Recipe:
    """`lora_rank` is the user's choice, if there is one."""
    width = _attention_width(graph)
    method: Method
    if lora_rank:
        method = "lora"
    elif not width and fresh:
        method = "head"
    elif lora_rank == 0 or _is_small_text_encoder(graph, task):
        method = "full"
    else:
        method = "lora"
    rate = HIGHEST_RATE[method]
    if width:
        rate = min(_one_digit(RATE_TIMES_WIDTH[method] / width), rate)
    # A head alone hardly overfits, and augmenting would run the frozen layers in every epoch.
    augments = task.has_picture_files and method != "head"
    return Recipe(method, task, fresh, rate, _quickest_types(method, cpu), augments)


def _attention_width(graph: NetworkGraph) -> int:
    """0 if it has no attention."""
    nodes = (node for node in graph.nodes.values() if isinstance(node.layer, MultiHeadAttention))
    return max((node.input_shapes[0].width for node in nodes), default=0)


def is_causal(graph: NetworkGraph) -> bool:
    layers = (node.layer for node in graph.nodes.values())
    return any(isinstance(layer, MultiHeadAttention) and layer.causal_mask for layer in layers)


def _is_small_text_encoder(graph: NetworkGraph, task: Task) -> bool:
    size = sum(weight.view.size for weight in graph.weights if weight.use is not Use.TABLE)
    return task.mean_length > 0 and not is_causal(graph) and size <= LARGEST_FULLY_TUNED


def _quickest_types(method: Method, cpu: Target) -> str:
    """Weights are 8-bit only under adapters, which learn to make up for the rounding."""
    floats = "FP32" if cpu.bfloat16 == WIDENING else "BF16"
    weights = "QINT8" if method == "lora" and cpu.int8 in QUICK_AT_INT8 else floats
    return f"{weights}-{floats}"


def _clamped(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])


def _one_digit(value: float) -> float:
    return float(f"{value:.0e}")
