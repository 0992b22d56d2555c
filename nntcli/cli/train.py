"""`nntcli train`: runs the epochs, and reports on the weights that the run ends with."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from nntcli.api.runs import start_training
from nntcli.cli.display.json_report import Rows
from nntcli.cli.output import Output
from nntcli.cli.reports.loss_curve import LossCurve, coloured
from nntcli.cli.reports.profile import check_trace, report_profile
from nntcli.cli.reports.progress import RunProgress
from nntcli.cli.reports.scores import enforce, report_texts, score_fields
from nntcli.cli.request import Request
from nntcli.cli.signals import Stopped, signals_noted
from nntcli.graph.lowering import Mode
from nntcli.system import peak_resident_bytes
from nntcli.training.metrics import Requirement
from nntcli.training.scoring import Score, score_with_progress
from nntcli.training.session import Session
from nntcli.training.start import TrainOptions
from nntcli.training.trainer import Trainer
from nntcli.wording import size_text


def run(
    request: Request,
    weights: Path | None,
    fresh: Sequence[str],
    resume: bool,
    save: Path | None,
    no_save: bool,
    no_shuffle: bool,
    log: Path | None,
    required: Sequence[str],
    profile: bool,
    trace: Path | None,
) -> None:
    model, output = request.load_model(Mode.TRAIN, fresh=",".join(fresh) or None), request.output
    spec, target = model.spec, save or model.spec.save_path
    check_trace(trace, spec, *filter(None, (target, spec.model.save_best_path, log)))
    resumes = resume or (spec.model.continue_train and not weights)
    options = TrainOptions(
        seed=request.seed,
        shuffle=not no_shuffle,
        weights=weights,
        save_path=None if no_save else target,
        save_best_path=None if no_save else spec.model.save_best_path,
        resume_from=target if resumes else None,
        log_path=log,
    )
    with ExitStack() as stack:
        signals: list[int] = []
        is_timed = profile or bool(trace)
        session, trainer, _, requirements = start_training(
            model, options, request.listener, stack, lambda: bool(signals), required, is_timed
        )
        report_texts(output, session.datasets)
        with signals_noted(signals):
            _train(output, session, trainer)
        saved = trainer.checkpointer.last if options.save_path else None
        output.report["saved"] = str(target) if saved else None
        if signals:
            kept = f"{saved} has the run {trainer.progress.position}; --resume goes on."
            raise Stopped(signals[0], kept if saved else "Nothing was saved.")
        if is_timed:
            report_profile(output, session.engine, session.passes["train_set"], trace)
        _report_result(output, session, trainer, requirements)
    output.finish()


def _train(output: Output, session: Session, trainer: Trainer) -> None:
    reports, curve = Rows(), LossCurve()
    output.report["epochs"] = reports
    with RunProgress(output, session, trainer.progress) as progress:
        for epoch in trainer.epochs(progress.advance, progress.validating):
            curve.add(epoch)
            if output.as_json:
                reports.append(epoch.fields())
            progress.finish_epoch(epoch, is_best=epoch.number == trainer.progress.best_epoch)
    shows_curve = trainer.is_finished and not (output.as_json or output.is_quiet)
    if shows_curve and (lines := curve.lines(output.width)):
        output.lines(map(coloured, ["", *lines, ""]))


def _report_result(
    output: Output, session: Session, trainer: Trainer, requirements: Sequence[Requirement]
) -> None:
    """Scores the weights that `infer` will load."""
    last_epoch, result = trainer.progress.epoch, trainer.load_result()
    is_early = trainer.is_out_of_patience and last_epoch < session.model.spec.model.epochs
    if is_early:
        output.line(f"Stopped early at epoch {last_epoch}: none improved on epoch {result.epoch}.")
    scores = {"train_set": Score(result.train_loss, 0, {}, None)}
    scored = session.model.spec.scored_sets
    needed = {*scored[-1:], *(requirement.metric.set for requirement in requirements)}
    for name in scored:
        if name in needed:
            scores[name] = score_with_progress(session, name, output.progress)
            short_name = name.removesuffix("_set")
            output.report[short_name] = scores[name].fields()
            output.fields([[short_name], *score_fields(scores[name])])
    peak = peak_resident_bytes()
    whose = f" of epoch {result.epoch}, the best," if trainer.progress.best_epoch else ""
    ending = f"The weights{whose} are in {result.path}" if result.path else "Nothing was saved"
    separator = " " if output.is_plain else "\n"
    output.line(f"{ending}.{separator}Peak memory: {size_text(peak)}.")
    output.report |= {
        "weights": str(result.path) if result.path else None,
        "weights_epoch": result.epoch,
        "stopped_early": is_early,
        "peak_rss_bytes": peak,
    }
    enforce(output, requirements, lambda metric: metric.of(scores[metric.set]))
