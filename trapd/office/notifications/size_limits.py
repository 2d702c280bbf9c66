"""Decides whether a notification is small enough for its service."""

import json

from trapd.office.notifications.formatting import SizeCheck

MAX_BODY_LENGTH = 30_000
# DingTalk, Feishu and Lark limit the whole request to this many bytes, but Apprise counts characters.
CHAT_REQUEST_BYTES = 20_000
# The rest is for the request's other fields, and for the escapes that Apprise adds to Markdown.
CHAT_TEXT_BYTES = 14_000
FAILURES_BEFORE_REDUCTION = 3
MIN_REDUCED_BYTES = 1000


def fits_service_limit(text: str, max_length: int, is_length_in_bytes: bool) -> bool:
    """Return whether `text` is within `max_length`, which is Apprise's figure for the service, or 0."""
    max_length = min(max_length or MAX_BODY_LENGTH, MAX_BODY_LENGTH)
    length = len(text.encode()) if is_length_in_bytes else len(text)
    # The worst case: as a JSON escape, a Chinese character takes 6 bytes.
    fits_request = max_length > CHAT_REQUEST_BYTES or len(json.dumps(text)) <= CHAT_TEXT_BYTES
    return length <= max_length and fits_request


class AdaptiveSizeLimit:
    """Halves the size after repeated failures, so that an undeclared limit cannot block a recipient."""

    def __init__(self, fits_declared_limit: SizeCheck) -> None:
        self._fits_declared_limit = fits_declared_limit
        self._failure_count = 0
        self._max_bytes: int | None = None

    @property
    def is_reduced(self) -> bool:
        return self._max_bytes is not None

    def fits_limit(self, text: str) -> bool:
        fits_reduced_limit = self._max_bytes is None or len(text.encode()) <= self._max_bytes
        return fits_reduced_limit and self._fits_declared_limit(text)

    def record_failure(self, text: str) -> None:
        self._failure_count += 1
        size_bytes = len(text.encode())
        if self._failure_count >= FAILURES_BEFORE_REDUCTION and size_bytes > MIN_REDUCED_BYTES:
            self._max_bytes = max(size_bytes // 2, MIN_REDUCED_BYTES)

    def record_success(self) -> None:
        """Double a reduced limit, since the failures may have had another cause."""
        if self._max_bytes is not None:
            self._max_bytes *= 2

    def reset(self) -> None:
        self._failure_count = 0
        self._max_bytes = None
