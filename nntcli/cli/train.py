"""nntcli train"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nntcli.cli.evaluate import score_fields, score_text
from nntcli.cli.output import Rows
from nntcli.cli.profile import check_trace, report_profile
from nntcli.cli.progress import live_progress
from nntcli.cli.request import Request
from nntcli.data.sets import open_sets
from nntcli.errors import InputError, size_text
from nntcli.formats.weight_files import check_target, read_preparation
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.system import peak_resident_bytes
from nntcli.training.scoring import score
from nntcli.training.session import Session
from nntcli.training.trainer import Epoch, Trainer, TrainOptions


def run(
    request: Request,
    weights: Path | None,
    resume: bool,
    save: Path | None,
    no_save: bool,
    no_shuffle: bool,
    profile: bool,
    trace: Path | None,
) -> None:
    model, output = request.load_model(Mode.TRAIN), request.output
    spec, target = model.spec, save or model.spec.save_path
    if "train_set" not in spec.data:
        hint = "Add a train_set section with a 'path', or use --set train_set.path=FILE."
        raise InputError(spec.path, "there is no training data", hint)
    best = spec.model.save_best_path if "valid_set" in spec.scored_sets else None
    for path in () if no_save else filter(None, (target, best)):
        check_target(path, [*spec.data_paths, *([target] if path is best else [])])
    check_trace(trace, spec, target)
    options = TrainOptions(
        seed=request.seed,
        shuffle=not no_shuffle,
        weights=weights,
        save_path=None if no_save else target,
        save_best_path=None if no_save else best,
        resume_from=target if resume or (spec.model.continue_train and not weights) else None,
    )

    with ExitStack() as stack:
        resumed = options.resume_from if options.resume_from and target.exists() else None
        saved = read_preparation(resumed) if resumed else None
        names = ["train_set", *spec.scored_sets]
        sets = open_sets(spec, model.ports, names, saved, request.seed, request.listener, stack)
        data = {
            name: (Mode.TRAIN if name == "train_set" else Mode.EVALUATE, dataset)
            for name, dataset in sets.by_name.items()
        }
        options = replace(options, preparation=sets.preparation)
        engine = stack.enter_context(Engine(model.threads, output.notice, profile or bool(trace)))
        session = Session(model, engine, data)
        trainer = Trainer(session, options, output.notice)
        _train(request, session, trainer)
        if engine.is_timed:
            report_profile(output, session.passes["train_set"], trace)
        if "test_set" in data:
            test = score(session, "test_set")
            output.report["test"] = score_fields(test)
            output.line(f"test  {score_text(test)}")
    peak = peak_resident_bytes()
    ending = "Nothing was saved" if no_save else f"The weights are in {target}"
    output.line(f"{ending}. Peak memory: {size_text(peak)}.")
    output.finish(peak_rss_bytes=peak, saved=None if no_save else str(target))


def _train(request: Request, session: Session, trainer: Trainer) -> None:
    epochs, samples = session.model.spec.model.epochs, session.passes["train_set"].samples
    reports = request.output.report["epochs"] = Rows()
    with live_progress(request.output, epochs, trainer.progress.epoch, samples) as advance:
        for epoch in trainer.epochs(advance):
            if request.output.as_json:
                reports.append(_epoch_fields(epoch))
            valid = f"  valid {score_text(epoch.valid)}" if epoch.valid else ""
            request.output.line(
                f"epoch {epoch.number:{len(str(epochs))}}/{epochs}  loss {epoch.train_loss:.4f}"
                f"{valid}  {epoch.seconds:.1f} s  {samples / epoch.seconds:,.0f} samples/s"
            )


def _epoch_fields(epoch: Epoch) -> dict[str, Any]:
    valid = score_fields(epoch.valid) if epoch.valid else {}
    fields = {"epoch": epoch.number, "train_loss": epoch.train_loss, "seconds": epoch.seconds}
    return fields | {f"valid_{key}": value for key, value in valid.items()}
