"""`nntcli eval`: scores saved weights on the test set, or else on the validation set."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nntcli.api.runs import evaluate
from nntcli.cli.reports.scores import enforce, report_classes, report_texts, score_fields
from nntcli.cli.request import Request
from nntcli.graph.lowering import Mode
from nntcli.system import peak_resident_bytes
from nntcli.training.metrics import class_name


def run(request: Request, weights: Path | None, required: Sequence[str]) -> None:
    model, output = request.load_model(Mode.EVALUATE), request.output
    scores, weights, preparation, requirements, sets = evaluate(
        model, weights, request.seed, request.listener, required
    )
    for name, result in scores.items():
        output.fields([[name], *score_fields(result), [f"{result.samples:,} samples"]])
    name, main = next(iter(scores.items()))
    output.report |= {"set": name, "weights": str(weights) if weights else None, **main.fields()}
    report_texts(output, sets)
    if main.classes:
        report_classes(output, main.classes, partial(class_name, preparation))
    output.report["peak_rss_bytes"] = peak_resident_bytes()
    enforce(output, requirements, lambda metric: metric.of(scores[metric.set]))
    output.finish()
