import pytest
import tomlkit

from trapd.utils.redaction import list_redacted_keys, redact_toml


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("rtsp://admin:hunter2@cam:554/1", "rtsp://admin:REDACTED@cam:554/1"),
        ("http://admin:hun@ter2@cam/a@b", "http://admin:REDACTED@cam/a@b"),
        ("rtsp://admin:hun/te#r2@cam/1", "rtsp://admin:REDACTED@cam/1"),
        ("rtsp://admin:123456@cam/1", "rtsp://admin:REDACTED@cam/1"),
        ("rtsp://a@b.cn:hunter2@cam/1", "rtsp://a@b.cn:REDACTED@cam/1"),
        ('http://admin:密"码\\2@[::1]:80/', "http://admin:REDACTED@[::1]:80/"),
        ("http://hunter2@cam/", "http://REDACTED@cam/"),
        ("http://cam/a.cgi?usr=a&PWD=hun&ter2&size=1", "http://cam/a.cgi?usr=a&PWD=REDACTED&size=1"),
        ("http://cam/a?loginpas=x1&access_token=x2", "http://cam/a?loginpas=REDACTED&access_token=REDACTED"),
        ("rtsp://cam/user=a_password=x_1_channel=1", "rtsp://cam/user=a_password=REDACTED_channel=1"),
        ("http://cam:8080/a?mail=a@b", "http://cam:8080/a?mail=a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("rtsp://admin:@cam/", "rtsp://admin:@cam/"),
        ("/dev/v4l/by-id/key=1", "/dev/v4l/by-id/key=1"),
    ],
)
def test_url_secret_is_replaced(source, expected):
    text = redact_toml(tomlkit.dumps({"camera": {"source": source}}))
    assert tomlkit.parse(text)["camera"]["source"] == expected
    assert list_redacted_keys(text) == ([] if source == expected else ["[camera] source"])


@pytest.mark.parametrize(
    "text",
    [
        "camera.source = 'rtsp://a:hunter2@cam/'",
        'camera = {source = """rtsp://a:hun\\\n  ter2\\u0040cam/"""}',
        '# source = "rtsp://a:hunter2@old/"\nsource = "0"',
        "# The camera's password: hunter2",
        "# 密码：hunter2",
        '# Log in as a with hunter2.\nsource = "rtsp://a:hunter%32@cam/"',
    ],
)
def test_secret_is_removed_from_any_syntax_and_from_comments(text):
    redacted = redact_toml(text)
    assert "ter2" not in redacted
    assert tomlkit.parse(redacted).keys() == tomlkit.parse(text).keys()


def test_config_without_secret_is_unchanged():
    text = '# It\'s the "north" trap\n[mqtt]\npassword_file = \'a#b\'  # A file\nhost = ""\n'
    assert redact_toml(text) == text
