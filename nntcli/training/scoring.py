"""The loss and the metrics of a whole data set."""

from collections.abc import Callable, Mapping
from math import exp
from typing import NamedTuple

from nntcli.data.dataset import Dataset
from nntcli.data.ports import Ports
from nntcli.data.scaling import apply, inverse
from nntcli.data.stored import FLOAT64, Cursor, in_chunks
from nntcli.errors import InputError
from nntcli.graph.network import NetworkGraph
from nntcli.ops.controls import LOSS
from nntcli.ops.loss import UNSCORED
from nntcli.training.session import Session
from nntcli.training.tallies import Classes, Errors, Tally, tally_for
from nntcli.weights.values import Array

LARGEST_EXPONENT = 700  # exp overflows soon after


class Score(NamedTuple):
    loss: float
    samples: int
    metrics: dict[str, float]  # those that apply to this kind of label
    classes: Classes | None

    @property
    def accuracy(self) -> float | None:
        return self.metrics.get("accuracy")

    def fields(self) -> dict[str, float]:
        return {"loss": self.loss, **self.metrics, "samples": self.samples}


def tallies_for(ports: Ports) -> dict[int, Tally]:
    """By label number: a tally for the first label with classes, and for the first without."""
    firsts: dict[bool, int] = {}
    for number, port in enumerate(ports.labels):
        firsts.setdefault(port.has_classes, number)
    return {number: tally_for(ports.labels[number]) for number in firsts.values()}


def classes_among(tallies: dict[int, Tally]) -> Classes | None:
    return next((tally for tally in tallies.values() if isinstance(tally, Classes)), None)


def has_perplexity(graph: NetworkGraph) -> bool:
    """Whether its loss is a language model's mean cross entropy, with nothing added."""
    if len(graph.losses) != 1 or not graph.per_token_losses.intersection(graph.token_means):
        return False
    is_regularized = any(weight.is_trained and weight.regularizer for weight in graph.weights)
    return not (is_regularized or graph.losses[0].layer.values()["label_smoothing"])


def check_scored(ports: Ports, sets: Mapping[str, Dataset]) -> None:
    """Training needs some label with a scored position, and metrics need one in their own label."""
    with_classes = [number for number, port in enumerate(ports.labels) if port.has_classes]
    if not with_classes:
        return
    for name, dataset in sets.items():
        numbers = range(len(ports.labels)) if name == "train_set" else with_classes[:1]
        if all(dataset.is_unscored(ports.labels[number], number) for number in numbers):
            if dataset.has_targets:
                cause = f"no token of {name} is scored"
                hint = "Are all its answers cut off? A longer `input_shape` keeps more of a text."
                raise InputError(dataset.inputs[0].array.name, cause, hint)
            cause = f"no position of {name} is scored, since all its labels are {UNSCORED}"
            raise InputError(dataset.labels[with_classes[0]].array.name, cause)


def score_with_progress(
    session: Session, name: str, progress: Callable[[str, float], None]
) -> Score:
    return score(session, name, lambda share: progress(f"scoring {name}", share))


def loss_reader(session: Session, name: str) -> Callable[[int], float]:
    """Takes the size of the batch that has just run, and returns its part of the set's total loss.

    That total, divided by the number of samples, is the set's mean loss. A batch counts by its
    samples, except in a mean over tokens, where it counts by its share of the set's scored tokens.
    """
    model, dataset, loss = session.model, session.datasets[name], session.array(LOSS)
    token_means = []
    for number, (node, port) in enumerate(zip(model.graph.losses, model.ports.labels, strict=True)):
        if not (mean := model.graph.token_means.get(node.name)):
            continue
        if dataset.has_targets:
            scored = dataset.scored_tokens
        elif port.takes_integers and port.are_class_numbers(dataset.label_sizes[number]):
            scored = int(dataset.class_counts(port, number).sum())
        else:
            continue
        batch_mean, count = map(session.array, mean)
        token_means.append((batch_mean, count, dataset.count / max(scored, 1)))

    def read(size: int) -> float:
        total = float(loss[0]) * size
        for batch_mean, count, samples_per_token in token_means:
            total += float(batch_mean[0]) * (float(count[0]) * samples_per_token - size)
        return total

    return read


def score(
    session: Session, name: str, after_batch: Callable[[float], None] = lambda share: None
) -> Score:
    """The mean loss of a whole set, and its metrics. Errors are in the labels' units."""
    data, loss = session.passes[name], session.array(LOSS)
    tallies, total, done = tallies_for(session.model.ports), 0.0, 0
    adders = {number: _adder(session, name, number, tally) for number, tally in tallies.items()}
    batch_loss = loss_reader(session, name)
    for batch in data.batches():
        loss[0] = 0
        batch.run()
        total += batch_loss(batch.size)
        for number, add in adders.items():
            add(batch.outputs[number], batch.labels[number])
        done += batch.size
        after_batch(done / data.samples)
    metrics = {
        metric: value
        for tally in tallies.values()
        for metric, value in zip(tally.names, tally.values(), strict=True)
    }
    mean_loss = total / data.samples
    if has_perplexity(session.model.graph):
        metrics = {"perplexity": exp(min(mean_loss, LARGEST_EXPONENT)), **metrics}
    return Score(mean_loss, data.samples, metrics, classes_among(tallies))


def _adder(
    session: Session, name: str, number: int, tally: Tally
) -> Callable[[Array, Array], None]:
    """Returns the function that adds a batch's outputs and labels to the tally.

    A step's labels are scaled and rounded to float32, which can hide errors, so a regression's
    labels may be read again from their file.
    """
    if not isinstance(tally, Errors):
        return tally.add
    dataset, port = session.datasets[name], session.model.ports.labels[number]
    array, to_units = dataset.labels[number].array, inverse(dataset.labels[number].affine)
    is_exact = array.dtype != FLOAT64 and to_units is None
    if is_exact or array.size != port.shape.size:
        return tally.add
    labels = Cursor(array.chunks_at(dataset.rows))

    def add(outputs: Array, _: Array) -> None:
        for piece in in_chunks(outputs):
            predictions = piece if to_units is None else apply(to_units, piece)
            tally.add(predictions, labels.take(len(piece)).reshape(piece.shape))

    return add
