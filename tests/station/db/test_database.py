import pytest

from support.station_harness import StationHarness, make_insects, query_rows
from trapd.core.faults import Fault, FaultCode
from trapd.errors import TrapdError
from trapd.station.db.database import open_database


@pytest.mark.parametrize("open_state", [StationHarness, open_database])
@pytest.mark.parametrize("version", [1, 2, 99])
def test_unsupported_schema_version_is_rejected_and_unchanged(tmp_path, version, open_state):
    StationHarness(tmp_path)
    query_rows(tmp_path, f"PRAGMA user_version = {version}")
    with pytest.raises(TrapdError, match=rf"version( is)? {version}\b"):
        open_state(tmp_path)
    assert query_rows(tmp_path, "PRAGMA user_version") == [(version,)]
    assert not list(tmp_path.glob("damaged-*"))


def test_missing_database_is_not_created_by_reader(tmp_path):
    with pytest.raises(TrapdError, match="state_dir"):
        open_database(tmp_path)
    assert not list(tmp_path.iterdir())


def test_sweep_with_unknown_fault_code_is_still_counted(tmp_path):
    station = StationHarness(tmp_path)
    station.record_sweep(0, 18, make_insects(4), Fault(FaultCode.STALLED, "X stalled."), stops_observed=20)
    with station.database.transaction() as connection:
        connection.execute("UPDATE sweeps SET cause_code = 'unknown'")
    station.restart()
    station.record_tick(0, 23)
    night = station.get_night_message(0)
    assert night["counts"]["brown"] == 4
    assert night["lacks"][0] == {"code": "interrupted", "text": "X stalled."}
