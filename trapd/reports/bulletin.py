"""The weekly bulletin's content, and its text. A species' sums include no other species."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from trapd.core.forecast import Forecast, StageDates
from trapd.core.labels import Taxonomy
from trapd.core.peaks import MIGRANT_LABELS, Peak
from trapd.core.periods import Period, PeriodComparison, PeriodSum, PeriodTable
from trapd.i18n import Translator
from trapd.i18n.display_names import get_full_label_name, get_label_name
from trapd.reports.forecast_text import (
    describe_forecast_basis,
    format_date_range,
    format_stage_dates,
    get_scouting_note,
)

LEADING_LABELS = ("brown", "white_backed")
LOOKALIKE_LABELS = ("small_brown", "other_planthopper")
# Stations' peaks are reported as one migration if their peak nights are this close to the earliest one.
MAX_PEAK_NIGHT_SPREAD = timedelta(days=5)


class BulletinPeak(NamedTuple):
    station_id: str
    peak: Peak
    forecast: Forecast | None


class Totals(NamedTuple):
    week: PeriodComparison
    previous_week: PeriodComparison
    season: PeriodComparison


@dataclass(frozen=True)
class SpeciesSection:
    label: str
    # The periods of `Totals`, then the recent pentads. A look-alike has no pentads and no earlier years.
    sums: PeriodTable
    # Loads other periods of the same stations. Only the workbook needs them.
    load_sums: Callable[[Sequence[Period]], PeriodTable]
    # The stations with the highest counts of the week, in descending order.
    top_station_ids: Sequence[str] = ()
    # The recent peaks, by ascending peak night.
    peaks: Sequence[BulletinPeak] = ()

    def get_county_totals(self) -> Totals:
        return Totals(*self.sums.get_county_row()[: len(Totals._fields)])

    def get_station_totals(self, station_id: str) -> Totals:
        return Totals(*self.sums.get_station_row(station_id)[: len(Totals._fields)])

    def list_recent_pentads(self) -> list[tuple[Period, PeriodComparison]]:
        return list(zip(self.sums.periods, self.sums.get_county_row(), strict=True))[len(Totals._fields) :]


@dataclass(frozen=True)
class Bulletin:
    week: Period
    # From the season's first night to the week's last.
    season: Period
    # By station id.
    station_names: Mapping[str, str]
    leading_sections: Sequence[SpeciesSection]
    lookalike_sections: Sequence[SpeciesSection]
    # The pest groups other than the planthoppers.
    group_sections: Sequence[SpeciesSection] = ()
    taxonomy: Taxonomy = field(default_factory=dict)

    def get_station_name(self, station_id: str) -> str:
        return self.station_names.get(station_id, station_id)


def render_bulletin_text(bulletin: Bulletin, _: Translator) -> str:
    """Return plain text with one paragraph on each line, to paste into a document or a chat."""
    _ = _.with_taxonomy(bulletin.taxonomy)
    title = _(
        "Rice planthopper light trap bulletin, {first} to {last}",
        first=bulletin.week.first.isoformat(),
        last=bulletin.week.last.isoformat(),
    )
    blocks = [[title]]
    for section in bulletin.leading_sections:
        blocks.append([get_label_name(section.label, _), *_describe_species(bulletin, section, _)])
    if bulletin.lookalike_sections:
        heading = _("Similar species, not included above")
        blocks.append([heading, *(_describe_lookalike(item, _) for item in bulletin.lookalike_sections)])
    for section in bulletin.group_sections:
        blocks.append([get_full_label_name(section.label, _), *_describe_species(bulletin, section, _)])
    method = _(
        "Counts are from images, with any reviews, manual counts and imported counts. Ratios compare only "
        "stations that observed a similar number of nights in both periods."
    )
    blocks.append([get_scouting_note(_), method])
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _describe_species(bulletin: Bulletin, section: SpeciesSection, _: Translator) -> Iterator[str]:
    totals = section.get_county_totals()
    yield _join_sentences(
        _,
        _(
            "This week: {total}. The week before: {previous}.",
            total=_format_sum(totals.week.current, _),
            previous=_format_sum(totals.previous_week.current, _),
        ),
        *_describe_coverage(section, totals.week.current, _),
        *_describe_comparison(totals.week, _),
    )
    yield from _describe_top_stations(bulletin, section, _)
    yield _join_sentences(
        _,
        _(
            "Since {first}: {total}.",
            first=f"{bulletin.season.first:%m-%d}",
            total=_format_sum(totals.season.current, _),
        ),
        *_describe_comparison(totals.season, _),
    )
    sums = (
        _("{name}: {total}", name=format_date_range(*period, _), total=_format_sum(item.current, _))
        for period, item in section.list_recent_pentads()
    )
    yield _("By pentad: {sums}.", sums=_("; ").join(sums))
    for peaks in _group_peaks(section.peaks):
        forecast = [_describe_forecast(peaks, _)] if section.label in MIGRANT_LABELS else []
        yield _join_sentences(_, *_describe_migration(bulletin, peaks, _), *forecast)
    if not section.peaks and totals.week.current.total is not None:
        yield _("No recent migration peak was found.")


def _describe_lookalike(section: SpeciesSection, _: Translator) -> str:
    totals = section.get_county_totals()
    return _(
        "{species}: {week} this week, and {season} this season.",
        species=get_label_name(section.label, _),
        week=_format_sum(totals.week.current, _),
        season=_format_sum(totals.season.current, _),
    )


def _describe_coverage(section: SpeciesSection, week: PeriodSum, _: Translator) -> Iterator[str]:
    station_count = len(section.sums.station_ids)
    if week.is_lower_bound:
        yield _(
            "Stations: {station_count}. Of their {night_count} nights, {missed_count} were missed and "
            "{partial_count} were partial.",
            station_count=station_count,
            night_count=week.night_count,
            missed_count=week.missed_count,
            partial_count=week.partial_count,
        )
    elif week.total is not None:
        yield _("Stations: {station_count}, with every night complete.", station_count=station_count)


def _describe_comparison(comparison: PeriodComparison, _: Translator) -> Iterator[str]:
    if comparison.last_year.total is not None:
        total = _format_sum(comparison.last_year, _)
        yield _("The same dates last year: {total}.", total=_add_ratio(total, comparison.last_year_ratio, _))
    # A mean of last year alone would repeat the previous sentence.
    if comparison.mean is not None and (comparison.mean_year_count > 1 or comparison.last_year.total is None):
        mean = _format_count(round(comparison.mean), comparison.is_mean_lower_bound, _)
        yield _(
            "The {year_count}-year mean: {total}.",
            year_count=comparison.mean_year_count,
            total=_add_ratio(mean, comparison.mean_ratio, _),
        )


def _describe_top_stations(bulletin: Bulletin, section: SpeciesSection, _: Translator) -> Iterator[str]:
    entries = [
        _(
            "{name}: {total}",
            name=bulletin.get_station_name(station_id),
            total=_format_sum(section.get_station_totals(station_id).week.current, _),
        )
        for station_id in section.top_station_ids
    ]
    if entries and len(section.sums.station_ids) > 1:
        yield _("Highest this week: {stations}.", stations=_("; ").join(entries))


def _group_peaks(peaks: Sequence[BulletinPeak]) -> list[list[BulletinPeak]]:
    """Return the peaks of each migration. `peaks` are in ascending order of their peak nights."""
    groups: list[list[BulletinPeak]] = []
    for item in peaks:
        if not groups or item.peak.peak_night - groups[-1][0].peak.peak_night > MAX_PEAK_NIGHT_SPREAD:
            groups.append([])
        groups[-1].append(item)
    return groups


def _describe_migration(bulletin: Bulletin, items: Sequence[BulletinPeak], _: Translator) -> Iterator[str]:
    peaks = [item.peak for item in items]
    is_lower_bound = any(peak.is_lower_bound or peak.is_ongoing for peak in peaks)
    yield _.ngettext(
        "Migration peak of {dates} at {count} station: {total} in all.",
        "Migration peak of {dates} at {count} stations: {total} in all.",
        len({item.station_id for item in items}),
        dates=format_date_range(min(peak.start for peak in peaks), max(peak.end for peak in peaks), _),
        total=_format_count(sum(peak.total for peak in peaks), is_lower_bound, _),
    )
    highest = max(items, key=lambda item: item.peak.peak_count or 0)
    if highest.peak.peak_count:
        yield _(
            "Largest peak night: {night} at {station}, with {total}.",
            night=f"{highest.peak.peak_night:%m-%d}",
            station=bulletin.get_station_name(highest.station_id),
            total=f"{highest.peak.peak_count:,}",
        )
    if any(peak.is_ongoing for peak in peaks):
        yield _("It has not ended, so these figures may change.")


def _describe_forecast(items: Sequence[BulletinPeak], _: Translator) -> str:
    forecasts = [item.forecast for item in items if item.forecast and item.forecast.hatching.first]
    if not forecasts:
        return describe_forecast_basis(items[0].forecast, _)
    return _(
        "Hatching: {hatching}. Young nymphs: {young_nymphs}.",
        hatching=format_stage_dates(_merge_stages([forecast.hatching for forecast in forecasts]), _),
        young_nymphs=format_stage_dates(_merge_stages([forecast.young_nymphs for forecast in forecasts]), _),
    )


def _merge_stages(stages: Sequence[StageDates]) -> StageDates:
    """Return the range that contains all `stages`. It has no end if one of them has none."""
    first_dates = [stage.first for stage in stages if stage.first]
    last_dates = [stage.last for stage in stages if stage.last]
    last = max(last_dates) if len(last_dates) == len(stages) else None
    return StageDates(min(first_dates, default=None), None, last)


def _add_ratio(total: str, ratio: float | None, _: Translator) -> str:
    if ratio is None:
        return total
    return _("{total} (this year is {ratio} times that)", total=total, ratio=f"{ratio:,.2f}")


def _format_sum(period_sum: PeriodSum, _: Translator) -> str:
    if period_sum.total is None:
        return _("not observed")
    return _format_count(period_sum.total, period_sum.is_lower_bound, _)


def _format_count(count: int, is_lower_bound: bool, _: Translator) -> str:
    if is_lower_bound:
        return _("at least {total}", total=f"{count:,}")
    return f"{count:,}"


def _join_sentences(_: Translator, *sentences: str) -> str:
    return ("" if _.language == "zh" else " ").join(sentences)
