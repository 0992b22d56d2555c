import numpy as np
import pytest

from nntcli.engine import Engine
from tests.data.reader import Reader


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def engine():
    with Engine(threads=3) as engine:
        yield engine


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def reader(folder, engine):
    return Reader(engine)
