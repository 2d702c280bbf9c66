from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.config.camera_url import parse_camera_url


@pytest.mark.parametrize(
    "password",
    ["Rice#27", "Rice/27", "Rice?27", "27#Rice", "Admin@123", "a:b", "[x]", "100%", "稻飞虱", "a b", ""],
)
@pytest.mark.parametrize("location", ["192.168.1.9/a.jpg?size=1", "camera:8080", "[::1]:81/a"])
def test_unencoded_password_is_split_from_host(password, location):
    url = parse_camera_url(f"http://viewer:{password}@{location}")
    assert (url.username, url.password, url.location) == ("viewer", password, location)


@given(st.text(st.characters(codec="utf-8")))
def test_percent_encoded_password_round_trips(password):
    source = f"rtsp://viewer:{quote(password, safe='')}@camera/main"
    url = parse_camera_url(source)
    assert url.password == password
    assert url.format_with_credentials() == source


@pytest.mark.parametrize(
    "source", ["http://192.168.1.9:88/snap?user=a@b.example", "http://camera/snap?password=a@b"]
)
def test_at_sign_in_query_does_not_change_host(source):
    assert parse_camera_url(source).format_without_credentials() == source


@pytest.mark.parametrize(
    ("source", "expected_detail"),
    [
        ("http://viewer:27/secret@192.168.1.9/a.jpg", "percent-encode"),
        ("http://viewer:a@secret/b@192.168.1.9/a.jpg", "percent-encode"),
        ("http://viewer:secret@192.168.1.9：80/a.jpg", "full-width"),
        ("http://viewer:secret", "host"),
    ],
)
def test_ambiguous_url_is_rejected_without_quoting_it(source, expected_detail):
    with pytest.raises(ValueError, match=expected_detail) as raised:
        parse_camera_url(source)
    assert "secret" not in str(raised.value)
