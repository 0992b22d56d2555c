import numpy as np
import pytest

from nntcli.errors import InputError, RunError
from nntcli.training.sampling import Sampling

DRAWS = 3000
TOKENS = [3, 255, 256, 400, 599]  # in several blocks, and at their edges
CHANCES = np.array([0.15, 0.4, 0.05, 0.3, 0.1])


@pytest.mark.parametrize("are_probabilities", [False, True])
@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, None, CHANCES),
        (2, None, CHANCES**0.5),
        (None, 0.75, [0.15, 0.4, 0, 0.3, 0]),
        (0.5, 0.75, [0, 0.16, 0, 0.09, 0]),  # the temperature comes first
        (1e-300, None, [0, 1, 0, 0, 0]),
        (None, None, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_chances(temperature, top_p, weights, are_probabilities):
    scores = np.full(600, 0 if are_probabilities else -np.inf, np.float32)
    scores[TOKENS] = CHANCES if are_probabilities else np.log(CHANCES) + 100
    sampling, expected = Sampling(temperature, top_p), np.zeros(600)
    expected[TOKENS] = weights / np.sum(weights)
    random = sampling.random_for(0)
    drawn = [sampling.choose(scores, are_probabilities, random) for _ in range(DRAWS)]
    shares = np.bincount(drawn, minlength=600) / DRAWS
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_top_p_keeps_what_a_full_sort_would(random):
    logits = np.float32(random.normal(0, 3, 2000))
    chances = np.exp(logits) / np.exp(logits).sum()
    order = np.argsort(-chances)
    kept = order[chances[order].cumsum() - chances[order] < 0.8]
    sampling = Sampling(top_p=0.8)
    source = sampling.random_for(0)
    assert {sampling.choose(logits, False, source) for _ in range(DRAWS)} == set(kept)


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_p": 1.5}, {"top_p": np.nan}],
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(InputError, match="must be"):
        Sampling(**options)


def test_no_token_is_chosen_from_scores_that_are_not_numbers():
    sampling = Sampling()
    with pytest.raises(RunError, match="scores a token as nan"):
        sampling.choose(np.float32([1, np.nan, 2]), False, sampling.random_for(0))
