"""Runs trapd and Mosquitto as subprocesses."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trapd.config.common import MqttConfig
from trapd.config.loader import write_config
from trapd.config.station import StationConfig
from web_client import WebClient

TRAPD_EXECUTABLE = Path(sys.executable).with_name("trapd")
MOSQUITTO_EXECUTABLE = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
UNLIMITED_QUEUE = "max_queued_messages 10000000"
BROKER_STARTUP_S = 1
# Long enough for the daemon to write its first backup, and to fail to reach a missing rig.
DAEMON_WARM_UP_S = 15


def run_command(command_line: str, working_directory: Path) -> None:
    """Run a `trapd` or `trapd-train` command line. If it fails, exit with its standard error."""
    program, *arguments = command_line.split()
    command = [str(TRAPD_EXECUTABLE.with_name(program)), *arguments]
    result = subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"`{command_line}` exited with status {result.returncode}:\n{result.stderr}")


@contextmanager
def start_process(*command: str | Path) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `command` for the duration of the block."""
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_mosquitto(mqtt: MqttConfig, directory: Path, extra_settings: Sequence[str] = ()) -> Iterator[None]:
    """Run a broker that allows anonymous clients. `extra_settings` are lines of its config file."""
    settings = [f"listener {mqtt.port} {mqtt.host}", "allow_anonymous true", *extra_settings]
    config_path = directory / "mosquitto.conf"
    config_path.write_text("\n".join(settings) + "\n")
    with start_process(MOSQUITTO_EXECUTABLE, "-c", config_path):
        time.sleep(BROKER_STARTUP_S)
        yield


@contextmanager
def start_daemon(config: StationConfig) -> Iterator["subprocess.Popen[bytes]"]:
    """Write `config` to trapd.toml in its state directory, and run `trapd run` with it."""
    config_path = config.station.state_dir / "trapd.toml"
    write_config(config_path, config, "benchmark")
    with start_process(TRAPD_EXECUTABLE, "run", "--config", config_path) as process:
        yield process


@contextmanager
def start_warm_daemon(config: StationConfig) -> Iterator[float]:
    """Start the daemon and wait until it has warmed up. Yield the seconds until its first HTTP response."""
    started_s = time.perf_counter()
    with start_daemon(config) as process:
        wait_for_web_ui(process, WebClient(config.web.url))
        startup_s = time.perf_counter() - started_s
        time.sleep(DAEMON_WARM_UP_S)
        yield startup_s


def wait_for_web_ui(process: "subprocess.Popen[bytes]", client: WebClient) -> None:
    while process.poll() is None:
        with suppress(OSError):
            client.send_request("/static/page.css")
            return
        time.sleep(0.05)
    sys.exit(f"trapd exited with status {process.returncode} before it served its web UI.")
