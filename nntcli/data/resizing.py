"""How a picture gets the size of the model's input."""

from dataclasses import dataclass, field

from nntcli.config.data_sets import DataKeys, ResizeFilter
from nntcli.config.values import LARGEST_INTEGER, Shape, require


@dataclass(frozen=True)
class Resizing:
    """The picture is resized to `size`, and the input is then cropped from its centre."""

    size: list[int] = field(default_factory=list)
    """The shorter side, or the height and the width. By default, it is the input's size."""
    filter: ResizeFilter = "bilinear"

    def __post_init__(self) -> None:
        require(self, len(self.size) <= 2 and all(0 < n <= LARGEST_INTEGER for n in self.size))

    def covers(self, shape: Shape) -> bool:
        """Whether every picture is large enough to crop once it is resized."""
        return not self.size or (self.size[0] >= shape.height and self.size[-1] >= shape.width)

    def resized(self, width: int, height: int, shape: Shape) -> tuple[int, int]:
        """The width and the height of a picture before it is cropped."""
        if len(self.size) == 1:
            shorter = min(width, height)
            return self.size[0] * width // shorter, self.size[0] * height // shorter
        new_height, new_width = self.size or shape[1:]
        return new_width, new_height


STRETCH = Resizing()


def stated_resizing(keys: DataKeys) -> Resizing | None:
    if not (keys.resize or keys.resize_filter):
        return None
    return Resizing(list(keys.resize), keys.resize_filter or STRETCH.filter)
