"""The types that keys can have. INI, YAML and `--set` all use these conversions from text."""

import re
from collections.abc import Callable, Iterable
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from nntcli.config.source import normalized_name

T = TypeVar("T")

LARGEST_INTEGER = 2**31 - 1
LARGEST_FLOAT = 3e38

NUMBER = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)f?")
BYTE_COUNT = re.compile(r"([\d.]+) *([kmgt]?)(ib|i|b|)")
NAME = re.compile(r"\w[-./\w]*")
CONNECTION = re.compile(rf"({NAME.pattern})(?:\((\d{{1,4}})\))?")


class Kind(NamedTuple):
    """How to parse one type of value. `convert` raises ValueError for invalid text.

    `description` is the noun phrase that messages and the reference use for the type.
    """

    description: str
    convert: Callable[[str], Any]


class Shape(NamedTuple):
    """The shape of one sample, without the batch axis."""

    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, sizes: Iterable[int]) -> "Shape":
        """Builds a shape from its last sizes: (4, 5) gives 1:4:5."""
        return cls(*(1, 1, 1, *sizes)[-3:])

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @property
    def size(self) -> int:
        return prod(self)

    def with_axis(self, axis: int, size: int) -> "Shape":
        """Returns the shape with one size replaced. Axis 1 is C, 2 is H and 3 is W."""
        return Shape._make((*self[: axis - 1], size, *self[axis:]))


class Connection(NamedTuple):
    """One output of a layer, written `layer` or `layer(1)`."""

    layer: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.layer}({self.output})" if self.output else self.layer


def require(value: T, condition: object) -> T:
    """Returns the value, or raises ValueError if the condition is false."""
    if not condition:
        raise ValueError
    return value


def number(text: str) -> float:
    match = NUMBER.fullmatch(text.strip().lower())
    if not match:
        raise ValueError
    value = float(match[1])
    return require(value, abs(value) <= LARGEST_FLOAT)


def integer(text: str, least: int = 1, most: int = LARGEST_INTEGER) -> int:
    value = number(text)
    return require(int(value), value.is_integer() and least <= value <= most)


def items(text: str, separators: str = ",") -> list[str]:
    return [item.strip() for item in re.split(f"[{separators}]", re.sub(r"[\[\]]", "", text))]


def shape(text: str) -> Shape:
    sizes = [integer(item) for item in items(text.lower().strip("()"), ":,x")]
    return require(Shape.of(sizes), len(sizes) <= 4)


def _shapes(text: str) -> tuple[Shape, ...]:
    return tuple(map(shape, items(text) if ":" in text else [text]))


def _pair(text: str) -> tuple[int, int]:
    sizes = [integer(item) for item in items(text.lower().strip("()"), ",x")]
    return require((sizes[0], sizes[-1]), len(sizes) <= 2)


def byte_count(text: str) -> int:
    """Parses a size. MB is 1000**2 bytes, while MiB and a bare M are 1024**2."""
    match = BYTE_COUNT.fullmatch(text.strip().lower())
    if not match:
        raise ValueError
    digits, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    size = number(digits) * base ** ("", "k", "m", "g", "t").index(prefix)
    return require(int(size), 1 <= size < 2**62)


def flag(text: str) -> bool:
    word = text.lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError


def _connection(text: str) -> Connection:
    if match := CONNECTION.fullmatch(normalized_name(text)):
        return Connection(match[1], int(match[2] or 0))
    raise ValueError


def _number_that(description: str, is_valid: Callable[[float], bool]) -> Kind:
    return Kind(description, lambda text: require(number(text), is_valid(number(text))))


def _list_of(description: str, convert: Callable[[str], Any]) -> Kind:
    return Kind(description, lambda text: tuple(map(convert, items(text))))


_POSITIVE = _number_that("a number above 0", lambda value: value > 0)
_NON_NEGATIVE = _number_that("a number, 0 or more", lambda value: value >= 0)

Text = Annotated[str, Kind("text", str)]
Flag = Annotated[bool, Kind("true or false", flag)]
Count = Annotated[int, Kind(f"a whole number from 1 to {LARGEST_INTEGER}", integer)]
Index = Annotated[int, Kind("a whole number, 0 or more", lambda text: integer(text, 0))]
Indices = Annotated[tuple[int, ...], _list_of("whole numbers", lambda text: integer(text, 0))]
AxisNumber = Annotated[int, Kind("an axis: 1, 2 or 3", lambda text: integer(text, 1, 3))]
AxisNumbers = Annotated[
    tuple[int, ...], _list_of("axes from 1 to 3", lambda text: integer(text, 1, 3))
]
OneShape = Annotated[Shape, Kind("a shape such as 1:4:5", shape)]
Probability = Annotated[float, _number_that("a number from 0 to 1", lambda value: 0 <= value <= 1)]
NonNegatives = Annotated[tuple[float, ...], _list_of("numbers, 0 or more", _NON_NEGATIVE.convert)]
Number = Annotated[float, Kind("a number such as 0.5", number)]
Positive = Annotated[float, _POSITIVE]
NonNegative = Annotated[float, _NON_NEGATIVE]
Fraction = Annotated[
    float, _number_that("a number from 0 to below 1", lambda value: 0 <= value < 1)
]
Numbers = Annotated[tuple[float, ...], _list_of("one or more numbers", number)]
Positives = Annotated[tuple[float, ...], _list_of("one or more numbers above 0", _POSITIVE.convert)]
Pair = Annotated[tuple[int, int], Kind("one or two whole numbers above 0, such as 3,3", _pair)]
Shapes = Annotated[
    tuple[Shape, ...], Kind("a shape such as 3:32:32, which is C:H:W without the batch", _shapes)
]
Connections = Annotated[
    tuple[Connection, ...], _list_of("layer names such as a, b(1)", _connection)
]
ByteCount = Annotated[int, Kind("a size such as 128MiB or 1.5GB", byte_count)]
Folder = Annotated[Path, Kind("a folder", Path)]
File = Annotated[Path, Kind("a path", lambda text: require(Path(text), Path(text).name))]
