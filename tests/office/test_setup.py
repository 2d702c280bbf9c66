"""The steps with which an administrator sets up an office."""

import re
import subprocess

from support.mosquitto import EXAMPLE_DIRECTORY, ExampleBroker
from support.office import Webhook, build_office_config
from support.stations import run_trapd
from trapd.config.loader import load_office_config, write_config
from trapd.mqtt.connection import BlockingClient


def test_add_logins_adds_new_users_and_keeps_existing_ones(tmp_path):
    broker = ExampleBroker("office")

    def run_add_logins(*usernames):
        command = ["sh", EXAMPLE_DIRECTORY / "add-logins", broker.directory / "passwords", *usernames]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    assert run_add_logins("office", "稻田-7", "稻田-7") == 0
    assert run_add_logins("稻田-7") == 0
    assert run_add_logins() == 2
    (password_path,) = tmp_path.iterdir()
    assert password_path.name == "稻田-7.txt"
    assert password_path.stat().st_mode & 0o777 == 0o600
    station_login = broker.make_login_config("稻田-7").model_copy(
        update={"password_file": str(password_path)}
    )
    with broker:
        for login in (station_login, broker.make_login_config("office")):
            with BlockingClient(login) as client:
                assert client.is_connected


def test_try_notices_reports_each_recipient(tmp_path):
    with Webhook() as webhook:
        webhook.failure_count = 1
        notify = {"first": {"url": webhook.url}, "second": {"url": webhook.url, "language": "zh"}}
        write_config(tmp_path / "office.toml", build_office_config(tmp_path, notify=notify), "test")
        result = run_trapd("collect", "--try-notices", cwd=tmp_path)
    assert result.returncode == 1
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [
        ["failed", "first"],
        ["sent", "second"],
    ]
    (line,) = webhook.get_lines()
    assert "测试" in line


def test_collect_exits_on_invalid_url_without_printing_it(tmp_path):
    (tmp_path / "office.toml").write_text("[notify.a]\nurl = 'nonesuch://secret'")
    result = run_trapd("collect", cwd=tmp_path, timeout=60)
    assert result.returncode == 1
    assert "[notify.a] url" in result.stderr
    assert "secret" not in result.stderr


def test_init_writes_example_recipient_that_loads_when_uncommented(tmp_path):
    run_trapd("init", "--office", cwd=tmp_path, check=True)
    path = tmp_path / "office.toml"
    assert load_office_config(path).notify == {}
    path.write_text(re.sub(r"^# (?=\[|\w+ = )", "", path.read_text(), flags=re.MULTILINE))
    assert load_office_config(path).notify["staff"].url == "wecombot://KEY"
