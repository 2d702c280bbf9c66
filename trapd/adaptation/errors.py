"""The error with which a station refuses a candidate model."""

from typing import Literal

from trapd.errors import TrapdError

ModelErrorCode = Literal[
    "invalid",
    "missing_group",
    "missing_label",
    "false_detections",
    "missed_insects",
    "wrong_labels",
    "too_slow",
]


class ModelRejectedError(TrapdError):
    """The candidate is invalid, or worse than the active model. A retry would give the same result."""

    def __init__(self, code: ModelErrorCode, reason: str) -> None:
        # Both are in `args`, so that the error can be pickled.
        super().__init__(code, reason)
        self.code = code
        self.reason = reason

    def __str__(self) -> str:
        return self.reason
