from pathlib import Path

import pytest

from tests.config.messages import CONV, POOL
from tests.harness import dense, model_text, source


@pytest.fixture
def backbone(folder):
    """Writes base.yaml, which BASE names, into an empty current folder."""
    layers = [source("1:8:8", "image"), CONV, POOL | {"flatten": True}, dense("fc", 5)]
    Path("base.yaml").write_text(model_text(layers))
