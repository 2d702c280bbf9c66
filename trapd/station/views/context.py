"""The dependencies of the station's pages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from flask import current_app

from trapd.bundles.registry import ModelRegistry
from trapd.core.records import ModelMetadata
from trapd.core.schedule import Schedule
from trapd.station.health import HealthMonitor
from trapd.station.model_adaptation import ModelAdapter
from trapd.station.recount import Recounter
from trapd.station.results.queries import ResultQueries
from trapd.station.results.writer import DurableWriter
from trapd.station.review.crops import CropProvider
from trapd.station.review.labels import LabelService
from trapd.station.review.queries import ReviewQueries
from trapd.station.review.service import ReviewService
from trapd.station.scheduler import SweepProgress
from trapd.web.jobs import JobRunner

CONTEXT_EXTENSION = "trapd_station"


@dataclass(frozen=True, kw_only=True)
class StationContext:
    """The dependencies of the station's pages."""

    station_id: str
    schedule: Schedule
    result_queries: ResultQueries
    review_queries: ReviewQueries
    review_service: ReviewService
    label_service: LabelService
    crop_provider: CropProvider
    writer: DurableWriter
    health_monitor: HealthMonitor
    model_registry: ModelRegistry
    model_adapter: ModelAdapter
    recounter: Recounter
    get_model: Callable[[], ModelMetadata]
    get_time_s: Callable[[], float]
    get_progress: Callable[[], SweepProgress | None]
    is_broker_connected: Callable[[], bool]
    # Whether images arrive in a directory, and so on no schedule.
    is_directory: bool = False
    job_runner: JobRunner = field(default_factory=JobRunner)


def get_station_context() -> StationContext:
    return cast(StationContext, current_app.extensions[CONTEXT_EXTENSION])
