"""The groups and names of the labels that a station's models and technicians have defined."""

import json
from sqlite3 import Connection

from trapd.core.labels import BUILTIN_TAXONOMY, SubjectInfo, build_taxonomy
from trapd.core.records import LabelChange, ModelMetadata, NewLabel
from trapd.station.db import reviews, sweeps
from trapd.station.db.serialization import decode_model
from trapd.utils.sqlite import read_state, write_state

# The site labels that have a name, and the groups that technicians created.
_SITE_SUBJECTS_KEY = "site_subjects"


def load_taxonomy(connection: Connection, model: ModelMetadata | None = None) -> dict[str, SubjectInfo]:
    """Return the entries of the stored models, the site labels and `model`, in rising precedence."""
    rows = connection.execute("SELECT facts FROM models ORDER BY rowid")
    stored_models = [decode_model(json.loads(facts)) for (facts,) in rows]
    site = ModelMetadata("", reviews.load_site_labels(connection), None, _load_site_subjects(connection))
    taxonomy: dict[str, SubjectInfo] = {}
    for source in filter(None, (*stored_models, site, model)):
        # A source without a subject's names keeps those of an earlier one.
        taxonomy |= build_taxonomy(source.groups, {**taxonomy, **source.named_subjects, **BUILTIN_TAXONOMY})
    return taxonomy


def load_learnable_labels(connection: Connection, model: ModelMetadata) -> dict[str, str]:
    """Return the site labels that `model` may learn, each mapped to its group.

    A label in a group that only an earlier model had would take insects out of the totals now monitored.
    """
    groups = {*model.groups.values(), *_load_site_subjects(connection)}
    return {name: group for name, group in reviews.load_site_labels(connection).items() if group in groups}


def save_site_label(connection: Connection, event: NewLabel | LabelChange) -> None:
    """Store the names that `event` gives a site label, and its group if no model has that."""
    subjects = _load_site_subjects(connection)
    name, group = (
        (event.name, event.group) if isinstance(event, NewLabel) else (event.new_name, event.new_group)
    )
    subjects.pop(event.name, None)
    if group and group not in {*BUILTIN_TAXONOMY, *sweeps.load_model_labels(connection).values()}:
        subjects[group] = SubjectInfo(group)
    if group and (event.chinese_name or event.scientific_name):
        subjects[name] = SubjectInfo(group, event.chinese_name, event.scientific_name)
    write_state(connection, _SITE_SUBJECTS_KEY, {key: list(info) for key, info in subjects.items()} or None)


def _load_site_subjects(connection: Connection) -> dict[str, SubjectInfo]:
    stored = read_state(connection, _SITE_SUBJECTS_KEY) or {}
    return {subject: SubjectInfo(*values) for subject, values in stored.items()}
