"""nntcli eval"""

from contextlib import ExitStack
from pathlib import Path

from nntcli.cli.request import Request, saved_weights
from nntcli.data.sets import open_sets
from nntcli.errors import InputError
from nntcli.formats.weight_files import read_preparation
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.system import peak_resident_bytes
from nntcli.training.scoring import Score, score
from nntcli.training.session import Session


def run(request: Request, weights: Path | None) -> None:
    model, output = request.load_model(Mode.EVALUATE), request.output
    if not model.spec.scored_sets:
        hint = "Add a test_set section with a 'path', or use --set test_set.path=FILE."
        raise InputError(model.spec.path, "there is no test or validation set", hint)
    name, weights = model.spec.scored_sets[-1], saved_weights(model, weights)
    saved = read_preparation(weights) if weights else None
    with ExitStack() as stack:
        sets = open_sets(
            model.spec, model.ports, [name], saved, request.seed, request.listener, stack
        )
        engine = stack.enter_context(Engine(model.threads, output.notice))
        session = Session(model, engine, {name: (Mode.EVALUATE, sets.by_name[name])}, weights)
        result = score(session, name)
    output.line(f"{name}  {score_text(result)}  {result.samples:,} samples")
    output.finish(set=name, **score_fields(result), peak_rss_bytes=peak_resident_bytes())


def score_fields(result: Score) -> dict[str, float]:
    return {key: value for key, value in result._asdict().items() if value is not None}


def score_text(result: Score) -> str:
    accuracy = "" if result.accuracy is None else f"  accuracy {result.accuracy:.2%}"
    return f"loss {result.loss:.4f}{accuracy}"
