from support.office import make_night_payload, parse_payload
from trapd.i18n import Translator
from trapd.reports.night_report import build_night_table
from trapd.reports.spreadsheet import LowerBound


def build_row(subjects, **overrides):
    message = parse_payload(make_night_payload("a", "2027-07-02", 30) | overrides)
    table = build_night_table([message], subjects, Translator())
    return dict(zip(table.headings, table.rows[0], strict=True))


def test_carried_over_column_sums_only_pest_groups():
    row = build_row([], carried_over={"planthopper": 12, "other": 5})
    assert row["Pests that may have come earlier"] == 12


def test_subject_columns_follow_status():
    row = build_row(["brown"], status="partial", ranges={"brown": [25, None]})
    assert list(row.items())[2:6] == [
        ("Status", "partial"),
        ("Brown planthopper", LowerBound(30)),
        ("Brown planthopper, lowest", 25),
        ("Brown planthopper, highest", None),
    ]
