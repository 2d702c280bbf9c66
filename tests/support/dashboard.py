"""A small county for the dashboard's tests, and functions that read its pages."""

import html
import re
from datetime import date, datetime, timedelta, timezone

from support.office import make_health_payload, make_night_payload
from support.web import create_dashboard_client
from trapd.core.users import User
from trapd.office.logins import hash_password

NOW_S = datetime(2026, 7, 21, 8, tzinfo=timezone.utc).timestamp()
LAST_NIGHT = date(2026, 7, 20)
PASSWORD = "correct horse"
# Hashing takes 0.1 s.
_HASHES_BY_NAME = {}


def add_station(office, station_id, counts, last_night=LAST_NIGHT, now_s=NOW_S, **health_fields):
    """Add the brown planthopper `counts` of the nights through `last_night`. None is a missed night."""
    payloads = [
        make_night_payload(
            station_id,
            str(last_night - timedelta(nights_back)),
            count,
            status="missed" if count is None else "complete",
        )
        for nights_back, count in enumerate(reversed(counts))
    ]
    office.ingest_payloads(*payloads, make_health_payload(station_id, **health_fields), now_s=now_s)


def add_user(office, name, role):
    if name not in _HASHES_BY_NAME:
        _HASHES_BY_NAME[name] = hash_password(PASSWORD)
    with office.database.transaction():
        office.database.users.save_user(User(name, role), _HASHES_BY_NAME[name])


def create_client(office, user_name=None, **web_keys):
    """Return a client whose clock is at `NOW_S`, logged in if `user_name` is given."""
    config = office.config.model_copy(update={"web": office.config.web.model_copy(update=web_keys)})
    client = create_dashboard_client(config, get_time_s=lambda: NOW_S)
    if user_name:
        assert client.post("/login", data={"name": user_name, "password": PASSWORD}).status_code == 302
    return client


def get_page(client, path):
    response = client.get(path)
    assert response.status_code == 200, path
    return response.text


def find_text(page, *markers):
    """Return the text that follows the tag with the last of `markers`, each searched after the one before."""
    match = re.search(".*?".join(map(re.escape, markers)) + r"[^>]*>([^<]*)", page, re.DOTALL)
    assert match, markers
    return html.unescape(match[1]).strip()


def list_attribute_values(page, attribute):
    return [html.unescape(value) for value in re.findall(f' {attribute}="([^"]*)"', page)]
