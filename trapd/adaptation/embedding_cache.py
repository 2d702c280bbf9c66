"""Stores each crop's embeddings for each network, so that a refit only embeds the crops that are new."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType

import numpy as np

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import CropClassifierGraph
from trapd.core.records import Crop
from trapd.utils.arrays import Floats
from trapd.utils.sqlite import connect, is_corruption_error

# An interruption loses at most this many crops' work.
CROPS_PER_COMMIT = 128
# The embeddings of a network, or of a crop, that was not used for this long are deleted.
RETENTION_DAYS = 60
_SECONDS_PER_DAY = 86_400
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, view_count INTEGER, features BLOB);
    CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, day INTEGER) WITHOUT ROWID;
"""

# Takes the numbers of embeddings that are done, and that were missing.
ProgressCallback = Callable[[int, int], None]


class EmbeddingCache:
    """A SQLite file that may be deleted at any time. A corrupt one is deleted when its context exits."""

    def __init__(self, path: Path, on_progress: ProgressCallback | None = None) -> None:
        self._path = path
        self._on_progress = on_progress
        self._day = int(time.time() // _SECONDS_PER_DAY)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._connection = self._open_database()
        except sqlite3.DatabaseError as error:
            if not is_corruption_error(error):
                raise
            self._delete_files()
            self._connection = self._open_database()

    def __enter__(self) -> "EmbeddingCache":
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._connection.close()
        if error and is_corruption_error(error):
            self._delete_files()

    def load_embeddings(
        self,
        bundle: Bundle,
        graph: CropClassifierGraph,
        crops: Sequence[Crop],
        augment: bool,
        embed: Callable[[Sequence[Crop]], Floats],
    ) -> Floats:
        """Return (crops, views, features), calling `embed` for those that are missing.

        Without `augment`, only the plain view is returned.
        """
        network_key = _describe_network(bundle, graph)
        keys = [
            hashlib.sha256(f"{network_key} {crop.px_per_mm} ".encode() + crop.jpeg).digest() for crop in crops
        ]
        views_by_key = {key: views for key in keys if (views := self._read_views(key, augment)) is not None}
        missing = [
            (key, crop)
            for key, crop in dict(zip(keys, crops, strict=True)).items()
            if key not in views_by_key
        ]
        for start in range(0, len(missing), CROPS_PER_COMMIT):
            if self._on_progress:
                self._on_progress(start, len(missing))
            chunk = dict(missing[start : start + CROPS_PER_COMMIT])
            views = embed(list(chunk.values())).astype(np.float32)
            embedded: dict[bytes, Floats] = {key: views[row] for row, key in enumerate(chunk)}
            self._write_views(embedded)
            views_by_key |= embedded
        with self._connection:
            self._record_uses(keys)
        return np.stack([views_by_key[key] for key in keys])

    def delete_unused(self) -> None:
        with self._connection:
            first_day = (self._day - RETENTION_DAYS,)
            query = "DELETE FROM embeddings WHERE key IN (SELECT key FROM uses WHERE day < ?)"
            self._connection.execute(query, first_day)
            self._connection.execute("DELETE FROM uses WHERE day < ?", first_day)

    def _read_views(self, key: bytes, augment: bool) -> Floats | None:
        query = "SELECT view_count, features FROM embeddings WHERE key = ?"
        row = self._connection.execute(query, (key,)).fetchone()
        if row is None or (augment and row[0] == 1):
            return None
        views = np.frombuffer(row[1], np.float32).reshape(row[0], -1)
        return views if augment else views[:1]

    def _write_views(self, views_by_key: dict[bytes, Floats]) -> None:
        rows = [(key, len(views), views.tobytes()) for key, views in views_by_key.items()]
        with self._connection:
            self._connection.executemany("REPLACE INTO embeddings VALUES (?, ?, ?)", rows)
            self._record_uses(list(views_by_key))

    def _record_uses(self, keys: Sequence[bytes]) -> None:
        query = "INSERT INTO uses VALUES (?1, ?2) ON CONFLICT DO UPDATE SET day = ?2 WHERE day != ?2"
        self._connection.executemany(query, [(key, self._day) for key in keys])

    def _open_database(self) -> sqlite3.Connection:
        connection = connect(self._path, create=True)
        try:
            connection.executescript(_SCHEMA)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _delete_files(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                self._path.with_name(self._path.name + suffix).unlink()


def _describe_network(bundle: Bundle, graph: CropClassifierGraph) -> str:
    """Return a text that is the same for all bundles whose `graph` gives the same embeddings."""
    checksum = bundle.manifest.sha256.get(graph.get_file(bundle.cpu_runtime) or graph.file)
    preprocessing = (graph.crop_wh_px, graph.px_per_mm, graph.blur_sigma_mm, graph.alignment)
    return f"{checksum} {preprocessing} {bundle.manifest.flat_field!r}"
