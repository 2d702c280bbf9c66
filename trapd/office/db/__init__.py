"""The office's SQLite database. All office SQL is in this package."""

from trapd.office.db.database import (
    DATABASE_FILE,
    AlertRecord,
    OfficeDatabase,
    StationNight,
    initialize_database,
    open_database,
)

__all__ = [
    "DATABASE_FILE",
    "AlertRecord",
    "OfficeDatabase",
    "StationNight",
    "initialize_database",
    "open_database",
]
