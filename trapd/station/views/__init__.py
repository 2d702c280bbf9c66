"""The station's web UI: the shared views, and its own pages for nights, sweeps and the model."""

from dataclasses import replace

from flask import Flask

from trapd.i18n import gettext_noop
from trapd.station.views import model_views, night_views, sweep_views
from trapd.station.views.context import CONTEXT_EXTENSION, StationContext
from trapd.station.views.review_backend import StationReviewBackend
from trapd.web import review_views, season_views
from trapd.web.app import create_app, install_taxonomy
from trapd.web.auth import SharedPasswordAuthenticator
from trapd.web.context import SITE_EXTENSION, NavigationItem, Site

__all__ = ["StationContext", "create_station_app"]
_NAVIGATION = (
    NavigationItem("night.show_tonight", gettext_noop("Tonight")),
    NavigationItem("season.show_season", gettext_noop("Season")),
    NavigationItem("review.redirect_to_latest_review", gettext_noop("Review")),
    NavigationItem("model.show_model", gettext_noop("Model")),
)


def create_station_app(context: StationContext, password: str | None) -> Flask:
    backend = StationReviewBackend(
        context.station_id,
        context.result_queries,
        context.review_queries,
        context.review_service,
        context.crop_provider,
    )
    site = Site(
        name=context.station_id,
        zone=context.schedule.zone,
        season=context.schedule.season,
        get_backend=lambda: backend,
        navigation=_NAVIGATION,
        night_endpoint="night.show_night",
    )
    app = create_app(site, SharedPasswordAuthenticator(password))
    app.extensions[CONTEXT_EXTENSION] = context
    install_taxonomy(app, lambda: context.result_queries.get_taxonomy(context.get_model()))

    @app.before_request
    def refresh_season() -> None:
        # The office may change it while the daemon runs.
        app.extensions[SITE_EXTENSION] = replace(site, season=context.schedule.season)

    for views in (review_views, season_views, night_views, sweep_views, model_views):
        app.register_blueprint(views.blueprint)
    return app
