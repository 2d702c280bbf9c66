"""Answers the `doctor` and `log` commands from the running daemon's state, with no secrets."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from trapd.config.station import StationConfig
from trapd.mqtt.messages import HealthMessage
from trapd.station.diagnostics import HARDWARE_CHECKS, SOFTWARE_CHECKS, select_checks
from trapd.station.recent_log import RecentLog
from trapd.station.secrets import create_redactor
from trapd.station.sensors import list_sensors
from trapd.utils.diagnostics import Diagnostic, run_checks, to_printable_line

# Less than the message with which `trapd doctor` tests the broker.
MAX_REPLY_BYTES = 24_000
# These checks would load a second model, open a second connection, or use a sensor's bus concurrently.
_INTRUSIVE_CHECKS = ("model", "broker", "sensors")


class RemoteDiagnostics:
    def __init__(
        self,
        get_config: Callable[[], StationConfig],
        get_health: Callable[[], HealthMessage | None],
        recent_log: RecentLog,
    ) -> None:
        self._get_config = get_config
        self._get_health = get_health
        self._recent_log = recent_log

    def run_doctor(self) -> list[Diagnostic]:
        """Return the open equipment alerts, and the results of the checks that disturb nothing."""
        config = self._get_config()
        checks = select_checks(SOFTWARE_CHECKS, config)
        safe_checks = {name: check for name, check in checks.items() if name not in _INTRUSIVE_CHECKS}
        return [
            *_describe_health(config, self._get_health()),
            *run_checks(safe_checks, config, (Exception,)),
        ]

    def get_log_lines(self, line_count: int) -> list[str]:
        return self._recent_log.get_lines()[-line_count:]

    def prepare_lines(self, lines: Iterable[str]) -> list[str]:
        """Redact `lines`, and return the last ones that fit in `MAX_REPLY_BYTES`."""
        redactor = create_redactor(self._get_config())
        return _select_last_lines([to_printable_line(redactor.redact_text(line)) for line in lines])


def _describe_health(config: StationConfig, health: HealthMessage | None) -> Iterator[Diagnostic]:
    if health is None:
        yield Diagnostic("daemon", "warning", "It has just started. Ask again in a minute.")
        return
    hardware_names = " and ".join(select_checks(HARDWARE_CHECKS, config))
    if health.alerts is None:
        yield Diagnostic("database", "failed", "It cannot be read.")
    elif not health.open_alerts:
        hardware_note = f" Not probed while the daemon runs: {hardware_names}." if hardware_names else ""
        yield Diagnostic("alerts", "ok", f"No equipment alert is open.{hardware_note}")
    details = {alert.code: alert.detail for alert in health.alerts or () if alert.detail}
    for code in health.open_alerts:
        detail = details.get(code)
        yield Diagnostic(
            code, "failed", f"{detail.cause} {detail.action}" if detail else "Its alert is open."
        )
    yield Diagnostic("model", "ok", f"{health.model} runs on {health.runtime}, in trapd {health.version}.")
    outbox = f"Messages in the outbox: {health.pending_message_count}."
    yield Diagnostic("broker", "ok", f"{config.mqtt.address} delivered this command. {outbox}")
    for sensor in list_sensors(config.sensors):
        value = getattr(health, sensor.field_name)
        if value is None:
            yield Diagnostic(
                "sensors", "failed", f"[sensors.{sensor.name}] gives no reading; the log says why."
            )
        else:
            yield Diagnostic("sensors", "ok", f"[sensors.{sensor.name}] read {value:g} {sensor.unit}.")


def _select_last_lines(lines: Sequence[str]) -> list[str]:
    size_bytes = 0
    for index in reversed(range(len(lines))):
        size_bytes += len(json.dumps(lines[index], ensure_ascii=False).encode()) + 1
        if size_bytes > MAX_REPLY_BYTES:
            return list(lines[index + 1 :])
    return list(lines)
