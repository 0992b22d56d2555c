"""nntcli eval"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from nntcli.cli.gate import enforce
from nntcli.cli.request import Request, saved_weights
from nntcli.cli.scores import report_classes, score_text
from nntcli.data.preparation import Preparation
from nntcli.data.sets import open_sets
from nntcli.errors import InputError
from nntcli.formats.weight_files import read_preparation
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.system import peak_resident_bytes
from nntcli.training.metrics import Metrics, class_name
from nntcli.training.scoring import score
from nntcli.training.session import Session


def run(request: Request, weights: Path | None, required: Sequence[str]) -> None:
    model, output = request.load_model(Mode.EVALUATE), request.output
    if not (scored := model.spec.scored_sets):
        hint = "Add a test_set section with a 'path', or use --set test_set.path=FILE."
        raise InputError(model.spec.path, "there is no test or validation set", hint)
    weights = saved_weights(model, weights, output.notice)
    saved = read_preparation(weights) if weights else None
    requirements = list(map(Metrics(model, saved or Preparation(), scored).requirement, required))
    names = list(dict.fromkeys([scored[-1], *(each.metric.set for each in requirements)]))
    with ExitStack() as stack:
        sets = open_sets(
            model.spec, model.ports, names, saved, request.seed, request.listener, stack
        )
        engine = stack.enter_context(Engine(model.threads, output.notice))
        data = {name: (Mode.EVALUATE, sets.by_name[name]) for name in names}
        session = Session(model, engine, data, weights)
        scores = {name: score(session, name) for name in names}
    for name, result in scores.items():
        output.line(f"{name}  {score_text(result)}  {result.samples:,} samples")
    main = scores[names[0]]
    output.report |= {"set": names[0], "weights": weights and str(weights), **main.fields()}
    if main.classes:
        report_classes(output, main.classes, partial(class_name, sets.preparation))
    output.report["peak_rss_bytes"] = peak_resident_bytes()
    enforce(output, requirements, lambda metric: metric.of(scores[metric.set]))
    output.finish()
