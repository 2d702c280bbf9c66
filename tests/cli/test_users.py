"""`trapd user`, and the dashboard of `trapd collect`."""

import signal
import subprocess
from urllib.request import urlopen

import pytest
from typer.testing import CliRunner
from werkzeug.security import check_password_hash

from support.office import build_office_config
from support.stations import TRAPD_EXECUTABLE
from support.waiting import wait_until
from support.web import is_listening
from trapd.cli.main import app
from trapd.config.common import MqttConfig
from trapd.config.loader import load_office_config, write_config
from trapd.config.office import DashboardConfig
from trapd.core.users import User
from trapd.errors import TrapdError
from trapd.office.db import open_database
from trapd.sim.station import find_free_port


@pytest.fixture
def config_path(tmp_path):
    config = build_office_config(tmp_path / "office", MqttConfig(host="127.0.0.1", port=find_free_port()))
    path = tmp_path / "office.toml"
    write_config(path, config.model_copy(update={"web": DashboardConfig(port=find_free_port())}), "test")
    return path


def run_user_command(config_path, *arguments, stdin=""):
    arguments = ["user", *arguments, "--config", str(config_path)]
    return CliRunner().invoke(app, arguments, stdin, catch_exceptions=False).output


def test_user_is_added_changed_and_removed(config_path):
    run_user_command(config_path, "add", "李明", stdin="first password\r\n")
    with open_database(config_path.parent / "office") as database:
        assert database.users.list_users() == [User("李明", "viewer")]
        assert check_password_hash(database.users.get_password_hash("李明"), "first password")
        run_user_command(config_path, "set", "李明", "--role", "reviewer", "--password", stdin="second one\n")
        assert check_password_hash(database.users.get_password_hash("李明"), "second one")
        assert run_user_command(config_path, "list").split()[-2:] == ["李明", "reviewer"]
        run_user_command(config_path, "remove", "李明")
        assert database.users.list_users() == []


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        (["add", "LI"], "long enough"),
        (["add", "wang"], "short"),
        (["add", " "], "long enough"),
        (["remove", "wang"], ""),
    ],
)
def test_invalid_user_command_changes_nothing(config_path, arguments, stdin):
    run_user_command(config_path, "add", "li", stdin="first password")
    with pytest.raises(TrapdError):
        run_user_command(config_path, *arguments, stdin=stdin)
    with open_database(config_path.parent / "office") as database:
        assert database.users.list_users() == [User("li", "viewer")]


@pytest.mark.parametrize(
    ("stop_signal", "expected_status"),
    [(signal.SIGTERM, 0), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.long)],
)
def test_collect_serves_dashboard_until_it_exits(config_path, stop_signal, expected_status):
    web = load_office_config(config_path).web
    with subprocess.Popen([TRAPD_EXECUTABLE, "collect", "--config", config_path]) as process:
        try:
            wait_until(lambda: is_listening(web.port), timeout_s=120)
            run_user_command(config_path, "add", "li", stdin="first password")
            with urlopen(web.url) as response:
                assert response.url == f"{web.url}/login"
        finally:
            process.send_signal(stop_signal)
    assert process.returncode == expected_status
    wait_until(lambda: not is_listening(web.port))
