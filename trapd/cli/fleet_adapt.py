"""`trapd fleet adapt` and `trapd fleet evaluate`"""

import json
import time
from dataclasses import asdict
from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, JsonOption, OfficeConfigOption
from trapd.cli.output import print_error
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_office_config
from trapd.i18n import Translator, format_count
from trapd.office.fleet.evaluation_text import HOLDOUT_NAMES, describe_verdict, format_score
from trapd.office.fleet.learning import Baseline, FleetLearner
from trapd.office.fleet.model_store import ModelRecord

PROGRESS_STEP = 1024
_MODEL_HELP = 'An id, a bundle\'s directory or zip file, or "starter".'
_IN_USE = "the one that most stations run"
FastOption = Annotated[bool, typer.Option("--fast", help='Compare as with [model] mode = "fast".')]


def adapt_fleet(
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    parent: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="MODEL", help=f"The model to refit. {_MODEL_HELP}", show_default=_IN_USE
        ),
    ] = None,
    fast: FastOption = False,
    is_json: JsonOption = False,
) -> None:
    learner = FleetLearner(load_office_config(config_path).office.state_dir, fast, _print_progress)
    baseline = learner.select_baseline(parent, time.time())
    _print_record(learner.refit_model(baseline.bundle, time.time()), baseline, is_json)


def evaluate_model(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to compare it with.", show_default=_IN_USE)
    ] = None,
    fast: FastOption = False,
    is_json: JsonOption = False,
) -> None:
    learner = FleetLearner(load_office_config(config_path).office.state_dir, fast, _print_progress)
    baseline = learner.select_baseline(against, time.time())
    _print_record(learner.evaluate_model(model, baseline.bundle, time.time()), baseline, is_json)


def _print_progress(done_count: int, total_count: int) -> None:
    if total_count > PROGRESS_STEP and done_count % PROGRESS_STEP == 0:
        print_error(f"Embedding the crops that are not cached: {done_count} of {total_count}")


def _print_record(record: ModelRecord, baseline: Baseline, is_json: bool) -> None:
    if is_json:
        print(json.dumps(_serialize_record(record), indent=2))
        return
    print(f"Candidate: {record.id}")
    if record.review_count and record.station_count:
        reviews = format_count(record.review_count, "review")
        print(f"Fitted to: {reviews} from {format_count(record.station_count, 'station')}")
    print(f"Baseline:  {baseline.bundle.id}, in use at {format_count(baseline.station_count, 'station')}\n")
    table = create_table([""], ["Reviews", "Errors, baseline", "candidate", "Pest F1, baseline", "candidate"])
    for evaluation in record.evaluations:
        scores = (evaluation.baseline, evaluation.candidate)
        table.add_row(
            HOLDOUT_NAMES[evaluation.holdout],
            str(evaluation.review_count),
            *(str(score.error_count) for score in scores),
            *(format_score(score.pest_f1) for score in scores),
        )
    print_table(table)
    print(f"\n{describe_verdict(record, Translator())}")
    if record.is_recommended:
        print(f"Send it to the stations with `trapd fleet deploy {record.id}`.")


def _serialize_record(record: ModelRecord) -> dict[str, object]:
    return {
        "model": record.id,
        "baseline": record.baseline_id,
        "reviews": record.review_count,
        "stations": record.station_count,
        "recommended": record.is_recommended,
        "evaluations": list(map(asdict, record.evaluations)),
    }
