import numpy as np
import pytest

from nntcli.ops.dtypes import BFLOAT16, DType, Kind


def test_every_bfloat16_survives_decoding_and_encoding():
    bits = np.arange(2**16).astype(np.uint16)
    numbers = BFLOAT16.decode(bits)
    is_nan = np.isnan(numbers)
    assert (BFLOAT16.encode(numbers)[~is_nan] == bits[~is_nan]).all()
    assert np.isnan(BFLOAT16.decode(BFLOAT16.encode(numbers[is_nan]))).all()


def test_bfloat16_rounds_to_nearest_and_ties_to_even():
    numbers = np.array([257, 259, 257.01, 258.99, -257, 3.4e38])
    assert list(BFLOAT16.decode(BFLOAT16.encode(numbers))) == [256, 260, 258, 258, -256, np.inf]


def test_a_type_without_conversions_is_not_taken_for_integers():
    float8 = DType("float8", Kind.FLOAT, 1, "u1")
    for convert in (float8.encode, float8.decode):
        with pytest.raises(TypeError, match="NumPy has no float8"):
            convert(np.zeros(3, np.uint8))
