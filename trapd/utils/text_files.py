"""Decodes the text files that users save."""

import math

_ENCODINGS = ["utf_8", "utf_16", "gb18030"]


def decode_text(content: bytes) -> str | None:
    """Return `content` without its byte order mark, or None if it is not UTF-8, UTF-16 or GB18030 text."""
    # Imported here, because most commands read no such file.
    from charset_normalizer import from_bytes

    # A sample of one byte disables the language statistics, which take short accented UTF-8 for GB18030.
    decoded = from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return None if decoded is None or "\0" in str(decoded) else str(decoded)
