"""The loss and the metrics of a whole data set."""

from collections.abc import Callable
from typing import NamedTuple

from nntcli.data.ports import Ports
from nntcli.data.scaling import apply, inverse
from nntcli.data.stored import FLOAT64, Cursor, in_chunks
from nntcli.ops.controls import LOSS
from nntcli.training.session import Session
from nntcli.training.tallies import Classes, Errors, tally_for
from nntcli.weights.checkpoint import Array


class Score(NamedTuple):
    loss: float
    samples: int
    metrics: dict[str, float]  # those that suit the labels
    classes: Classes | None

    @property
    def accuracy(self) -> float | None:
        return self.metrics.get("accuracy")

    def fields(self) -> dict[str, float]:
        return {"loss": self.loss, **self.metrics, "samples": self.samples}


def tallies_for(ports: Ports) -> dict[int, Errors | Classes]:
    """By their labels' numbers: of the first label with classes, and the first without."""
    firsts = {port.has_classes: n for n, port in reversed(list(enumerate(ports.labels)))}
    return {number: tally_for(ports.labels[number]) for number in sorted(firsts.values())}


def classes_among(tallies: dict[int, Errors | Classes]) -> Classes | None:
    return next((tally for tally in tallies.values() if isinstance(tally, Classes)), None)


def score_with_progress(
    session: Session, name: str, progress: Callable[[str, float], None]
) -> Score:
    return score(session, name, lambda share: progress(f"scoring {name}", share))


def score(
    session: Session, name: str, after_batch: Callable[[float], None] = lambda share: None
) -> Score:
    """The loss is weighted by samples. Errors are in the labels' units."""
    data, loss = session.passes[name], session.array(LOSS)
    tallies, total, done = tallies_for(session.model.ports), 0.0, 0
    adders = {number: _adder(session, name, number, tally) for number, tally in tallies.items()}
    for batch in data.batches():
        loss[0] = 0
        batch.run()
        total += float(loss[0]) * batch.size
        for number, add in adders.items():
            add(batch.outputs[number], batch.labels[number])
        done += batch.size
        after_batch(done / data.samples)
    metrics = {
        metric: value
        for tally in tallies.values()
        for metric, value in zip(tally.names, tally.values(), strict=True)
    }
    return Score(total / data.samples, data.samples, metrics, classes_among(tallies))


def _adder(
    session: Session, name: str, number: int, tally: Errors | Classes
) -> Callable[[Array, Array], None]:
    """A step's labels are scaled and rounded, which can hide errors. Those are read again."""
    dataset, port = session.datasets[name], session.model.ports.labels[number]
    array, to_units = dataset.labels[number].array, inverse(dataset.labels[number].affine)
    is_exact = array.dtype != FLOAT64 and to_units is None
    if is_exact or isinstance(tally, Classes) or array.size != port.shape.size:
        return tally.add
    labels = Cursor(array.chunks_at(dataset.rows))

    def add(outputs: Array, _: Array) -> None:
        for piece in in_chunks(outputs):
            predictions = piece if to_units is None else apply(to_units, piece)
            tally.add(predictions, labels.take(len(piece)).reshape(piece.shape))

    return add
