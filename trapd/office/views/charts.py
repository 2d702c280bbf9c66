"""Lays out bar charts for the templates. Positions are percentages, so that a chart fits any width."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from itertools import chain
from typing import NamedTuple

from trapd.core.effective_counts import ORIGINS, CountMatrix
from trapd.core.periods import Period, PeriodComparison
from trapd.core.schedule import DAY

# As many as fit on a phone.
MAX_DATE_TICKS = 6
MAX_VALUE_STEPS = 5
_MANUAL_ORIGIN = 1 + ORIGINS.index("manual")


class Bar(NamedTuple):
    period: Period
    # None if not observed, which is drawn differently from 0.
    value: int | None
    is_lower_bound: bool = False
    is_manual: bool = False
    # Outside the season: neither observed nor missed.
    is_blank: bool = False

    @property
    def style(self) -> str:
        if self.value is None:
            return "blank" if self.is_blank else "gap"
        if self.is_manual:
            return "manual"
        return "lower-bound" if self.is_lower_bound else "exact"


class ValueAxis(NamedTuple):
    # Ascending from 0. The last one is the top of the chart.
    ticks: Sequence[int]
    is_logarithmic: bool = False

    def get_height(self, value: float) -> float:
        if self.is_logarithmic:
            return round(100 * math.log1p(value) / math.log1p(self.ticks[-1]), 2)
        return round(100 * value / self.ticks[-1], 2)


class Chart(NamedTuple):
    bars: Sequence[Bar]
    axis: ValueAxis
    # By CSS class: a value for each bar.
    lines: Mapping[str, Sequence[float | None]]

    def get_x(self, index: float) -> float:
        """Return the left edge of the bar at `index`."""
        return round(100 * index / len(self.bars), 3)

    def list_date_ticks(self) -> list[tuple[float, date]]:
        indices = select_tick_indices([bar.period.first for bar in self.bars])
        return [(self.get_x(index + 0.5), self.bars[index].period.first) for index in indices]

    def format_line_path(self, name: str) -> str:
        """Return the SVG path of a line, one unit for each bar. It breaks where it has no value."""
        commands = []
        is_drawing = False
        for index, value in enumerate(self.lines[name]):
            if value is not None:
                point = f"{index + 0.5} {100 - self.axis.get_height(value):.2f}"
                # With round caps, the empty segment shows a value that has no neighbour.
                commands.append(f"L{point}" if is_drawing else f"M{point}h0")
            is_drawing = value is not None
        return "".join(commands)

    def format_bar_paths(self, min_height: float = 3) -> dict[str, str]:
        """Return an SVG path for each style of bar, one unit for each bar. A count of 0 stays visible."""
        paths: dict[str, str] = {}
        for index, bar in enumerate(self.bars):
            height = 100 if bar.value is None else max(self.axis.get_height(bar.value), min_height)
            paths[bar.style] = paths.get(bar.style, "") + f"M{index}.1 100h.8v-{height}h-.8z"
        return paths


def build_chart(
    bars: Sequence[Bar],
    lines: Mapping[str, Sequence[float | None]] | None = None,
    axis: ValueAxis | None = None,
) -> Chart:
    """Return a chart without the lines that have no value. By default, its axis fits the bars."""
    lines = {name: line for name, line in (lines or {}).items() if any(value is not None for value in line)}
    return Chart(bars, axis or build_axis(bar.value for bar in bars), lines)


def build_comparison_chart(
    periods: Sequence[Period], comparisons: Sequence[PeriodComparison], is_logarithmic: bool
) -> Chart:
    """Return the sums as bars, with lines for last year and, if it covers more than that, for the mean."""
    bars = [
        Bar(period, current.total, current.is_lower_bound, is_blank=not current.night_count)
        for period, (current, *_) in zip(periods, comparisons, strict=True)
    ]
    lines: dict[str, Sequence[float | None]] = {"last-year": [item.last_year.total for item in comparisons]}
    if any(item.mean_year_count > 1 for item in comparisons):
        lines["mean"] = [item.mean for item in comparisons]
    values = chain((bar.value for bar in bars), *lines.values())
    return build_chart(bars, lines, build_axis(values, is_logarithmic))


def build_axis(values: Iterable[float | None], is_logarithmic: bool = False) -> ValueAxis:
    """Return an axis with round ticks from 0 to at least the highest of `values`."""
    highest = max([1, *filter(None, values)])
    if is_logarithmic:
        exponents = range(1, max(math.ceil(math.log10(highest)), 1) + 1)
        return ValueAxis([0, *(10**exponent for exponent in exponents)], is_logarithmic=True)
    step = int(round_up_step(max(highest / MAX_VALUE_STEPS, 1)))
    return ValueAxis(range(0, math.ceil(highest / step) * step + 1, step))


def round_up_step(minimum: float) -> float:
    """Return the least power of ten times 1, 2 or 5 that is at least `minimum`."""
    magnitude = 10.0 ** math.floor(math.log10(minimum))
    return next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= minimum)


def select_tick_indices(days: Sequence[date]) -> Sequence[int]:
    """Return the indices to label: the starts of months if there are enough, and otherwise evenly spaced."""
    month_starts = [index for index in range(1, len(days)) if days[index].month != days[index - 1].month]
    if len(month_starts) >= MAX_DATE_TICKS // 2 and len(days) > 2 * MAX_DATE_TICKS:
        return month_starts[:: math.ceil(len(month_starts) / MAX_DATE_TICKS)]
    return range(len(days) - 1, -1, -math.ceil(len(days) / MAX_DATE_TICKS))[::-1]


def list_night_bars(matrix: CountMatrix, row_index: int, first_column: int = 0) -> list[Bar]:
    """Return a bar for each night of one station, from `first_column` on."""
    arrays = (matrix.counts, matrix.is_lower_bound, matrix.origins)
    columns = zip(*(array[row_index, first_column:].tolist() for array in arrays), strict=True)
    bars = []
    for index, (count, is_lower_bound, origin) in enumerate(columns, first_column):
        night = matrix.first + index * DAY
        value = None if math.isnan(count) else int(count)
        bars.append(Bar(Period(night, night), value, is_lower_bound, origin == _MANUAL_ORIGIN))
    return bars
