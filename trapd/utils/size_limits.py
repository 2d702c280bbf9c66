"""Size limits for untrusted files and zip members, which are checked before anything is read."""

import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from trapd.errors import TrapdError

# `zipfile` limits the output of these to the declared size as it decompresses, but not that of others.
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def check_file_size(name: object, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise TrapdError(
            f"{name} is too large: it has {size_bytes:,} bytes, and the limit is {max_bytes:,}. "
            "Get an intact copy."
        )


def check_member_sizes(
    zip_path: Path, members: Iterable[zipfile.ZipInfo], get_max_bytes: Callable[[str], int]
) -> None:
    """Raise TrapdError if a member would exceed the limit that `get_max_bytes` returns for its name."""
    for member in members:
        name = f"{member.filename} in {zip_path}"
        check_file_size(name, member.file_size, get_max_bytes(member.filename))
        if member.compress_type not in _BOUNDED_METHODS:
            raise TrapdError(
                f"{name} has compression method {member.compress_type}. Zip it again with Deflate."
            )
