"""Commands and Python calls on texts of different lengths."""

import csv
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import nntcli
from nntcli.api.runs import load_model, start_training
from nntcli.config.overrides import parse_override
from nntcli.data.listener import Listener
from nntcli.graph.lowering import Mode
from nntcli.training.start import TrainOptions
from tests.harness import dense, model_text, report, source, write_columns
from tests.harness import nntcli as run
from tests.tiny_tokenizer import VOCABULARY_SIZE, write_encoder_tokenizer, write_tokenizer

POOLING = {"name": "pool", "type": "sequence_pooling", "pooling": "mean"}
CLASSIFIER = [POOLING, dense("head", 2, activation="softmax")]
LANGUAGE_HEAD = [dense("head", VOCABULARY_SIZE, activation="softmax")]
WORDS = {"low": ["a", "abba", "cab"], "high": ["z", "xyzzy", "yz"]}


def write_model(end, data=None, **keys):
    layers = [
        source("1:1:160"),
        {"name": "embed", "type": "embedding", "in_dim": VOCABULARY_SIZE, "out_dim": 16},
        {"type": "multi_head_attention", "num_heads": 2, "rotary_base": 100, "causal_mask": True},
        *end,
    ]
    is_pooled = POOLING in end
    (write_encoder_tokenizer if is_pooled else write_tokenizer)(Path("tokenizer"))
    keys = {"tokenizer": "tokenizer", "loss": "cross", "batch_size": 4, "epochs": 3, **keys}
    sets = {"train_set": {"path": data}, "test_set": {"path": data}} if data else {}
    optimizer = {"type": "adam", "learning_rate": 0.03}
    Path("model.yaml").write_text(model_text(layers, model=keys, optimizer=optimizer, **sets))


@pytest.fixture
def samples(folder, random):
    labels = [["low", "high"][number % 2] for number in range(40)]
    texts = [" ".join(random.choice(WORDS[label], random.integers(1, 12))) for label in labels]
    write_columns("texts.csv", {"id": range(100, 140), "text": texts, "label": labels})
    chats = [{"prompt": text, "completion": y} for text, y in zip(texts, labels, strict=True)]
    Path("chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    return texts, labels, chats


def test_a_classifier_is_planned_trained_and_predicts_in_the_order_of_the_file(samples):
    texts, labels, _ = samples
    write_model(CLASSIFIER, "texts.csv", validation_split=0.2)
    plan, trained = report("plan", "--show-memory"), report("train", "--profile")
    assert 4 * min(map(len, texts)) < plan["batch_tokens"] < 160
    assert (trained["test"]["accuracy"], trained["test"]["samples"]) == (1, 40)
    assert trained["peak_rss_bytes"] <= plan["predicted_peak_bytes"] + 2**21

    run("infer", "--input", "texts.csv", "--output", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["id"], row["label"]) for row in rows] == [
        (str(100 + number), label) for number, label in enumerate(labels)
    ]
    with nntcli.Network("model.yaml", "model.safetensors") as network:
        together = network.predict(texts)
        for number in (0, 7, 39):
            np.testing.assert_array_equal(network.predict(texts[number])[0], together[number])
        column = f"probability_{network.classes[0]}"
        np.testing.assert_array_equal(together[:, 0, 0, 0], np.float32([r[column] for r in rows]))
        assert network.evaluate(texts[:5], labels[:5]).fields()["accuracy"] == 1


def test_without_its_data_a_model_is_planned_and_compiled_for_the_longest_texts(samples):
    write_model(LANGUAGE_HEAD, "missing.jsonl")
    assert report("plan")["batch_tokens"] == 4 * 160
    assert "attend_derivative" in " ".join(report("compile")["kernels"])


def test_outputs_for_each_token_are_padded_with_zeros(samples):
    write_model(CLASSIFIER, "texts.csv", epochs=1)
    run("train")
    Path("lines.txt").write_text("zzzzz\nz\n")
    run("infer", "--input", "lines.txt", "--layer", "embed", "--output", "rows.npy")
    long, short = np.load("rows.npy")[:, 0]
    assert long.shape == (7, 16) and not short[3:].any()
    np.testing.assert_array_equal(short[:3], long[[0, 1, 6]])


def test_a_language_model_has_a_perplexity_and_predicts_the_next_token(samples):
    write_model(LANGUAGE_HEAD, "chats.jsonl", validation_split=0.2, monitor="perplexity")
    test = report("train", "--require", "test_perplexity<5")["test"]
    assert test.keys() == {"loss", "perplexity", "accuracy", "samples"}
    scored = report("eval", "--require", "perplexity<1", status=3)
    assert scored["perplexity"] == pytest.approx(np.exp(test["loss"]), rel=1e-5)
    assert scored["texts"] == {"test_set": {"cut": 0, "left_out": 0}}
    assert "classes" not in scored and scored["samples"] == 40

    run("infer", "--input", "chats.jsonl", "--output", "next.npy")
    predicted = np.load("next.npy")
    assert predicted.shape == (40, 1, 1, VOCABULARY_SIZE)
    with nntcli.Network("model.yaml", "model.safetensors") as network:
        np.testing.assert_array_equal(network.predict(samples[2][3:4])[0], predicted[3])
        list(generation := network.generate(samples[0][3], 1, temperature=0))
        assert generation.tokens == [predicted[3].argmax()]


@pytest.mark.parametrize(
    ("end", "data"), [(CLASSIFIER, "texts.csv"), (LANGUAGE_HEAD, "chats.jsonl")]
)
def test_neither_stopping_within_epochs_nor_swapping_changes_a_bit(samples, end, data):
    write_model([{"type": "dropout", "dropout_rate": 0.1}, *end], data, epochs=2)
    schedule = "}\nlearningratescheduler: {type: linear, max_learning_rate: 0.03}"
    text = Path("model.yaml").read_text()
    Path("model.yaml").write_text(text.replace(', "learning_rate": 0.03}', schedule))

    def train(path, most_steps, *settings):
        steps = []
        model = load_model(Path("model.yaml"), map(parse_override, settings), Mode.TRAIN, 2, print)
        options = TrainOptions(save_path=Path(path), resume_from=Path(path))
        with ExitStack() as stack:
            session, trainer, *_ = start_training(
                model, options, Listener(), stack, lambda: len(steps) >= most_steps
            )
            list(trainer.epochs(lambda *progress: steps.append(progress)))
            if not trainer.is_finished:
                return None
            assert session.array(model.optimizer.run_steps) == trainer.progress.iteration
            return trainer.progress, session.checkpoint(with_state=False).arrays()

    progress, weights = train("whole.safetensors", 1000, "model.fsu=true")
    while not (result := train("parts.safetensors", 7)):
        continue
    assert result[0] == progress
    for name, expected in weights.items():
        np.testing.assert_array_equal(result[1][name], expected)


def test_a_network_trains_on_lists_of_strings(samples):
    texts, labels, chats = samples
    write_model(CLASSIFIER)
    with nntcli.Network("model.yaml") as network:
        epochs = network.fit(texts, labels, validation=(texts[:9], labels[:9]))
        assert (epochs[-1].valid.accuracy, epochs[-1].valid.samples) == (1, 9)
        best = network.predict(np.array(["abba cab", "xyzzy"])).argmax(-1).ravel()
        assert [network.classes[number] for number in best] == ["low", "high"]
        with pytest.raises(nntcli.InputError, match="40 texts, but not as many labels"):
            network.fit(texts, labels[1:])
        with pytest.raises(nntcli.InputError, match=r"line 2.*no text"):
            network.predict(["a", b"b"])

    write_model([POOLING, dense("head", 1)], loss="mse", epochs=8)
    shares = np.array([label == "high" for label in labels]) * 2.5
    with nntcli.Network("model.yaml") as network:
        network.fit(texts, shares)
        mae = abs(network.predict(texts).ravel() - shares).mean()
        assert mae < 0.5 and network.evaluate(texts, shares).metrics["mae"] == pytest.approx(mae)

    write_model(LANGUAGE_HEAD)
    with nntcli.Network("model.yaml") as network:
        before = network.evaluate(chats).metrics["perplexity"]
        assert network.fit(chats, validation=chats)[-1].valid.metrics["perplexity"] < before / 10


def test_only_pooled_features_are_cached(samples):
    texts, labels, chats = samples
    keys = {"freeze_before": "head", "batch_size": 40}
    results = []
    for cache_features in (False, True):
        write_model(CLASSIFIER, cache_features=cache_features, **keys)
        with nntcli.Network("model.yaml") as network:
            results.append([epoch.train_loss for epoch in network.fit(texts, labels)])
    assert results[1] == pytest.approx(results[0], rel=1e-5)
    write_model(LANGUAGE_HEAD, cache_features=True, **keys)
    with nntcli.Network("model.yaml") as network, pytest.raises(nntcli.InputError, match="pooling"):
        network.fit(chats)
