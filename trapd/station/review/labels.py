"""Validates changes to the site labels, and submits them to the writer."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from sqlite3 import Connection
from typing import NamedTuple
from uuid import uuid4

from trapd.bundles.registry import ModelRegistry
from trapd.core.labels import (
    BUILTIN_TAXONOMY,
    MAX_CHINESE_NAME_LENGTH,
    MAX_SCIENTIFIC_NAME_LENGTH,
    SubjectInfo,
    Taxonomy,
)
from trapd.core.records import WITHDRAWN, LabelChange, NewLabel
from trapd.i18n import LANGUAGES, LocalizedError, Translator
from trapd.i18n.display_names import get_label_name
from trapd.station.db import reviews, sweeps
from trapd.station.db.database import Database
from trapd.station.db.taxonomy import load_taxonomy
from trapd.station.results.writer import DurableWriter
from trapd.station.review.queries import ReviewQueries

MAX_LABEL_COUNT = 50
MAX_LABEL_LENGTH = 40


class LabelDetails(NamedTuple):
    """The optional fields of a label's form, as they were typed."""

    chinese_name: str = ""
    scientific_name: str = ""
    # A pest group to create for the label.
    new_group: str = ""

    @classmethod
    def from_form(cls, form: Mapping[str, str]) -> "LabelDetails":
        return cls(*(form.get(name, "") for name in cls._fields))


_NO_DETAILS = LabelDetails()


class LabelService:
    """Every method raises LocalizedError if the request is invalid or cannot be stored."""

    def __init__(
        self,
        database: Database,
        writer: DurableWriter,
        queries: ReviewQueries,
        registry: ModelRegistry,
        threshold_names: Collection[str],
        get_time_s: Callable[[], float],
    ) -> None:
        self._database = database
        self._writer = writer
        self._queries = queries
        self._registry = registry
        # Replaced when the office changes the thresholds.
        self.threshold_names = threshold_names
        self._get_time_s = get_time_s

    def add_label(self, name: str, group: str, details: LabelDetails = _NO_DETAILS) -> str:
        """Add a site label, and return its normalized name."""
        name = _normalize_name(name)
        names = _normalize_names(details)
        with self._writer.lock, self._database.read_snapshot() as connection:
            labels = self._queries.read_labels(connection)
            group = self._resolve_group(connection, NewLabel(name, group, *names), details.new_group, labels)
            if len(labels) >= MAX_LABEL_COUNT:
                raise LocalizedError("A station can have at most {most} labels.", most=MAX_LABEL_COUNT)
            self._writer.write_review(NewLabel(name, group, *names))
        return name

    def edit_label(
        self, name: str, new_name: str, new_group: str, details: LabelDetails = _NO_DETAILS
    ) -> None:
        """Rename and regroup the site label `name`, in all of its annotations too."""
        new_name = _normalize_name(new_name)
        names = _normalize_names(details)
        with self._lock_label(name) as connection:
            labels = self._queries.read_labels(connection)
            label = NewLabel(new_name, new_group, *names)
            new_group = self._resolve_group(connection, label, details.new_group, labels, replaced_name=name)
            if (new_name, new_group) == (name, labels[name]):
                if SubjectInfo(new_group, *names) != load_taxonomy(connection)[name]:
                    self._write_change(name, new_name, new_group, *names)
                return
            if new_name != name and _is_label_stored(connection, new_name):
                raise LocalizedError("There is a label or group called {name} already.", name=new_name)
            # A model's predictions are never rewritten, so they would keep the old name and group.
            if night := sweeps.find_first_night_with_model_label(connection, name):
                raise LocalizedError(
                    "An earlier model counted {name}. Recount the nights from {night} first.",
                    name=name,
                    night=night,
                )
            self._write_change(name, new_name, new_group, *names)

    def remove_label(self, name: str, replacement: str | None = None) -> None:
        """Remove the site label `name`. If any annotation has it, `replacement` must be another label."""
        with self._lock_label(name) as connection:
            annotation_count = reviews.count_annotations(connection).get(name, 0)
            other_labels = self._queries.read_labels(connection).keys() - {name}
            if not annotation_count:
                self._write_change(name, WITHDRAWN, None)
            elif replacement in other_labels:
                self._write_change(name, replacement, None)
            else:
                raise LocalizedError(
                    "Reviews with the label {name}: {count}. Choose the label that they get instead.",
                    name=name,
                    count=annotation_count,
                )

    @contextmanager
    def _lock_label(self, name: str) -> Iterator[Connection]:
        """Require that `name` can change, and yield a snapshot while no model or review can be added."""
        if name in self.threshold_names:
            raise LocalizedError(
                "An alert threshold uses {name}. Remove it from [alerts] thresholds first.", name=name
            )
        with self._registry.acquire_lock():
            # The daemon loads a newly installed model between sweeps, so the two models may differ.
            installed_labels = self._registry.open_active_bundle().metadata.groups
            if name in installed_labels or name in self._queries.get_model_labels():
                raise LocalizedError(
                    "The model in use has learned {name}. Go back to a model without it first.", name=name
                )
            with self._writer.lock, self._database.read_snapshot() as connection:
                if name not in reviews.load_site_labels(connection):
                    raise LocalizedError("There is no label called {name}. Load the page again.", name=name)
                yield connection

    def _resolve_group(
        self,
        connection: Connection,
        label: NewLabel,
        new_group: str,
        labels: Mapping[str, str],
        replaced_name: str = "",
    ) -> str:
        """Return the group of `label`, or `new_group` unless it is blank. Require unique names."""
        taxonomy = load_taxonomy(connection)
        subjects = [*(labels.keys() - {replaced_name}), *labels.values()]
        for name in filter(None, (label.name, label.chinese_name)):
            _require_unique_name(name, subjects, taxonomy)
        if not new_group.strip():
            _require_group(label.group, labels)
            if label.group in labels:
                raise LocalizedError(
                    "{name} is one label's own total. Choose another group.", name=label.group
                )
            return label.group
        new_group = _normalize_name(new_group)
        _require_unique_name(new_group, [*subjects, *BUILTIN_TAXONOMY, label.name], taxonomy)
        return new_group

    def _write_change(self, name: str, new_name: str, new_group: str | None, *names: str | None) -> None:
        change = LabelChange(str(uuid4()), self._get_time_s(), name, new_name, new_group, *names)
        self._writer.write_review(change)


def require_label(connection: Connection, queries: ReviewQueries, label: str) -> None:
    """Raise LocalizedError unless a technician can assign `label`."""
    if not is_label_assignable(connection, queries, label):
        raise LocalizedError("There is no label called {name}. Load the page again.", name=label)


def is_label_assignable(connection: Connection, queries: ReviewQueries, label: str) -> bool:
    return label in queries.read_labels(connection) or _is_label_stored(connection, label)


def _is_label_stored(connection: Connection, label: str) -> bool:
    """Return whether `label` is an earlier model's, and some night still has it."""
    if label not in sweeps.load_model_labels(connection):
        return False
    return label in reviews.count_annotations(connection) or bool(
        sweeps.find_first_night_with_model_label(connection, label)
    )


def _normalize_names(details: LabelDetails) -> tuple[str | None, str | None]:
    """Return the Chinese and the scientific name, or None for one that is blank."""
    chinese_name = details.chinese_name.strip()
    scientific_name = details.scientific_name.strip()
    return (
        _normalize_name(chinese_name, MAX_CHINESE_NAME_LENGTH) if chinese_name else None,
        _normalize_name(scientific_name, MAX_SCIENTIFIC_NAME_LENGTH) if scientific_name else None,
    )


def _normalize_name(name: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    name = " ".join(unicodedata.normalize("NFKC", name).split())
    if not (0 < len(name) <= max_length and name.isprintable() and any(map(str.isalnum, name))):
        raise LocalizedError("Give a name of 1 to {most} characters.", most=max_length)
    return name


def _require_group(group: str, labels: Mapping[str, str]) -> None:
    if group not in labels.values():
        raise LocalizedError("There is no group called {name}.", name=group)


def _require_unique_name(name: str, existing_names: Iterable[str], taxonomy: Taxonomy) -> None:
    """Raise LocalizedError if `name` resembles one of `existing_names`, or its display name."""
    translators = [Translator(language).with_taxonomy(taxonomy) for language in LANGUAGES]
    spellings = set()
    for existing in existing_names:
        spellings.add(_fold_name(existing))
        spellings.update(_fold_name(get_label_name(existing, _)) for _ in translators)
    if _fold_name(name) in spellings:
        raise LocalizedError("There is a label or group called {name} already.", name=name)


def _fold_name(name: str) -> str:
    """Return `name` without case, spaces or punctuation, for comparison."""
    return "".join(filter(str.isalnum, name.casefold()))
