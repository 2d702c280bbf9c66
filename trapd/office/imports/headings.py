"""Recognizes the columns of a table of counts by their Chinese or English headings."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from trapd.core.labels import BUILTIN_TAXONOMY, Taxonomy
from trapd.utils.table_cells import format_cell, normalize_heading
from trapd.utils.table_reader import Cell, TableError

Role = Literal["station", "date", "year", "month", "day", "time", "species", "count", "status"]
Part = Literal["total", "female", "male"]

# Each pattern matches a normalized heading. It may be repeated, as in the bilingual "日期 Date".
_ROLE_PATTERNS: dict[Role, str] = {
    "station": "(?:station|site|location|trap|lamp)(?:id|name|code|no|number)?"
    "|(?:测报|监测|观测|调查|灯诱|诱测)?(?:站点?|地?点|点位|灯)(?:名称?|编?号|代码|id)?|台站",
    "date": "(?:survey|observation|trap|catch|sampling|collection)?date|night(?:of)?|datetime"
    "|(?:调查|监测|观测|诱虫|诱集|灯诱|开灯|记录)?日期|夜次|年?月日",
    "year": "year|年[份度]?",
    "month": "month|月份?",
    "day": "day|日",
    "time": "time|timestamp|(?:调查|监测|观测|诱虫)?时间",
    "species": "species|pest|insect|label|(?:害虫|昆虫)?种类|虫种|虫名|(?:害虫|昆虫)名称|物种",
    "count": "count|number|catch|(?:诱?虫|数)量|[虫头]数",
    "status": "status|状态",
}
_SUBJECT_PATTERNS = {
    "small_brown": "smallbrown(?:planthoppers?)?|sbph|l(?:aodelphax)?striatell(?:us|a)|灰稻?飞虱",
    "white_backed": "whiteback(?:ed)?(?:planthoppers?)?|wbph|s(?:ogatella)?furcifera|白背(?:稻?飞虱)?",
    "brown": "brown(?:planthoppers?)?|bph|n(?:ilaparvata)?lugens|褐稻?飞虱|稻褐飞虱|褐稻虱",
    "other_planthopper": "otherplanthoppers?|其[他它]稻?飞虱",
    "other": "allotherinsects|非飞虱|非目标昆虫",
    "other_insect": "otherinsects?|其[他它]昆虫",
    "planthopper": "(?:all|rice)?planthoppers?|稻?飞虱",
}
# A heading of counts consists of these words. Any other, such as 累计 (cumulative), changes its meaning.
_WORD_PATTERNS = _SUBJECT_PATTERNS | {
    "female": "females?|雌[虫性]?|♀|f$",
    "male": "males?|雄[虫性]?|♂|m$",
    "filler": "(?:sub)?total|sum|counts?|numbers?|num|catch(?:es)?|adults?|insects?|individuals?|species"
    "|pests?|nightly|night|daily|day|light|trap|lamp|heads?|pcs|qty|per|of|no|n"
    "|[合小总共]计|总[数量]|灯[下诱]?|诱[虫集捕]|成虫|害?虫|种类|[当每本]?日|[数量头只个台盏晚夜]",
}
_WORD_PATTERN = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _WORD_PATTERNS.items()))
_MAX_HEADING_LENGTH = 200
_SEPARATOR = r"[\W_]*"


class CountColumn(NamedTuple):
    subject: str
    part: Part


@dataclass
class Layout:
    """The meaning of a table's columns, by index."""

    roles: dict[Role, list[int]] = field(default_factory=dict)
    count_columns: dict[CountColumn, int] = field(default_factory=dict)
    ignored_headings: list[str] = field(default_factory=list)
    # The columns without a heading that follow a species, whose merged heading may have spanned them.
    unheaded_indices: list[int] = field(default_factory=list)
    # The columns of counts, if the table has columns for each station or each date.
    grouped_indices: list[int] = field(default_factory=list)

    @property
    def is_long(self) -> bool:
        """Whether the table has a row for each species, in place of a column."""
        return not self.count_columns and "species" in self.roles and "count" in self.roles

    @property
    def count_indices(self) -> list[int]:
        if self.is_long:
            return self.roles["count"][:1]
        return self.grouped_indices or list(self.count_columns.values())

    @property
    def date_indices(self) -> list[int]:
        """The one column of the date, or those of its year, if any, its month and its day."""
        if "month" in self.roles and "day" in self.roles:
            return [*self.roles.get("year", ()), *self.roles["month"], *self.roles["day"]]
        return self.roles.get("date") or self.roles.get("day") or self.roles.get("time") or []

    @property
    def key_indices(self) -> list[int]:
        """The columns that identify a row: those of its station, then of its date or else its species."""
        species_indices = self.roles.get("species", [])
        return [*self.roles.get("station", ()), *(self.date_indices or species_indices)]


@lru_cache(maxsize=2**14)
def get_role(cell: Cell) -> Role | None:
    heading = normalize_heading(cell)
    if len(heading) > _MAX_HEADING_LENGTH:
        return None
    roles = (
        role for role, pattern in _ROLE_PATTERNS.items() if re.fullmatch(f"(?:{pattern}){{1,2}}", heading)
    )
    return next(roles, None)


def parse_count_heading(heading: str, site_subjects: Mapping[str, str]) -> CountColumn | None:
    """Return what the column counts. `site_subjects` is from `index_subject_names`."""
    text = normalize_heading(heading, keep_brackets=True)
    words = _find_words(text)
    # A label's column may be under its group's heading.
    subjects = _select_subjects(words) - {"planthopper"} or _select_subjects(words)
    if len(subjects) == 1 and not _WORD_PATTERN.sub("", text):
        return CountColumn(subjects.pop(), _select_part(words))
    if text in site_subjects:
        return CountColumn(site_subjects[text], "total")
    for name, subject in site_subjects.items():
        if len(name) > 1 and name in text:
            rest = text.replace(name, "", 1)
            words = _find_words(rest)
            if not _WORD_PATTERN.sub("", rest) and not _select_subjects(words):
                return CountColumn(subject, _select_part(words))
    return None


def index_subject_names(subjects: Iterable[str], taxonomy: Taxonomy) -> dict[str, str]:
    """Return the subjects that stations have reported, by each of their names that only one of them has."""
    own_names = {normalize_heading(subject, keep_brackets=True): subject for subject in subjects}
    candidates: dict[str, set[str]] = {}
    for subject in own_names.values():
        info = taxonomy.get(subject)
        for name in filter(None, (info.chinese_name, info.scientific_name) if info else ()):
            candidates.setdefault(normalize_heading(name, keep_brackets=True), set()).add(subject)
    return {
        name: matches.pop() for name, matches in candidates.items() if name and len(matches) == 1
    } | own_names


def is_count_heading(heading: str, site_subjects: Mapping[str, str]) -> bool:
    """Return whether the heading has only the words of counts, with or without a species."""
    has_other_words = _WORD_PATTERN.sub("", normalize_heading(heading, keep_brackets=True))
    return not has_other_words or parse_count_heading(heading, site_subjects) is not None


def find_subjects(text: str) -> set[str]:
    """Return the labels and groups that `text` mentions."""
    return _select_subjects(_find_words(normalize_heading(text, keep_brackets=True)))


def find_site_subjects(text: str, site_subjects: Mapping[str, str]) -> set[str]:
    """Return the subjects that `text` mentions by a name that `find_subjects` does not know."""
    return {
        subject
        for name, subject in site_subjects.items()
        if subject not in BUILTIN_TAXONOMY
        and len(name) > 1
        and not find_subjects(name)
        # `name` is normalized, so it has no separators between its words.
        and re.search(rf"(?<![a-z]){_SEPARATOR.join(map(re.escape, name))}s?(?![a-z])", text.casefold())
    }


def is_subheading_row(row: Sequence[Cell]) -> bool:
    """Return whether the row names species or sexes, and has no values."""
    if not all(isinstance(cell, str) and not re.search(r"\d", cell) for cell in row if cell is not None):
        return False
    headings = [normalize_heading(cell, keep_brackets=True) for cell in row]
    return any(_find_words(text) - {"filler"} and not _WORD_PATTERN.sub("", text) for text in headings)


def parse_layout(columns: Mapping[int, Sequence[str]], site_subjects: Mapping[str, str]) -> Layout:
    """Return the layout of `columns`, which has the `list_heading_levels` of each column's index."""
    layout = Layout()
    for index, levels in columns.items():
        heading = " ".join(levels)
        if column := parse_count_heading(heading, site_subjects):
            if layout.count_columns.setdefault(column, index) != index:
                raise TableError(f"Two columns have the heading {heading!r}, or its synonym. Keep one.")
        elif levels and (role := get_role(levels[-1])):
            layout.roles.setdefault(role, []).append(index)
        elif heading:
            layout.ignored_headings.append(heading)
        elif index - 1 in layout.count_columns.values():
            layout.unheaded_indices.append(index)
    _check_layout(layout)
    return layout


def list_heading_levels(header_rows: Sequence[Sequence[Cell]]) -> list[list[str]]:
    """Return each column's distinct headings, from the top."""
    width = max(map(len, header_rows))
    rows = [[*map(format_cell, row), *[""] * (width - len(row))] for row in header_rows]
    columns: list[list[str]] = []
    for cells in zip(*rows, strict=True):
        column = list(cells)
        # In a CSV file, a merged heading is only above the first of its subheadings.
        if columns and any(columns[-1][1:]) and any(column) and not get_role("".join(column)):
            top_index = next(index for index, text in enumerate(column) if text)
            column[:top_index] = columns[-1][:top_index]
        columns.append(column)
    return [list(dict.fromkeys(filter(None, column))) for column in columns]


def _check_layout(layout: Layout) -> None:
    subjects = {column.subject for column in layout.count_columns}
    for heading in layout.ignored_headings:
        if find_subjects(heading) - subjects - {"planthopper"}:
            raise TableError(
                f"It is unclear whether the column {heading!r} has one species' count of each night. "
                "If so, shorten its heading to the species' name. Otherwise delete it."
            )
    for subject in subjects:
        parts = {column.part for column in layout.count_columns if column.subject == subject}
        if parts in ({"female"}, {"male"}):
            raise TableError(f"{subject} has a column for only one sex. Add the other's, or the total's.")
    is_split_date = "month" in layout.roles and "day" in layout.roles
    if len(layout.date_indices) > (2 + ("year" in layout.roles) if is_split_date else 1):
        raise TableError("Several columns have dates. Keep the one with the night's date.")


def _find_words(text: str) -> set[str]:
    return {str(match.lastgroup) for match in _WORD_PATTERN.finditer(text)}


def _select_part(words: Collection[str]) -> Part:
    sexes: list[Part] = [sex for sex in ("female", "male") if sex in words]
    return sexes[0] if len(sexes) == 1 else "total"


def _select_subjects(words: Collection[str]) -> set[str]:
    return set(words).intersection(_SUBJECT_PATTERNS)
