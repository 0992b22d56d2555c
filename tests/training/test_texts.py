"""Steps on packed texts, against the float64 reference run text by text."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nntcli.config.values import Connection, Shape
from nntcli.data.dataset import Column, Dataset, Texts
from nntcli.data.stored import StoredArray, spool
from nntcli.data.text.batches import Capacity, Lengths
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.ops.loss import UNSCORED
from nntcli.training.balancing import balance_classes
from nntcli.training.scoring import score
from nntcli.training.session import Session
from nntcli.training.start import initialize_fresh
from tests.harness import PLAIN_SGD, build, dense, exact, model_text, source, trainer_for
from tests.reference import log_softmax, run_graph, sigmoid
from tests.tiny_tokenizer import write_tokenizer

TOKENS, LONGEST = 23, 70
LENGTHS = [5, 1, 17, 9, 2, 12, 3]
POOLING = {"name": "pool", "type": "sequence_pooling", "pooling": "mean"}


def body(width=16, hidden=24, **attention):
    return [
        source(f"1:1:{LONGEST}"),
        {"name": "embed", "type": "embedding", "in_dim": TOKENS, "out_dim": width},
        {"name": "placed", "type": "positional_embedding", "max_timestep": LONGEST},
        {"name": "attention", "type": "multi_head_attention", "num_heads": 2, **attention},
        {"name": "sum", "type": "addition", "input_layers": ["placed", "attention"]},
        dense("up", hidden, activation="tanh"),
        dense("down", width),
        {"name": "norm", "type": "rms_normalization"},
    ]


LANGUAGE_MODEL = [
    *body(causal_mask=True, rotary_base=100),
    dense("head", TOKENS, tied_to="embed", activation="softmax"),
]


@pytest.fixture
def model_of(tmp_path):
    tokenizer = str(write_tokenizer(tmp_path / "tokenizer"))

    def model_of(layers, mode=None, **keys):
        keys = {"loss": "cross", "tokenizer": tokenizer, "batch_size": 8, **keys}
        return build(model_text(layers, model=keys, optimizer=PLAIN_SGD), mode=mode)

    return model_of


@pytest.fixture
def dataset_of():
    files = ExitStack()

    def stored(values, dtype):
        values = np.asarray(values, dtype).reshape(len(values), -1)
        file, size = spool([values.tobytes()], files), values[0].nbytes
        return StoredArray("texts", file, 0, size, len(values), values.shape[1:], values.dtype)

    def dataset_of(texts, labels=None, targets=None):
        lengths = np.array(list(map(len, texts)))
        spans = stored(np.stack([lengths.cumsum() - lengths, lengths], 1), np.int64)
        tokens, targets = (t and stored(np.concatenate(t), np.int32) for t in (texts, targets))
        columns = [] if labels is None else [Column(stored(labels, np.float32))]
        return Dataset([Column(spans)], columns, texts=Texts(tokens, targets))

    with files:
        yield dataset_of


def random_texts(random, lengths):
    return [random.integers(TOKENS, size=length) for length in lengths]


def weights_of(session):
    return {w.name: exact(session.array(w.view)) for w in session.model.graph.weights}


def check_step(engine, model, training, scoring, losses_of, prepare=lambda session: None):
    """`losses_of` gives the loss in training and in scoring, from a function of a text's logits."""
    data = {"train_set": (Mode.TRAIN, training), "test_set": (Mode.EVALUATE, scoring)}
    session = Session(model, engine, data)
    trainer, random = trainer_for(session), np.random.default_rng(1)
    prepare(session)
    for weight in model.graph.weights:
        session.array(weight.view)[...] = random.normal(0, 0.4, weight.view.shape)
    before = weights_of(session)

    @cache
    def graph_for(length):
        graph = model.resized({"in": Shape(1, 1, length)}).graph
        return replace(graph, outputs=[Connection("head")])

    def reference(changed=()):
        def logits_of(text):
            inputs = [text.reshape(1, 1, 1, -1)]
            return run_graph(graph_for(len(text)), before | dict(changed), inputs)[1][0][0]

        return losses_of(logits_of)

    assert score(session, "test_set").loss == pytest.approx(reference()[1], rel=1e-5)
    (epoch,) = trainer.epochs()
    assert (trainer.progress.iteration, epoch.samples) == (1, training.count)
    assert epoch.train_loss == pytest.approx(reference()[0], rel=1e-5)
    for name, after in weights_of(session).items():
        gradient, direction = before[name] - after, random.normal(size=after.shape)
        up, down = (reference({name: before[name] + h * direction})[0] for h in (1e-6, -1e-6))
        allowed = 2e-4 * np.linalg.norm(gradient) + 2e-6 * gradient.size**0.5
        assert np.sum(gradient * direction) == pytest.approx((up - down) / 2e-6, abs=allowed), name
    return session


@pytest.mark.parametrize("unscored_share", [0, 0.7])
def test_a_language_model_takes_the_mean_over_scored_tokens(
    engine, model_of, dataset_of, random, unscored_share
):
    texts, targets = random_texts(random, LENGTHS), random_texts(random, LENGTHS)
    for target in targets:
        target[: round(unscored_share * len(target))] = UNSCORED

    def losses_of(logits_of):
        costs = [
            -log_softmax(logits_of(text))[0, target != UNSCORED, target[target != UNSCORED]]
            for text, target in zip(texts, targets, strict=True)
        ]
        return np.concatenate(costs[2:]).mean(), np.concatenate(costs).mean()

    whole = dataset_of(texts, targets=targets)
    model = model_of(LANGUAGE_MODEL)
    session = check_step(engine, model, whole.select(range(2, 7)), whole, losses_of)
    tokens, _, scored = session.model.text_capacity
    assert (tokens, scored) == (43, 14 if unscored_share else 43)
    assert session.passes["test_set"].loader.batch_count() == 2
    result = score(session, "test_set")
    assert result.metrics.keys() == {"perplexity", "accuracy"} and result.classes is None
    assert result.metrics["perplexity"] == pytest.approx(np.exp(result.loss))


CLASSES = np.array([0, 2, 2, 1, 2, 0, 2])
ONE_HOT = np.eye(3)[CLASSES]


def cross_entropy(logits, label):
    return -np.sum(label * log_softmax(logits))


def binary_cross_entropy(logits, label):
    return -np.mean(label * np.log(sigmoid(logits)) + (1 - label) * np.log(sigmoid(-logits)))


HEADS = {
    "class numbers": ("softmax", {}, CLASSES, cross_entropy),
    "one-hot": ("softmax", {}, ONE_HOT, cross_entropy),
    "token mean": ("softmax", {"loss_reduction": "token_mean"}, CLASSES, cross_entropy),
    "smoothed and weighted": (
        "softmax",
        {"label_smoothing": 0.3, "class_weight": "balanced"},
        CLASSES,
        lambda logits, label: cross_entropy(logits, 0.7 * label + 0.1),
    ),
    "sigmoid": ("sigmoid", {}, ONE_HOT, binary_cross_entropy),
    "mse": ("none", {"loss": "mse"}, ONE_HOT, lambda y, label: np.mean((y - label) ** 2)),
}


@pytest.mark.parametrize("case", HEADS)
def test_a_label_for_each_text_takes_the_mean_over_texts(
    engine, model_of, dataset_of, random, case
):
    activation, keys, labels, cost = HEADS[case]
    after_pooling = [
        dense("wide", 6, flatten=True),
        {"name": "gain", "type": "weight", "dim": "1:1:6"},
        {"type": "multiply", "input_layers": ["wide", "gain"]},
        {"type": "layer_normalization", "axis": 3},
        dense("head", 3, activation=activation),
    ]
    model = model_of([*body(), POOLING, *after_pooling], **keys)
    texts = random_texts(random, LENGTHS)
    # Of the five texts of training, three have the last class.
    weights = np.array([5 / 3, 5 / 3, 5 / 9])[CLASSES] if "class_weight" in keys else np.ones(7)

    def losses_of(logits_of):
        costs = np.array([cost(logits_of(text), y) for text, y in zip(texts, ONE_HOT, strict=True)])
        return (weights * costs)[2:].mean(), costs.mean()

    whole = dataset_of(texts, labels)
    training = whole.select(range(2, 7))
    check_step(engine, model, training, whole, losses_of, lambda s: balance_classes(s, training))


UNIT_LENGTH = [  # it is not finite for a row of zeros
    {"name": "squares", "type": "pow", "exponent": 2},
    {"name": "total", "type": "reduce_sum", "axis": 3},
    {"name": "length", "type": "sqrt"},
    {"type": "divide", "input_layers": ["pool", "length"]},
]


@pytest.mark.parametrize(
    ("labels", "after_pooling"), [(CLASSES, []), (ONE_HOT, []), (CLASSES, UNIT_LENGTH)]
)
def test_empty_slots_change_no_update(
    engine, model_of, dataset_of, random, labels, after_pooling, monkeypatch
):
    model = model_of([*body(), POOLING, *after_pooling, dense("head", 3, activation="softmax")])
    data = {"train_set": (Mode.TRAIN, dataset_of(random_texts(random, LENGTHS), labels))}
    results = []
    for capacity in (Capacity(49, 7, 49), Capacity(64, 12, 64)):
        monkeypatch.setattr(Lengths, "capacity", lambda *unused, given=capacity: given)
        session = Session(model, engine, data)
        (epoch,) = trainer_for(session).epochs()
        results.append(weights_of(session) | {"loss": epoch.train_loss})
    for name, expected in results[0].items():
        np.testing.assert_allclose(results[1][name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("types", "is_causal"),
    [("FP32-FP32", False), ("FP32-FP32", True), ("BF16-BF16", True), ("QINT8-FP32", False)],
)
def test_a_text_alone_has_the_same_bits_as_in_a_batch(
    engine, model_of, dataset_of, random, types, is_causal
):
    # With few rows, the deep product would be summed in parts, and the wide one in shallow blocks.
    layers = body(384, 24, causal_mask=is_causal, rotary_base=100)
    layers += dense("wide", 2048), dense("deep", 64), POOLING, dense("head", 3)
    model = model_of(layers, Mode.INFER, loss="none", model_tensor_type=types, batch_size=20)
    texts = random_texts(random, [3, 70, 1, *random.integers(1, LONGEST, 30)])

    def predict(texts):
        session = Session(model, engine, {"samples": (Mode.INFER, dataset_of(texts))})
        initialize_fresh(session, None, 0, print)
        outputs = []
        for batch in session.passes["samples"].batches():
            batch.run()
            outputs += list(batch.outputs[0].copy())
        return outputs, session.model.text_capacity.tokens

    together, _ = predict(texts)
    assert len(together) == len(texts)
    for number in (0, 1, 2, 32):
        (alone,), tokens = predict(texts[number : number + 1])
        assert tokens <= max(len(texts[number]), 33)
        np.testing.assert_array_equal(alone, together[number])


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([{"type": "lstm", "unit": 4}], "lstm depends on the length or combines positions"),
        ([{"type": "flatten"}], "flatten depends on the length"),
        ([{"type": "reduce_mean", "axis": 2}], "reduce_mean depends on the length"),
        ([POOLING, {"type": "batch_normalization"}], "would learn from a batch's unused places"),
        ([POOLING, {"type": "add", "input_layers": ["norm", "pool"]}], "only some of its inputs"),
        ([], "a loss for each token must be the mean cross entropy"),
    ],
)
def test_layers_that_would_mix_texts_are_refused(model_of, layers, cause):
    model = model_of([*body(), *layers, dense("head", 3)], loss="mse")
    with pytest.raises(InputError, match=cause):
        model.for_texts(Capacity(LONGEST, 4, LONGEST))
