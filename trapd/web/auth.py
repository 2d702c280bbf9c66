"""Logins and roles, protection against DNS rebinding and cross-site requests, and security headers."""

import hmac
from functools import partial
from threading import Lock
from typing import Protocol
from urllib.parse import urlsplit
from zlib import crc32

from flask import Flask, abort, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug import Response

from trapd.config.common import is_loopback
from trapd.core.users import ANONYMOUS_REVIEWER, User, normalize_user_name
from trapd.utils.rate_limit import RateLimiter
from trapd.web.context import get_home_url, get_site, get_translator
from trapd.web.sessions import SESSION_LIFETIME_S, SessionStore

MAX_FAILED_LOGINS_PER_MINUTE = 10
# Names are hashed onto this many limiters, so that one person's failures rarely lock out another.
LIMITER_COUNT = 32
# A page whose session has ended still shows its logout button.
_PUBLIC_ENDPOINTS = ("login", "logout", "static")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With "no-referrer", a form's Origin header would be null.
    "Referrer-Policy": "same-origin",
}


class Authenticator(Protocol):
    """A site's logins. A credential is an opaque string that a session keeps on the server."""

    # Whether the login form asks for a name.
    has_user_names: bool

    def is_login_required(self) -> bool: ...

    def verify_password(self, name: str, password: str) -> str | None:
        """Return the user's credential, or None if the name or the password is wrong."""

    def find_user(self, credential: str) -> User | None:
        """Return the credential's user, or None if it has been revoked."""


class SharedPasswordAuthenticator:
    """One optional password, with which anyone may review."""

    has_user_names = False

    def __init__(self, password: str | None) -> None:
        self._password = password or ""

    def is_login_required(self) -> bool:
        return bool(self._password)

    def verify_password(self, name: str, password: str) -> str | None:
        return "shared" if hmac.compare_digest(password.encode(), self._password.encode()) else None

    def find_user(self, credential: str) -> User | None:
        return ANONYMOUS_REVIEWER


class AuthMiddleware:
    """Requires a login, or a loopback host name if the site has none. Only reviewers may make changes."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._failed_logins = [RateLimiter(MAX_FAILED_LOGINS_PER_MINUTE) for _ in range(LIMITER_COUNT)]
        self._sessions = SessionStore()
        self._lock = Lock()

    def init_app(self, app: Flask) -> None:
        app.before_request(self._authorize_request)
        app.after_request(_add_security_headers)
        app.add_url_rule("/login", "login", self._handle_login, methods=["GET", "POST"])
        app.add_url_rule("/logout", "logout", self._handle_logout, methods=["POST"])

    def _authorize_request(self) -> ResponseReturnValue | None:
        _ = get_translator()
        is_login_required = self._authenticator.is_login_required()
        # DNS rebinding: another site can resolve its own name to 127.0.0.1, and become same-origin.
        if not is_login_required and not is_loopback(urlsplit(request.host_url).hostname or ""):
            abort(403, _("Without a password, this page answers only as localhost."))
        g.user = self._find_session_user() if is_login_required else ANONYMOUS_REVIEWER
        g.is_logged_in = is_login_required and g.user is not None
        # Cross-site request forgery: the browser sets the Origin header, and no script can override it.
        is_change = request.method not in ("GET", "HEAD")
        if is_change and (request.origin or "").partition("://")[2] != request.host:
            abort(403, _("Changes can be made only from this site's own pages."))
        if request.endpoint in _PUBLIC_ENDPOINTS:
            return None
        if g.user is None and request.method == "GET":
            return redirect(url_for("login"))
        if g.user is None:
            abort(401, _("Log in again."))
        if is_change and not g.user.can_review:
            abort(403, _("You are logged in as a viewer. Only a reviewer can make changes."))
        return None

    def _find_session_user(self) -> User | None:
        credential = self._sessions.get_credential(_get_session_token())
        return self._authenticator.find_user(credential) if credential else None

    def _handle_login(self) -> ResponseReturnValue:
        _ = get_translator()
        if not self._authenticator.is_login_required():
            return redirect(get_home_url())
        has_user_names = self._authenticator.has_user_names
        render_form = partial(render_template, "login.html", has_user_names=has_user_names)
        if request.method != "POST":
            return render_form()
        name = normalize_user_name(request.form.get("name", "")) if has_user_names else ""
        failed_logins = self._failed_logins[crc32(name.casefold().encode()) % LIMITER_COUNT]
        with self._lock:
            if failed_logins.is_limit_reached():
                return render_form(error=_("Too many tries. Wait a minute.")), 429
            credential = self._authenticator.verify_password(name, request.form.get("password", "").strip())
            if credential is None:
                failed_logins.record_event()
                error = _("The name or the password is wrong.") if name else _("That is not the password.")
                return render_form(error=error), 401
        self._sessions.revoke_session(_get_session_token())
        token = self._sessions.create_session(credential)
        return _redirect_with_cookie(get_home_url(), token, SESSION_LIFETIME_S)

    def _handle_logout(self) -> ResponseReturnValue:
        self._sessions.revoke_session(_get_session_token())
        return _redirect_with_cookie(url_for("login"), token="", max_age_s=0)


def _get_cookie_name() -> str:
    # Cookies are not scoped by port, and one computer may tunnel to several stations.
    return f"trapd-{get_site().name.encode().hex()}"


def _get_session_token() -> str:
    return request.cookies.get(_get_cookie_name(), "")


def _redirect_with_cookie(url: str, token: str, max_age_s: int) -> Response:
    response = redirect(url)
    response.set_cookie(
        _get_cookie_name(), token, max_age_s, secure=request.is_secure, httponly=True, samesite="Lax"
    )
    return response


def _add_security_headers(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
