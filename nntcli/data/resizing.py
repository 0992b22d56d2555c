"""How a picture gets the size of the model's input."""

from dataclasses import dataclass, field

from nntcli.config.data_sets import DataKeys, ResizeFilter, ResizeMode
from nntcli.config.values import LARGEST_INTEGER, Shape, require


@dataclass(frozen=True)
class Resizing:
    """The picture is resized, and then cropped or padded evenly on both sides to fit the input."""

    size: list[int] = field(default_factory=list)
    """The shorter side, or the height and the width. By default, it follows from `mode`."""
    filter: ResizeFilter = "bilinear"
    mode: ResizeMode = "stretch"

    def __post_init__(self) -> None:
        require(self, len(self.size) <= 2 and all(0 < n <= LARGEST_INTEGER for n in self.size))
        require(self, not self.size or self.mode == "stretch")

    def covers(self, shape: Shape) -> bool:
        """Whether every picture is large enough to crop once it is resized."""
        return not self.size or (self.size[0] >= shape.height and self.size[-1] >= shape.width)

    def resized(self, width: int, height: int, shape: Shape) -> tuple[int, int]:
        """The width and the height of a picture before it is cropped or padded."""
        if self.mode != "stretch":
            choose = max if self.mode == "crop" else min
            factor = choose(shape.width / width, shape.height / height)
            return max(round(width * factor), 1), max(round(height * factor), 1)
        if len(self.size) == 1:
            shorter = min(width, height)
            return self.size[0] * width // shorter, self.size[0] * height // shorter
        new_height, new_width = self.size or shape[1:]
        return new_width, new_height


STRETCH = Resizing()


def stated_resizing(keys: DataKeys) -> Resizing | None:
    if not (keys.resize or keys.resize_filter or keys.resize_mode):
        return None
    mode = keys.resize_mode or STRETCH.mode
    return Resizing(list(keys.resize), keys.resize_filter or STRETCH.filter, mode)
