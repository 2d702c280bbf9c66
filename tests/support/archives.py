"""Defective zip files."""

import warnings
import zipfile


def add_oversized_member(zip_path, name, size_bytes, content=b"{}"):
    """Append a member whose directory entry declares `size_bytes`. It hides an earlier one of that name."""
    with warnings.catch_warnings(), zipfile.ZipFile(zip_path, "a", zipfile.ZIP_DEFLATED) as archive:
        warnings.simplefilter("ignore")
        archive.writestr(name, content)
        archive.getinfo(name).file_size = size_bytes
