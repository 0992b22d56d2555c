import pytest

from nntcli import system
from nntcli.executable.target import FAMILIES, NATIVE, native_target
from tests.kernels.bench import ALL_KERNELS, Bench, RecordingEngine

# The native kernels stand for the families of their own vector width. Those differ in their dot
# products, which test_dot_tiles.py runs.
OTHER_WIDTHS = [
    family
    for family in system.cpu_families()
    if "-" not in family and FAMILIES[family].lanes != native_target().lanes
]
NOT_IN_CI = pytest.mark.slow, pytest.mark.exhaustive  # each width takes minutes to compile
# Each target is compiled and tested in one worker. The native kernels serve the other tests too.
TARGETS = [
    pytest.param(NATIVE, marks=pytest.mark.xdist_group(NATIVE)),
    *(
        pytest.param(family, marks=[pytest.mark.xdist_group(family), *NOT_IN_CI])
        for family in OTHER_WIDTHS
    ),
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {"test_build.py": -1, "test_coverage.py": 1}
    items.sort(key=lambda item: places.get(item.path.name, 0))


@pytest.fixture(scope="session", params=TARGETS)
def target_engine(request):
    """Kernels are tested as built for this CPU, and at every vector width that it can run."""
    with RecordingEngine(threads=3) as engine:
        yield request.param, engine


@pytest.fixture
def bench(target_engine, random, monkeypatch):
    target, engine = target_engine
    if target != NATIVE:
        monkeypatch.setenv("NNTCLI_CPU", target)
    engine.require_kernels(ALL_KERNELS)
    return Bench(engine, random)
