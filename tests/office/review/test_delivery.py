"""Reviews that are made at the office wait for their station, and apply exactly once."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import date

import pytest

from support.remote_review import NIGHT, NIGHT_URL, list_grid_keys, make_grid
from support.station_harness import MODEL, fail_journal_writes, query_rows
from support.web import create_web_client
from trapd.i18n import LocalizedError
from trapd.office.review.delivery import MIN_COMMAND_INTERVAL_S
from trapd.station.review.sample_builder import SampleRequest


def annotate_at_station(remote, key, label, expected=""):
    body = {"annotations": {key: label}, "expected": {key: expected}}
    assert create_web_client(remote.station).post("/corrections", json=body).status_code == 200


def get_counts(message):
    return {label: count for label, count in message.counts.items() if count}


def test_office_audit_revises_the_night_on_both_sides(remote):
    remote.record_night(make_grid(150))
    keys = remote.start_audit()
    assert len(keys) == 100
    remote.annotate(dict.fromkeys(keys[:60], "brown") | dict.fromkeys(keys[60:], "white_backed"))
    assert 'id="reviews-waiting"' in remote.client.get(f"{NIGHT_URL}/audit").text
    assert get_counts(remote.get_office_night()) == {"brown": 150}
    assert remote.station.load_night_view().audit is None

    remote.synchronize()
    assert get_counts(remote.get_station_night()) == {"brown": 90, "white_backed": 60}
    assert remote.get_station_night().calibration_source == "night"
    assert remote.get_office_night() == remote.get_station_night()
    page = remote.client.get(f"{NIGHT_URL}/audit")
    assert list_grid_keys(page) == keys
    assert 'id="reviews-waiting"' not in page.text
    assert list_grid_keys(create_web_client(remote.station).get(f"/nights/{NIGHT}/audit")) == keys


def test_repeated_command_does_not_undo_a_later_station_change(remote):
    remote.record_night(make_grid(4))
    key = remote.list_review_keys()[0]
    remote.annotate({key: "white_backed"})
    # The reply is lost.
    remote.execute_command(remote.collect_command())
    annotate_at_station(remote, key, "", expected="white_backed")
    revision = remote.get_station_night().revision
    remote.station.restart()
    remote.station.record_tick(0, 23)
    remote.restart_office()

    remote.synchronize()
    assert remote.list_outcomes() == ["applied"]
    assert (remote.get_station_night().revision, remote.get_station_night().reviewed) == (revision, 0)
    assert key in remote.list_review_keys()


def test_successive_reviews_of_one_insect_apply_in_order(remote):
    remote.record_night(make_grid(4))
    first, second, *_ = remote.list_review_keys()
    remote.annotate({first: "white_backed", second: None})
    remote.annotate({first: "small_brown", second: ""}, {first: "white_backed", second: None})
    remote.synchronize()
    assert remote.list_outcomes() == ["applied"] * 4
    assert get_counts(remote.get_office_night()) == {"brown": 3, "small_brown": 1}


def test_station_annotation_wins_until_the_reviewer_has_seen_it(remote):
    remote.record_night(make_grid(4))
    first, second, *_ = remote.list_review_keys()
    annotate_at_station(remote, first, "small_brown")
    remote.annotate({first: "white_backed", second: "white_backed"})
    remote.synchronize()
    assert remote.list_outcomes() == ["conflict", "applied"]
    assert get_counts(remote.get_office_night()) == {"brown": 2, "small_brown": 1, "white_backed": 1}
    assert 'id="reviews-rejected"' in remote.client.get(f"{NIGHT_URL}/review").text

    assert remote.annotate({first: "white_backed"}).json["current"] == {first: "small_brown"}
    remote.annotate({first: "white_backed"}, {first: "small_brown"})
    remote.synchronize()
    assert get_counts(remote.get_office_night()) == {"brown": 2, "white_backed": 2}
    assert 'id="reviews-rejected"' not in remote.client.get(f"{NIGHT_URL}/review").text


def test_station_restore_gets_the_lost_reviews_again(remote, tmp_path):
    remote.record_night(make_grid(6))
    keys = remote.start_audit()
    remote.annotate({keys[0]: "white_backed"})
    remote.synchronize()
    annotate_at_station(remote, keys[0], "", expected="white_backed")
    remote.back_up_station(tmp_path / "backup.zip")
    remote.annotate(dict.fromkeys(keys[1:], "small_brown"))
    remote.synchronize()

    remote.restore_station(tmp_path / "backup.zip")
    assert remote.get_station_night().reviewed == 0
    remote.synchronize()
    assert remote.list_outcomes() == ["applied"] * 6
    assert get_counts(remote.get_station_night()) == {"brown": 1, "small_brown": 5}
    assert remote.get_office_night().counts == remote.get_station_night().counts


def test_reviews_of_lost_sweeps_wait_for_a_database_that_has_them(remote, tmp_path):
    remote.station.record_tick(0, 17)
    remote.back_up_station(tmp_path / "empty.zip")
    remote.record_night(make_grid(4))
    remote.back_up_station(tmp_path / "full.zip")
    keys = remote.start_audit()
    remote.annotate(dict.fromkeys(keys, "white_backed"))
    remote.restore_station(tmp_path / "empty.zip")
    remote.deliver_messages(remote.execute_command(remote.collect_command()))
    assert remote.list_outcomes() == ["unknown_insect"] * 4
    assert [crop.label for crop in remote.office.database.pool.list_reviews()] == ["white_backed"] * 4

    remote.restore_station(tmp_path / "full.zip")
    remote.synchronize()
    assert get_counts(remote.get_office_night()) == {"white_backed": 4}
    assert remote.get_office_night().calibration_source == "night"


def test_office_restore_does_not_replay_an_old_review(remote):
    remote.record_night(make_grid(4))
    key = remote.list_review_keys()[0]
    remote.annotate({key: "white_backed"})
    path = remote.office.config.office.state_dir / "office.sqlite"
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        remote.synchronize()
        remote.annotate({key: ""}, {key: "white_backed"})
        remote.synchronize()
        backup.backup(live)
    remote.restart_office()
    assert remote.list_outcomes() == [None]

    remote.synchronize()
    assert get_counts(remote.get_station_night()) == {"brown": 4}
    assert key in remote.list_review_keys()


def test_recount_keeps_the_answers_and_offers_a_new_audit(remote):
    sweeps = remote.record_night(make_grid(6))
    keys = remote.start_audit()
    remote.annotate(dict.fromkeys(keys[:2], "white_backed"))
    remote.station.record_recount(sweeps, replace(MODEL, id="adapted"), "small_brown")
    remote.deliver_results()
    assert 'id="audit-stale"' in remote.client.get(f"{NIGHT_URL}/audit").text

    remote.synchronize()
    assert get_counts(remote.get_office_night()) == {"small_brown": 4, "white_backed": 2}
    assert remote.station.load_night_view().audit is None
    assert 'id="audit-stale"' in remote.client.get(f"{NIGHT_URL}/audit").text

    assert sorted(remote.start_audit()) == sorted(keys)
    remote.annotate(dict.fromkeys(keys[2:], "brown"))
    remote.synchronize()
    assert get_counts(remote.get_office_night()) == {"brown": 4, "white_backed": 2}
    assert remote.get_office_night().calibration_source == "night"


def test_label_removed_at_the_station_rejects_only_its_review(remote):
    remote.station.record_tick(0, 17)
    remote.station.label_service.add_label("moth", "other")
    remote.record_night(make_grid(3))
    first, second, _ = remote.list_review_keys()
    remote.annotate({first: "moth", second: None})
    remote.station.label_service.edit_label("moth", "beetle", "other")
    remote.synchronize()
    assert remote.list_outcomes() == ["unknown_label", "applied"]
    assert get_counts(remote.get_office_night()) == {"brown": 2}


def test_review_waits_while_the_station_disk_is_full(remote):
    remote.record_night(make_grid(3))
    remote.annotate({remote.list_review_keys()[0]: None})
    command = remote.collect_command()
    with fail_journal_writes(), pytest.raises(LocalizedError):
        remote.execute_command(command)
    remote.deliver_messages([remote.build_reply(command, "failed", "<b>disk</b>")])
    assert "&lt;b&gt;disk&lt;/b&gt;" in remote.client.get(f"{NIGHT_URL}/review").text
    assert query_rows(remote.station.state_dir, "SELECT * FROM office_reviews") == []

    remote.station.record_tick(0, 23)
    remote.synchronize()
    assert get_counts(remote.get_office_night()) == {"brown": 2}


def test_sample_that_a_reply_overtook_keeps_the_review(remote):
    remote.record_night(make_grid(3))
    key = remote.list_review_keys()[0]
    old_parts = remote.build_parts(SampleRequest(date.fromisoformat(NIGHT)))
    remote.annotate({key: "white_backed"})
    remote.deliver_messages(remote.execute_command(remote.collect_command()))
    remote.deliver_messages(old_parts)
    assert remote.list_review_keys(done=1) == [key]


@pytest.mark.parametrize("is_rejected", [False, True], ids=["unanswered", "rejected"])
def test_repeated_review_command_backs_off_until_it_succeeds(remote, is_rejected):
    remote.record_night(make_grid(3))
    first, second, _ = remote.list_review_keys()
    remote.annotate({first: None})
    sent_minutes = []
    for minute in range(92):
        remote.now_s += 60
        if command := remote.delivery.collect_commands(remote.now_s).get("test"):
            sent_minutes.append(minute)
            if is_rejected:
                remote.deliver_messages([remote.build_reply(command, "expired", "The command expired.")])
    assert sent_minutes == [0, 1, 3, 7, 15, 31, 61, 91]

    remote.deliver_messages(remote.execute_command(remote.collect_command()))
    remote.annotate({second: None})
    assert remote.delivery.collect_commands(remote.now_s + MIN_COMMAND_INTERVAL_S)["test"].reviews
