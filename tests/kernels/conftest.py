import pytest

from nntcli import system
from nntcli.runtime.engine import Engine
from tests.kernels.bench import ALL_KERNELS, Bench


@pytest.fixture(scope="session", params=system.cpu_families())
def family_engine(request):
    """Kernels are tested at every vector width that this CPU can run."""
    with Engine(threads=3) as engine:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NNTCLI_CPU", request.param)
            engine.load(ALL_KERNELS)
        yield engine


@pytest.fixture
def bench(family_engine, random):
    return Bench(family_engine, random)
