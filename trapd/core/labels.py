"""The group and the names of each label. A *subject* is a label or a group, and the two share a namespace."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

PLANTHOPPER_GROUP = "planthopper"
# The default label, and the group, of insects that are not pests.
OTHER_LABEL = "other_insect"
OTHER_GROUP = "other"
MAX_CHINESE_NAME_LENGTH = 40
MAX_SCIENTIFIC_NAME_LENGTH = 80
_Value = TypeVar("_Value")


class SubjectInfo(NamedTuple):
    # A group's own group is itself.
    group: str
    chinese_name: str | None = None
    scientific_name: str | None = None


# By subject.
Taxonomy = Mapping[str, SubjectInfo]

# Every station and office knows these, so no message repeats them. `zh.po` has their Chinese names.
BUILTIN_TAXONOMY: Taxonomy = {
    PLANTHOPPER_GROUP: SubjectInfo(PLANTHOPPER_GROUP),
    "brown": SubjectInfo(PLANTHOPPER_GROUP, scientific_name="Nilaparvata lugens"),
    "white_backed": SubjectInfo(PLANTHOPPER_GROUP, scientific_name="Sogatella furcifera"),
    "small_brown": SubjectInfo(PLANTHOPPER_GROUP, scientific_name="Laodelphax striatellus"),
    "other_planthopper": SubjectInfo(PLANTHOPPER_GROUP),
    OTHER_GROUP: SubjectInfo(OTHER_GROUP),
    OTHER_LABEL: SubjectInfo(OTHER_GROUP),
}


def build_taxonomy(groups: Mapping[str, str], known: Taxonomy) -> dict[str, SubjectInfo]:
    """Return an entry for each label in `groups` and for its group, with any names that `known` has."""
    subject_groups = {group: group for group in groups.values()} | dict(groups)
    return {
        subject: known.get(subject, SubjectInfo(group))._replace(group=group)
        for subject, group in subject_groups.items()
    }


def select_custom_subjects(taxonomy: Taxonomy) -> dict[str, SubjectInfo]:
    """Return the entries other than built-in subjects in their usual groups."""
    return {
        subject: info
        for subject, info in taxonomy.items()
        if subject not in BUILTIN_TAXONOMY or BUILTIN_TAXONOMY[subject].group != info.group
    }


def select_named_subjects(taxonomy: Taxonomy) -> dict[str, SubjectInfo]:
    """Return the entries that have a name. Those of the built-in subjects are fixed."""
    return {
        subject: info
        for subject, info in taxonomy.items()
        if subject not in BUILTIN_TAXONOMY and (info.chinese_name or info.scientific_name)
    }


def sort_by_group(values: Mapping[str, _Value]) -> dict[str, _Value]:
    """Return `values`, which are by group, with the planthoppers first and `OTHER_GROUP` last.

    An office of release 0.1.0 takes a message's first group for the planthopper total.
    """
    groups = sorted(values, key=lambda group: (group != PLANTHOPPER_GROUP, group == OTHER_GROUP))
    return {group: values[group] for group in groups}


def list_member_labels(taxonomy: Taxonomy, group: str) -> list[str]:
    """Return the labels of `group`. One with no others has a label of its own name."""
    return [subject for subject, info in taxonomy.items() if info.group == group != subject] or [group]


def list_pest_groups(groups: Iterable[str]) -> list[str]:
    """Return the distinct `groups` but `OTHER_GROUP`, the planthoppers first."""
    return [group for group in sort_by_group(dict.fromkeys(groups)) if group != OTHER_GROUP]


def list_extra_pest_groups(taxonomy: Taxonomy) -> list[str]:
    """Return the pest groups other than the planthoppers."""
    groups = list_pest_groups(info.group for info in taxonomy.values())
    return [group for group in groups if group != PLANTHOPPER_GROUP]
