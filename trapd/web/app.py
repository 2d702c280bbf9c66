"""Builds the Flask application: language selection, authentication and error pages."""

import logging
import sqlite3
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import Any

from flask import Flask, g, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from werkzeug import Response
from werkzeug.exceptions import HTTPException

from trapd.core.labels import Taxonomy
from trapd.errors import TrapdError, format_validation_error
from trapd.i18n import LANGUAGES, LocalizedError, Translator
from trapd.i18n.display_names import (
    describe_fault,
    describe_faults,
    get_full_label_name,
    get_label_name,
    get_scientific_name,
    get_term_name,
)
from trapd.i18n.fault_texts import explain_fault
from trapd.reports.alert_text import format_alert
from trapd.web.auth import Authenticator, AuthMiddleware
from trapd.web.context import SITE_EXTENSION, Site, get_night_url, get_site, get_translator

log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 200_000
LANGUAGE_COOKIE_MAX_AGE_S = 365 * 86_400


def create_app(site: Site, authenticator: Authenticator) -> Flask:
    """Return an app with the login and error pages. The caller registers the site's blueprints on it."""
    app = Flask(__name__)
    app.extensions[SITE_EXTENSION] = site
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.jinja_env.trim_blocks = True
    app.jinja_env.lstrip_blocks = True
    # The language is selected first, because authentication errors are translated.
    app.before_request(_select_language)
    app.after_request(_store_language_cookie)
    AuthMiddleware(authenticator).init_app(app)
    app.context_processor(_build_template_context)
    app.register_error_handler(Exception, _handle_error)
    return app


def install_taxonomy(app: Flask, load_taxonomy: Callable[[], Taxonomy]) -> None:
    """Give each request's translator the labels' names. They are loaded on first use."""

    @app.before_request
    def attach_taxonomy() -> None:
        g.translator = replace(get_translator(), get_taxonomy=cache(load_taxonomy))


def _select_language() -> None:
    """Use the first supported language from the query string, the cookie and Accept-Language."""
    accepted_tags = (tag.partition("-")[0].lower() for tag in request.accept_languages.values())
    candidates = (request.args.get("lang"), request.cookies.get("language"), *accepted_tags)
    supported = (language for candidate in candidates for language in LANGUAGES if language == candidate)
    g.translator = Translator(next(supported, "en"))


def _store_language_cookie(response: Response) -> Response:
    if "lang" in request.args:
        language = get_translator().language
        response.set_cookie(
            "language", language, LANGUAGE_COOKIE_MAX_AGE_S, secure=request.is_secure, samesite="Lax"
        )
    return response


def _build_template_context() -> dict[str, Any]:
    site = get_site()
    translator = get_translator()
    return {
        "_": translator,
        "site_name": site.name,
        "is_simulated": site.is_simulated,
        "navigation": site.navigation,
        "user": g.get("user"),
        "to_local_time": partial(datetime.fromtimestamp, tz=site.zone),
        "get_night_url": get_night_url,
        "get_label_name": partial(get_label_name, _=translator),
        "get_full_label_name": partial(get_full_label_name, _=translator),
        "get_scientific_name": partial(get_scientific_name, _=translator),
        "get_term_name": partial(get_term_name, _=translator),
        "describe_fault": partial(describe_fault, _=translator),
        "describe_faults": partial(describe_faults, _=translator),
        "explain_fault": partial(explain_fault, _=translator),
        "format_alert": partial(format_alert, _=translator),
    }


def _handle_error(error: Exception) -> ResponseReturnValue:
    """Respond with the translated error: as JSON to a JSON request, and otherwise as a page."""
    _ = get_translator()
    match error:
        case LocalizedError():
            status = 400
            message = error.translate(_)
        case ValidationError():
            status = 400
            message = _("That request is not understood ({reason}).", reason=format_validation_error(error))
        case HTTPException(code=404):
            status = 404
            message = _("There is no such page or picture.")
        case HTTPException():
            status = error.code or 500
            message = error.description or error.name
        case _:
            is_expected = isinstance(error, TrapdError | sqlite3.Error | OSError)
            log.error("Web request for %r failed: %s", request.path, error, exc_info=not is_expected)
            status = 500
            message = _("That failed: {reason}", reason=error)
    if request.is_json:
        return {"error": message}, status
    return render_template("error.html", message=message), status
