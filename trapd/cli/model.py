"""The `trapd model` commands that change a station's model or counts. They work while the daemon runs."""

import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from trapd.adaptation.errors import ModelRejectedError
from trapd.bundles.bundle import open_bundle
from trapd.cli.options import DATE_FORMATS, DATE_METAVAR, DEFAULT_CONFIG_PATH, ConfigOption
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_config
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.station.db.database import open_database
from trapd.station.model_adaptation import ModelAdapter, describe_adaptation
from trapd.station.model_gate import install_candidate
from trapd.station.model_manager import create_registry, install_bundle
from trapd.station.recount import Recounter
from trapd.station.results.offline import submit_review
from trapd.station.review.crops import CropProvider
from trapd.station.review.queries import ReviewQueries


def adapt_model(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    config = load_config(config_path)
    adapter = ModelAdapter(
        create_registry(config), open_database(config.station.state_dir), config.model.is_fast
    )
    result = adapter.adapt_model()
    table = create_table(["Label"], ["Insects", "Correct before", "Correct after"])
    for label, score in result.validation.label_scores.items():
        table.add_row(label, str(score.support), str(score.correct_before), str(score.correct_after))
    print_table(table)
    print(describe_adaptation(result, Translator()))


def recount_nights(
    first_night: Annotated[
        datetime,
        typer.Option(
            "--from", formats=DATE_FORMATS, metavar=DATE_METAVAR, help="The first night to recount."
        ),
    ],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    config = load_config(config_path)
    database = open_database(config.station.state_dir)
    registry = create_registry(config)
    model = registry.open_active_bundle().metadata
    review_queries = ReviewQueries(database, config.plate.kind, lambda: model)
    crop_provider = CropProvider(database, config.camera.geometry)
    recounter = Recounter(registry, database, review_queries, crop_provider, config.model.is_fast)
    for message in recounter.recount_nights(
        first_night.date(), partial(submit_review, config, model), time.time
    ):
        print(message(Translator()), flush=True)


def install_model(
    bundle_path: Annotated[
        Path, typer.Argument(metavar="BUNDLE", help="The bundle's directory, or a zip file of it.")
    ],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    force: Annotated[
        bool,
        typer.Option("--force", help="Skip the comparison with the active model, but not the self-test."),
    ] = False,
) -> None:
    config = load_config(config_path)
    if force:
        bundle = install_bundle(create_registry(config), bundle_path)
    else:
        try:
            installation = install_candidate(config, bundle_path)
        except ModelRejectedError as error:
            if error.code == "invalid":
                raise
            raise TrapdError(f"{error} Nothing was changed. To install it regardless, add --force.") from None
        print(installation.summary)
        bundle = installation.bundle
    print(f"{bundle.id} counts from the next sweep on.")


def roll_back_model(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    bundle = create_registry(load_config(config_path)).roll_back()
    print(f"{bundle.id} counts from the next sweep on.")


def show_history(config_path: ConfigOption = DEFAULT_CONFIG_PATH) -> None:
    table = create_table(["Status", "Model", "Directory"], show_header=False)
    for index, directory in enumerate(create_registry(load_config(config_path)).list_directories()):
        try:
            bundle = open_bundle(directory)
        except TrapdError as error:
            table.add_row("corrupt", "-", str(error))
        else:
            table.add_row("earlier" if index else "active", bundle.id, str(bundle.directory))
    print_table(table)
