import io
import zipfile
from datetime import date, timedelta

import openpyxl
import pytest

from support.office import make_health_payload, make_night_payload, open_office_harness
from support.stations import run_trapd
from trapd.core.effective_counts import ManualCount
from trapd.i18n import Translator
from trapd.office.bulletin import load_bulletin
from trapd.reports.bulletin import render_bulletin_text
from trapd.reports.bulletin_workbook import render_bulletin_workbook

LAST_NIGHT = date(2025, 7, 20)
WAVE = {date(2025, 7, 15): 100, date(2025, 7, 16): 400, date(2025, 7, 17): 100}


def make_season(station_id, first, last, white_backed_counts):
    """Yield nights with 1 brown, 500 small brown, and by default 2 white-backed."""
    for offset in range((last - first).days + 1):
        night = first + timedelta(offset)
        counts = {"brown": 1, "white_backed": white_backed_counts.get(night, 2), "small_brown": 500}
        payload = make_night_payload(station_id, night.isoformat(), sum(counts.values()))
        yield payload | {"counts": counts}


@pytest.fixture
def office(tmp_path):
    (tmp_path / "office").mkdir()
    with open_office_harness(tmp_path / "office") as harness:
        for station_id in ("east", "west"):
            harness.ingest_payloads(*make_season(station_id, date(2025, 7, 1), LAST_NIGHT, WAVE))
        # Last year's large flight came after the bulletin's dates, and `west` did not exist.
        harness.ingest_payloads(
            *make_season("east", date(2024, 7, 1), date(2024, 7, 31), {date(2024, 7, 25): 30_000})
        )
        yield harness


def read_rows(bulletin, sheet_name):
    workbook = openpyxl.load_workbook(io.BytesIO(render_bulletin_workbook(bulletin, Translator())))
    headings, *rows = workbook[sheet_name].values
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_bulletin_sums_each_species_alone_and_compares_same_dates(office):
    bulletin = load_bulletin(office.database, office.config, LAST_NIGHT)
    rows = [row for row in read_rows(bulletin, "This week") if row["Station"] == "County"]
    assert [(row["Species"], row["This week"]) for row in rows] == [
        ("Brown planthopper", 14),
        ("White-backed planthopper", 1216),
        ("Small brown planthopper", 7000),
    ]
    white_backed = rows[1]
    assert white_backed["The week before"] == 28
    assert white_backed["Season to date"] == 1268
    assert white_backed["Last season to date"] == 40
    # Only `east` has both years.
    assert white_backed["Ratio to last year"] == round(608 / 14, 2)


def test_bulletin_text_reports_simultaneous_peaks_as_one_migration(office):
    forecast = office.config.forecast.model_copy(update={"normals_c": [25.0] * 12})
    config = office.config.model_copy(update={"forecast": forecast})
    text = render_bulletin_text(load_bulletin(office.database, config, LAST_NIGHT), Translator())
    (line,) = [line for line in text.splitlines() if line.startswith("Migration")]
    assert "07-15 to 07-17 at 2 stations: 1,200 " in line
    # Laying on 20 or 21 July, and 122 degree-days at 14.8 a day.
    assert "Hatching: 07-28 to 07-29." in line


def test_bulletin_marks_missed_nights_and_unobserved_weeks(office):
    def get_week(last_night):
        bulletin = load_bulletin(office.database, office.config, last_night)
        return render_bulletin_text(bulletin, Translator()).splitlines()[3]

    assert get_week(LAST_NIGHT).startswith("This week: 14.")
    assert get_week(LAST_NIGHT + timedelta(2)).startswith("This week: at least 10.")
    assert get_week(LAST_NIGHT + timedelta(9)).startswith("This week: not observed.")


def test_bulletin_uses_manual_count(office):
    with office.database.transaction():
        office.database.counts.save_manual_count("east", LAST_NIGHT, ManualCount({"brown": 80_000}, "li", 0))
    bulletin = load_bulletin(office.database, office.config, LAST_NIGHT)
    assert bulletin.leading_sections[0].get_county_totals().week.current.total == 80_013


@pytest.mark.parametrize("language", ["en", "zh"])
def test_workbook_has_charts_and_keeps_station_name_as_text(office, language):
    name = '=HYPERLINK("x")'
    office.ingest_payloads(make_health_payload("east", name=name))
    bulletin = load_bulletin(office.database, office.config, LAST_NIGHT)
    content = io.BytesIO(render_bulletin_workbook(bulletin, Translator(language)))
    assert sum("charts/chart" in path for path in zipfile.ZipFile(content).namelist()) == 4
    cells = [cell for sheet in openpyxl.load_workbook(content) for row in sheet.rows for cell in row]
    assert {cell.data_type for cell in cells if cell.value == name} == {"s"}


def test_bulletin_command_defaults_to_latest_night(office, tmp_path):
    (tmp_path / "office.toml").write_text('[office]\nlanguage = "zh"\n')
    process = run_trapd("bulletin", "week.xlsx", cwd=tmp_path, check=True)
    assert "2025-07-14 至 2025-07-20" in process.stdout
    assert "本周诱虫量：1,216" in process.stdout
    assert openpyxl.load_workbook(tmp_path / "week.xlsx").sheetnames[0] == "周报"
