"""The alert record."""

from dataclasses import dataclass
from typing import Literal, get_args

Severity = Literal["notice", "warning", "critical"]
SEVERITY_RANKS = {severity: rank for rank, severity in enumerate(get_args(Severity))}
# The `station` of an alert about several stations, or about the office. No station can have this id.
COUNTY_ID = "(county)"


@dataclass(frozen=True)
class Alert:
    # A pest rule's code, or the value of a `Component`.
    code: str
    severity: Severity
    cause: str
    action: str
    # Pest alerts only: the label or group, its count, and whether misclassification could explain it.
    subject: str | None = None
    count: int | None = None
    is_uncertain: bool = False
    # Pest alerts only: how many may be from an earlier night, if the rule would not hold without them.
    carried_over: int | None = None
    # Equipment alerts only: the value of the `FaultCode` behind the alert, if there is one.
    fault_code: str | None = None
    # Regional alerts only: the stations that rise.
    station_ids: tuple[str, ...] = ()
