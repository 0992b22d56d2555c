import pytest

from tests.data.text.opener import Opener


@pytest.fixture
def opener(folder):
    return Opener(folder)
