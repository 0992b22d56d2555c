"""What turns people's files into a model's numbers. It is saved with the weights."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Preparation:
    classes: list[str] = field(default_factory=list)
    """The names of the first label's classes, by their numbers; none if they have only numbers."""
    targets: list[str] = field(default_factory=list)
    """The names of the label's columns, if they are numbers to predict."""

    def to_json(self) -> str:
        """Empty if there is nothing to save."""
        return json.dumps(asdict(self)) if self != Preparation() else ""

    @classmethod
    def from_json(cls, text: str, origin: object) -> "Preparation":
        return cls(**json.loads(text))
