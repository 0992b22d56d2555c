"""What a training run is told besides its model."""

from dataclasses import dataclass, field
from pathlib import Path

from nntcli.data.preparation import Preparation


@dataclass(frozen=True)
class TrainOptions:
    seed: int = 0
    shuffle: bool = True
    weights: Path | None = None
    save_path: Path | None = None
    resume_from: Path | None = None
    save_best_path: Path | None = None
    log_path: Path | None = None

    # Filled in by `open_run`.
    preparation: Preparation = field(default_factory=Preparation)
    settings: dict[str, str] = field(default_factory=dict)
