"""The office's dashboard: the shared login and review pages, and its own pages for the county."""

from collections.abc import Callable
from functools import partial
from threading import Event

from flask import Flask, render_template

from trapd.i18n import gettext_noop
from trapd.office.logins import UserAuthenticator
from trapd.office.views import (
    bulletin,
    county,
    diagnostics,
    fleet,
    forecast,
    models,
    nights,
    periods,
    stations,
    suggestions,
)
from trapd.office.views.context import DashboardContext, get_database, install_context
from trapd.office.views.review import create_review_backend, register_review_views
from trapd.office.views.template_helpers import install_template_helpers
from trapd.reports.night_report import NoNightsError
from trapd.web.app import create_app
from trapd.web.context import NavigationItem, Site, get_translator
from trapd.web.server import serve_app

__all__ = ["DashboardContext", "create_dashboard_app", "serve_dashboard"]
_NAVIGATION = (
    NavigationItem("county.show_county", gettext_noop("County")),
    NavigationItem("periods.show_periods", gettext_noop("Periods")),
    NavigationItem("forecast.show_forecast", gettext_noop("Forecast")),
    NavigationItem("bulletin.show_bulletin", gettext_noop("Bulletin")),
    NavigationItem("models.show_models", gettext_noop("Models")),
    NavigationItem("fleet.show_fleet", gettext_noop("Fleet")),
)


def create_dashboard_app(context: DashboardContext) -> Flask:
    config = context.config
    site = Site(
        name="trapd",
        zone=config.office.zone,
        season=config.office.season_range,
        get_backend=create_review_backend,
        navigation=_NAVIGATION,
        night_endpoint="nights.show_night",
        is_simulated=context.is_simulated,
    )
    app = create_app(site, UserAuthenticator(config.web, get_database))
    install_context(app, context)
    install_template_helpers(app)
    app.register_error_handler(NoNightsError, _handle_no_nights)
    for views in (
        county,
        stations,
        nights,
        periods,
        forecast,
        bulletin,
        fleet,
        diagnostics,
        models,
        suggestions,
    ):
        app.register_blueprint(views.blueprint)
    register_review_views(app)
    return app


def serve_dashboard(
    context: DashboardContext, stop_event: Event, on_ready: Callable[[], None] | None = None
) -> None:
    """Serve the dashboard until `stop_event` is set. The database must exist."""
    config = context.config
    serve_app(
        partial(_create_compiled_app, context), config.web, stop_event, config.office.state_dir, on_ready
    )


def _handle_no_nights(error: NoNightsError) -> tuple[str, int]:
    _ = get_translator()
    return render_template("error.html", message=_("The office has no count for these dates.")), 404


def _create_compiled_app(context: DashboardContext) -> Flask:
    """Compile all templates now, so that a page's first request is as fast as its later ones."""
    app = create_dashboard_app(context)
    for name in app.jinja_env.list_templates():
        app.jinja_env.get_template(name)
    return app
