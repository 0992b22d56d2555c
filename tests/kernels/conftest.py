import pytest

from nntcli import system
from tests.kernels.bench import ALL_KERNELS, Bench, RecordingEngine


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name == "test_coverage.py")


@pytest.fixture(scope="session", params=system.cpu_families())
def family_engine(request):
    """Kernels are tested at every vector width that this CPU can run."""
    with RecordingEngine(threads=3) as engine:
        yield request.param, engine


@pytest.fixture
def bench(family_engine, random, monkeypatch):
    family, engine = family_engine
    monkeypatch.setenv("NNTCLI_CPU", family)
    engine.require_kernels(ALL_KERNELS)
    return Bench(engine, random)
