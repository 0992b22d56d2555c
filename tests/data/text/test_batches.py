import numpy as np
import pytest

from nntcli.data.dataset import Text
from nntcli.data.text.batches import LOOK_AHEAD, Lengths, filled, in_order

DISTRIBUTIONS = {
    "similar": lambda random, count: random.integers(60, 120, count),
    "skewed": lambda random, count: np.ceil(random.lognormal(2.5, 0.6, count)),
    "rarely long": lambda random, count: np.where(random.random(count) < 0.05, 500, 10),
}


def texts_and_capacity(lengths, batch_size, scored=None):
    statistics, texts = Lengths(), []
    for row, length in enumerate(map(int, lengths)):
        texts.append(Text(row, 0, length, length if scored is None else int(scored[row])))
        statistics.add(length, texts[-1].scored)
    return texts, statistics.capacity(batch_size)


def tokens_in(batch):
    return sum(text.length for text in batch)


@pytest.mark.parametrize("batch_size", [4, 32])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_batches_are_nearly_full_and_have_each_text_once(random, name, batch_size):
    lengths = DISTRIBUTIONS[name](random, 3000)
    scored = np.ceil(lengths * random.uniform(0.2, 0.5, 3000))
    texts, capacity = texts_and_capacity(lengths, batch_size, scored)
    batches = list(filled(texts, capacity))
    assert sorted(text for batch in batches for text in batch) == texts
    for batch in batches:
        assert tokens_in(batch) <= capacity.tokens and 0 < len(batch) <= capacity.slots
        assert sum(text.scored for text in batch) <= capacity.scored < 0.6 * capacity.tokens
    assert lengths.sum() >= 0.97 * capacity.tokens * len(batches)
    assert [text for batch in in_order(texts, capacity) for text in batch] == texts


def test_few_texts_are_read_ahead(random):
    texts, capacity = texts_and_capacity(random.integers(60, 120, 3000), 8)
    coming, done = iter(texts), 0
    for batch in filled(coming, capacity):
        assert len(texts) - coming.__length_hint__() <= done + LOOK_AHEAD
        done += len(batch)


@pytest.mark.parametrize(("count", "sizes"), [(24, [8, 8, 8]), (20, [8, 8, 4]), (17, [8, 4, 5])])
def test_equal_texts_come_in_order_and_no_last_batch_is_tiny(count, sizes):
    texts, capacity = texts_and_capacity([30] * count, 8)
    batches = list(filled(texts, capacity))
    assert list(map(len, batches)) == sizes
    assert [text for batch in batches for text in batch] == texts


@pytest.mark.parametrize("batch_size", [201, 1000])
def test_a_batch_size_of_all_texts_gives_one_batch(batch_size):
    lengths = [1] * 20 + [900] + [2] * 180
    texts, capacity = texts_and_capacity(lengths, batch_size)
    assert capacity == (1280, 201, 1280)
    assert list(filled(texts, capacity)) == list(in_order(texts, capacity)) == [texts]
