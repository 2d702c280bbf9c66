import pytest

from support.office import open_office_harness
from trapd.errors import TrapdError
from trapd.office.db import DATABASE_FILE, initialize_database, open_database


def register_station_and_fail(database):
    with database.savepoint():
        database.register_station("undone", 2)
        raise LookupError


def test_savepoint_undoes_only_its_own_writes(tmp_path):
    with open_office_harness(tmp_path) as office:
        database = office.database
        with database.transaction():
            with database.savepoint():
                database.register_station("kept", 1)
            with pytest.raises(LookupError):
                register_station_and_fail(database)
            assert office.run_query("SELECT station FROM stations") == []
        assert office.run_query("SELECT station FROM stations") == [("kept",)]


def test_open_database_rejects_missing_file(tmp_path):
    with pytest.raises(TrapdError, match="state_dir"), open_database(tmp_path):
        pass


def test_initialize_database_names_corrupt_file(tmp_path):
    (tmp_path / DATABASE_FILE).write_bytes(b"invalid" * 1000)
    with pytest.raises(TrapdError, match=DATABASE_FILE):
        initialize_database(tmp_path)
