"""Under a budget, a lookup reads only the rows that it needs of a table that is in a file."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from nntcli.graph.lowering import Mode
from nntcli.ops import packing
from nntcli.training.footprint import measures_of
from nntcli.training.planning import Planning, PlanOptions, usual_jobs
from tests.harness import model_text, source
from tests.marks import sweep
from tests.memory.runs import BATCH, SAMPLES, predictions, with_data

ENTRIES, WIDTH, TOKENS = 20_000, 32, 3
TABLE = {"name": "table", "type": "embedding", "in_dim": ENTRIES, "out_dim": WIDTH}
CASES = [("FP32-FP32", 0), ("QINT8-FP32", 0), ("FP32-FP32", 2**17), ("BF16-BF16", 0)]


@pytest.mark.parametrize(("types", "slice_values"), sweep(CASES, quick=3))
def test_a_lookup_reads_little_of_its_table(squeezed, random, monkeypatch, types, slice_values):
    monkeypatch.setattr(packing, "CHUNK_VALUES", 2**18)
    save_file({"table:Embedding": random.random((ENTRIES, WIDTH), np.float32)}, "w.safetensors")
    tokens = random.integers(0, ENTRIES, (SAMPLES, TOKENS))
    tokens[0] = 0, ENTRIES - 1, 0
    np.savez("tokens.npz", x=tokens, y=np.zeros((SAMPLES, TOKENS, WIDTH), np.float32))
    settings = f"model.model_tensor_type={types}", f"train_set.path={Path('tokens.npz').absolute()}"
    model = with_data(model_text([source(TOKENS), TABLE]), *settings, mode=Mode.INFER)

    run = Planning(usual_jobs(model, BATCH)).plan_with(PlanOptions(BATCH, 0, slice_values)).run
    scales_bytes = 4 * ENTRIES
    assert measures_of(run).read_bytes["weights"] < ENTRIES * WIDTH // 10 + scales_bytes
    options = {"weights": Path("w.safetensors"), "slice_values": slice_values}
    plain, swapping = (
        predictions(squeezed(model, {"samples": Mode.INFER}, share, **options))
        for share in (None, 0)
    )
    assert swapping.tobytes() == plain.tobytes()
