"""nntcli eval"""

from contextlib import ExitStack
from pathlib import Path

from nntcli.cli.request import Request, saved_weights
from nntcli.data.dataset import open_dataset
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.system import peak_resident_bytes
from nntcli.training.scoring import Score, score
from nntcli.training.session import Session


def run(request: Request, weights: Path | None) -> None:
    model, output = request.load_model(Mode.EVALUATE), request.output
    name = next((name for name in ("test_set", "valid_set") if name in model.spec.data), None)
    if name is None:
        hint = "Add a test_set section with a 'path', or use --set test_set.path=FILE."
        raise InputError(model.spec.path, "there is no test or validation set", hint)
    weights = saved_weights(model, weights)
    with ExitStack() as stack:
        dataset = open_dataset(model.spec.data[name], model.ports, stack)
        engine = stack.enter_context(Engine(model.threads, output.notice))
        session = Session(model, engine, {name: (Mode.EVALUATE, dataset)}, weights)
        result = score(session, name)
    output.line(f"{name}  {score_text(result)}  {result.samples:,} samples")
    output.finish(set=name, **score_fields(result), peak_rss_bytes=peak_resident_bytes())


def score_fields(result: Score) -> dict[str, float]:
    return {key: value for key, value in result._asdict().items() if value is not None}


def score_text(result: Score) -> str:
    accuracy = "" if result.accuracy is None else f"  accuracy {result.accuracy:.2%}"
    return f"loss {result.loss:.4f}{accuracy}"
