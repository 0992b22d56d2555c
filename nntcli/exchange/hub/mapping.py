"""The pieces that families are made of: layers, each with the tensors that give its weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nntcli.exchange.description import COMMENT, Values
from nntcli.layers.multi_head_attention import PROJECTION_PREFIXES
from nntcli.layers.projection import EMBEDDING_TABLE
from nntcli.weights.values import Array

BLOCK, EMBEDDING, HEAD = "block", "embed", "head"


class Copied(NamedTuple):
    """A weight that is one of the checkpoint's tensors, or one of its equal parts."""

    tensor: str
    is_transposed: bool = False  # a matrix that is stored as [outputs, inputs]
    part: int = 0
    parts: int = 1  # along the last axis

    @property
    def module(self) -> str:
        return self.tensor.rpartition(".")[0]


class Computed(NamedTuple):
    """A small weight that is a function of tensors, which must have the shapes given."""

    function: Callable[..., Array]
    tensors: Mapping[str, tuple[int, ...]] = {}


Source = Copied | Computed


class MappedLayer(NamedTuple):
    name: str
    keys: Values
    sources: Mapping[str, Source]  # by the weight's name. Those that the layer lacks are not read


class Block(NamedTuple):
    """A block for each of the `numbers`. In block n, tensors' names start with `module`.n."""

    module: str
    numbers: range
    parts: "Sequence[Part]"


Part = MappedLayer | Block | str
"""A string is a comment on the part after it."""

Parts = Iterator[Part]


def layer(name: str, kind: str, sources: Mapping[str, Source] = {}, /, **keys: Any) -> MappedLayer:
    """Keys that are None, False or 0 are left out, since those are the defaults."""
    stated = {key: value for key, value in keys.items() if value}
    return MappedLayer(name, {"type": kind, **stated}, sources)


def dense(
    name: str, module: str, unit: int, is_transposed: bool = True, **keys: Any
) -> MappedLayer:
    sources = {
        "weight": Copied(f"{module}.weight", is_transposed),
        "bias": Copied(f"{module}.bias"),
    }
    return layer(name, "fully_connected", sources, unit=unit, **keys)


def embedding(module: str, tokens: int, width: int) -> MappedLayer:
    sources = {EMBEDDING_TABLE: Copied(f"{module}.weight")}
    return layer(EMBEDDING, "embedding", sources, in_dim=tokens, out_dim=width)


def positions(source: Source, length: int) -> MappedLayer:
    return layer("positions", "positional_embedding", {"positions": source}, max_timestep=length)


def layer_norm(name: str, module: str, epsilon: float) -> MappedLayer:
    sources = {"gamma": Copied(f"{module}.weight"), "beta": Copied(f"{module}.bias")}
    return layer(name, "layer_normalization", sources, axis=3, epsilon=epsilon)


def rms_norm(name: str, module: str, epsilon: float) -> MappedLayer:
    return layer(name, "rms_normalization", {"gamma": Copied(f"{module}.weight")}, epsilon=epsilon)


def projections(*modules: str) -> dict[str, Source]:
    """The weights of attention, from the modules of its query, key, value and output."""
    sources: dict[str, Source] = {}
    for prefix, module in zip(PROJECTION_PREFIXES.values(), modules, strict=True):
        sources[f"{prefix}fc_weight"] = Copied(f"{module}.weight", is_transposed=True)
        sources[f"{prefix}fc_bias"] = Copied(f"{module}.bias")
    return sources


def attention(sources: Mapping[str, Source], heads: int, **keys: Any) -> MappedLayer:
    return layer("attention", "multi_head_attention", sources, num_heads=heads, **keys)


def gated_mlp(module: str, inner: int, width: int, activation: str, **keys: Any) -> Parts:
    """It reads the layer `mlp_norm`, which must come just before it."""
    yield dense("gate", f"{module}.gate_proj", inner, **keys, activation=activation)
    yield dense("up", f"{module}.up_proj", inner, **keys, input_layers="mlp_norm")
    yield layer("gated", "multiply", input_layers=["gate", "up"])
    yield dense("down", f"{module}.down_proj", width, **keys)


def residual(name: str, shortcut: str, branch: str, dropout_rate: float = 0.0) -> Parts:
    """`branch` is the layer just before."""
    if dropout_rate:
        branch = f"{branch}_dropout"
        yield from dropout(branch, dropout_rate)
    yield layer(name, "addition", input_layers=[shortcut, branch])


def dropout(name: str, rate: float) -> Parts:
    if rate:
        yield layer(name, "dropout", dropout_rate=rate)


def pooling(kind: str, name: str = "pool") -> MappedLayer:
    return layer(name, "sequence_pooling", pooling=kind)


def tensors_of(source: Source) -> set[str]:
    return set(source.tensors) if isinstance(source, Computed) else {source.tensor}


def sources_of(parts: Sequence[Part], scope: str = "", module: str = "") -> dict[str, Source]:
    """The source of each weight, by its full name."""
    sources: dict[str, Source] = {}
    for part in parts:
        if isinstance(part, Block):
            for number in part.numbers:
                sources |= sources_of(part.parts, f"{BLOCK}{number}/", f"{part.module}.{number}.")
        elif isinstance(part, MappedLayer):
            for name, source in part.sources.items():
                if isinstance(source, Copied):
                    source = source._replace(tensor=module + source.tensor)
                sources[f"{scope}{part.name}:{name}"] = source
    return sources


def described(parts: Sequence[Part]) -> dict[str, Values]:
    """As `Description.layers`."""
    layers: dict[str, Values] = {}
    comment: Values = {}
    for part in parts:
        if isinstance(part, str):
            comment = {COMMENT: part}
            continue
        if isinstance(part, MappedLayer):
            name, values = part.name, part.keys
        elif len(part.numbers) == 1:
            name, values = f"{BLOCK}{part.numbers[0]}", {"layers": described(part.parts)}
        else:
            name, values = BLOCK, {"repeat": len(part.numbers), "layers": described(part.parts)}
            names = f"{BLOCK}0 to {BLOCK}{part.numbers[-1]}"
            comment = {COMMENT: f"The blocks are {names}, each with its own weights."}
        layers[name], comment = values | comment, {}
    return layers
