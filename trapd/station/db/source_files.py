"""The `source_files` table: the files that a directory station has read."""

from collections.abc import Iterator
from sqlite3 import Connection

from trapd.core.records import SourceFile
from trapd.station.db.checksums import verify_table
from trapd.station.db.migrations import SCHEMA_VERSION

# Names of one image may differ by this much, since some omit the seconds.
_SAME_CAPTURE_S = 60


def save_file(connection: Connection, file: SourceFile, night: str) -> set[str]:
    """Store `file`, and drop any earlier error at its path. Return the nights whose errors have changed."""
    query = "DELETE FROM source_files WHERE path = ? AND error NOT NULL RETURNING night"
    changed_nights = {row[0] for row in connection.execute(query, (file.path,))}
    # A file that was counted stays counted.
    query = """
        INSERT INTO source_files (path, captured_s, night, size, modified_ns, error) VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (path, captured_s)
        DO UPDATE SET (size, modified_ns) = (excluded.size, excluded.modified_ns)
    """
    connection.execute(query, (file.path, file.captured_s, night, file.size, file.modified_ns, file.error))
    return changed_nights | {night} if file.error else changed_nights


def iter_counted_files(connection: Connection) -> Iterator[SourceFile]:
    verify_table(connection, "source_files", SCHEMA_VERSION)
    query = "SELECT path, captured_s, size, modified_ns FROM source_files WHERE error IS NULL"
    return (SourceFile(*row) for row in connection.execute(query))


def list_unreadable_paths(connection: Connection, night: str) -> list[str]:
    """Return the night's unreadable files, except those whose capture time a sweep has too."""
    query = f"""
        SELECT path FROM source_files WHERE night = ? AND error NOT NULL AND NOT EXISTS (
            SELECT 1 FROM sweeps WHERE night = source_files.night
                AND started_s > captured_s - {_SAME_CAPTURE_S} AND started_s < captured_s + {_SAME_CAPTURE_S}
        ) ORDER BY +path
    """
    return [path for (path,) in connection.execute(query, (night,))]
