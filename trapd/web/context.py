"""The request context of the shared views: the site that serves them, and the reader's translator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, cast
from zoneinfo import ZoneInfo

from flask import current_app, g, url_for

from trapd.core.schedule import Season
from trapd.core.users import User
from trapd.i18n import Translator
from trapd.web.backend import ReviewBackend

SITE_EXTENSION = "trapd_site"


class NavigationItem(NamedTuple):
    endpoint: str
    # A msgid.
    title: str


@dataclass(frozen=True, kw_only=True)
class Site:
    """What the shared views and templates need from the application that hosts them."""

    # Appears in page titles, in the session cookie's name and in report file names.
    name: str
    zone: ZoneInfo
    season: Season
    # Returns the backend of the station that the current request is about.
    get_backend: Callable[[], ReviewBackend]
    # The first item is the home page.
    navigation: Sequence[NavigationItem]
    # The page of one night. It takes the argument `night`.
    night_endpoint: str
    # Labels every page as simulated.
    is_simulated: bool = False

    @property
    def backend(self) -> ReviewBackend:
        return self.get_backend()


def get_site() -> Site:
    return cast(Site, current_app.extensions[SITE_EXTENSION])


def get_translator() -> Translator:
    return cast(Translator, g.translator)


def get_user() -> User:
    """Return who makes the request. Only the login page and static files are served without a user."""
    return cast(User, g.user)


def get_home_url() -> str:
    return url_for(get_site().navigation[0].endpoint)


def get_night_url(night: str | date) -> str:
    return url_for(get_site().night_endpoint, night=night)
