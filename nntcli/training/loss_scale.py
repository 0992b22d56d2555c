"""The dynamic loss scale, which keeps float16 derivatives between underflow and overflow."""

from dataclasses import dataclass

STEPS_TO_DOUBLE = 2000
LARGEST = 2.0**32


@dataclass
class LossScale:
    value: float
    good_steps: int = 0

    def accept(self) -> None:
        self.good_steps += 1
        if self.good_steps == STEPS_TO_DOUBLE:
            self.value, self.good_steps = min(2 * self.value, LARGEST), 0

    def lower(self) -> bool:
        """After an overflow. False if no scale can help."""
        if self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True
