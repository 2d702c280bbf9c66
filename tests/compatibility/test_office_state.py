"""The database and the audit directory of a 0.1.0 office."""

import shutil
from datetime import date

import numpy as np
import pytest
from openpyxl import load_workbook

from compatibility.release import FIXTURES, SITE_LABEL, assert_contains, read_csv, run_trapd
from support.office import Webhook
from trapd.config.loader import load_office_config
from trapd.office.audit_directory import read_audit_directory
from trapd.office.db import initialize_database, open_database
from trapd.office.notifications.dispatcher import RecipientSender
from trapd.utils.filesystem import LockHeldError, lock_state_directory


@pytest.fixture
def office_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES / "office", tmp_path / "office")
    monkeypatch.chdir(directory)
    return directory


def test_database_keeps_client_id(office_directory):
    assert initialize_database(office_directory / "state") == "trapd-office-2439484a2fb345c0948ee0c340cad101"


def test_csv_report_matches_release(office_directory):
    run_trapd("report", "report.csv", "--year", 2025)
    rows = read_csv(office_directory / "report.csv")
    assert [row["Station"] for row in rows] == ["paddy-7", "paddy-7", "paddy-7", "paddy-8"]
    assert_contains(rows, read_csv(FIXTURES / "expected/office_report.csv"))


def test_workbook_sums_stored_nights(office_directory):
    run_trapd("report", "report.xlsx", "--year", 2025)
    header, *values = load_workbook(office_directory / "report.xlsx")["Seasons"].values
    rows = [dict(zip(header, row, strict=True)) for row in values]
    totals = {row["Species"]: row["Total"] for row in rows if row["Station"] == "paddy-7"}
    assert_contains(totals, {"All planthoppers": 51, "Brown planthopper": 18, SITE_LABEL: 20})


def test_queued_notifications_are_delivered(office_directory, monkeypatch):
    initialize_database(office_directory / "state")
    config = load_office_config(office_directory / "office.toml")
    ((name, recipient),) = config.notify.items()
    with Webhook() as webhook, open_database(config.office.state_dir) as database:
        monkeypatch.setenv("TRAPD_NOTIFY_URL", webhook.url)
        sender = RecipientSender(name, recipient.model_copy(update={"batch_window_s": 0}), config.office)
        sender.send_due_notifications(database)
    # The morning report is recorded as sent, so the digest is the only notification.
    assert len(webhook.notifications) == 1
    # Two threshold alerts, one runtime alert, one cleared temperature alert; and one offline station.
    assert sum("paddy-7" in line for line in webhook.get_lines()) == 4
    assert sum("paddy-8" in line for line in webhook.get_lines()) == 1


def test_audit_index_maps_directories_to_labels(office_directory):
    audit_directory = office_directory / "audit"
    for name in (f"6 {SITE_LABEL}/1000005.jpg", "7 Not an insect/1000021.jpg"):
        (audit_directory / name).parent.mkdir()
        (audit_directory / name).touch()
    annotations, unsorted_count = read_audit_directory(audit_directory, "paddy-7")
    assert annotations == {1000005: SITE_LABEL, 1000021: None}
    assert unsorted_count == 1


def test_migration_fills_count_series(office_directory):
    with open_database(office_directory / "state") as database:
        matrix = database.counts.load_matrix("planthopper", date(2025, 1, 1), date(2025, 12, 31), ["paddy-7"])
    assert np.nansum(matrix.counts) == 51


def test_migration_waits_for_running_office(office_directory):
    state_dir = office_directory / "state"
    with lock_state_directory(state_dir, "office"), pytest.raises(LockHeldError), open_database(state_dir):
        pass
