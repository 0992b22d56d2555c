"""The form in which a model takes sound."""

from dataclasses import dataclass

from nntcli.config.values import require


@dataclass(frozen=True)
class Clips:
    """Each sound becomes `length` mono samples at this rate."""

    sample_rate: int
    length: int

    def __post_init__(self) -> None:
        require(self, min(self.sample_rate, self.length) > 0)

    def __str__(self) -> str:
        return f"{self.length / self.sample_rate:g} s"
