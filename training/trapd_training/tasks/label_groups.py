"""Assigns a user's labels to pest groups, or to `other`.

A station sums each pest group and raises alerts on it, so no label is guessed to be a pest.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from trapd.bundles.manifest import LATEST_FORMAT_VERSION, CounterManifest, Group, Label
from trapd.core.labels import (
    BUILTIN_TAXONOMY,
    OTHER_GROUP,
    PLANTHOPPER_GROUP,
    SubjectInfo,
    Taxonomy,
    list_pest_groups,
    select_named_subjects,
)
from trapd.core.records import UNCERTAIN
from trapd.errors import TrapdError
from trapd.station.review.labels import MAX_LABEL_COUNT, MAX_LABEL_LENGTH
from trapd.utils.arrays import Floats

log = logging.getLogger(__name__)
# As a value of `--pests`, selects every label whose group is not known.
ALL_LABELS = "all"
# As in `--pests moth=leaf_roller`.
GROUP_SEPARATOR = "="
_PLANTHOPPER_PATTERN = re.compile(
    "plant.?hopper|delphacid|[飞飛][虱蝨]|稻虱|白背|white.?back|^(?:small.?)?brown$|(?<![a-z])[ws]?bph(?![a-z])"
    "|nilaparvata|lugens|sogatella|furcifera|laodelphax|striatell",
    re.IGNORECASE,
)
# How users spell the built-in groups. Any other spelling would start a pest group.
_GROUP_PATTERNS = {
    PLANTHOPPER_GROUP: re.compile("(?:all |rice )?plant.?hoppers?|稻?飞虱(?:类|科|合计)?", re.IGNORECASE),
    OTHER_GROUP: re.compile(
        "others?|non.?(?:pest|target)s?|其[他它](?:昆虫)?|非害虫|非目标(?:昆虫)?", re.IGNORECASE
    ),
}


def normalize_group(name: str) -> str:
    """Return the built-in group that `name` spells, or else `name`."""
    return next((group for group, pattern in _GROUP_PATTERNS.items() if pattern.fullmatch(name)), name)


def assign_label_groups(
    names: Sequence[str], pest_labels: Sequence[str], pest_group: str, known: Taxonomy = MappingProxyType({})
) -> list[Label]:
    """Return a label for each of `names`: the planthoppers, each other pest group, then the rest.

    Each of `pest_labels` is `LABEL` or `GROUP=LABEL`. The former goes to `pest_group`, which is empty if the
    user named none. Other labels keep their group in `known`, and the starter's labels always keep theirs.
    """
    taxonomy = {**known, **BUILTIN_TAXONOMY}
    groups = {name: taxonomy[name].group for name in names if name in taxonomy}
    # A data set's own label `planthopper` or `other` says nothing about the group of that name.
    groups = {name: group for name, group in groups.items() if name not in (PLANTHOPPER_GROUP, OTHER_GROUP)}
    new_names = [name for name in names if name not in groups]
    if new_names and not pest_labels:
        raise TrapdError(
            f"--pests is required for labels that the starter does not have: {', '.join(new_names)}. "
            f"List the pests, as in --pests {new_names[0]}, or pass --pests {ALL_LABELS}."
        )
    pest_group = normalize_group(pest_group)
    for name, group in _parse_pests(pest_labels, names, new_names).items():
        if name in new_names or name not in BUILTIN_TAXONOMY:
            # A known pest that is listed without a group stays in its own.
            known_group = groups[name] if groups.get(name, OTHER_GROUP) != OTHER_GROUP else ""
            groups[name] = group or pest_group or known_group
        elif group and group != groups[name]:
            raise TrapdError(f"--pests puts {name} in the group {group}, but it is always in {groups[name]}.")
    groups = dict.fromkeys(new_names, OTHER_GROUP) | _fill_default_groups(groups)
    if pest_group and pest_group not in groups.values():
        log.warning("--pest-group %s has no label. The starter's labels keep their groups.", pest_group)

    group_order = [*list_pest_groups(groups[name] for name in names), OTHER_GROUP]
    ordered_names = dict.fromkeys([*(name for name in BUILTIN_TAXONOMY if name in names), *names])
    labels = [
        Label(name=name, **taxonomy.get(name, SubjectInfo(""))._replace(group=groups[name])._asdict())
        for name in sorted(ordered_names, key=lambda name: group_order.index(groups[name]))
    ]
    _check_station_limits(labels)
    return labels


def add_group_names(manifest: CounterManifest, known: Taxonomy) -> CounterManifest:
    """Return `manifest` with the names that `known` has for its groups, in a format that can hold them."""
    group_names = {label.group for label in manifest.labels} - set(manifest.label_names)
    groups = tuple(
        Group(name=name, chinese_name=info.chinese_name, scientific_name=info.scientific_name)
        for name, info in select_named_subjects(known).items()
        if name in group_names
    )
    if not groups and not any(label.chinese_name for label in manifest.labels):
        return manifest
    return manifest.model_copy(update={"groups": groups, "format_version": LATEST_FORMAT_VERSION})


def measure_pest_lengths_mm(
    labels: Sequence[Label], box_labels: Sequence[str], lengths_mm: Floats
) -> tuple[float, float]:
    """Return the range of the central 90% of each pest group's boxes, since any may dominate a night."""
    group_by_label = {label.name: label.group for label in labels}
    box_groups = np.array([group_by_label[name] for name in box_labels])
    quantiles = [
        np.quantile(lengths_mm[box_groups == group], [0.05, 0.95]) for group in list_pest_groups(box_groups)
    ]
    return float(np.min(quantiles)), float(np.max(quantiles))


def describe_groups(labels: Sequence[Label]) -> str:
    """Return a sentence for each group, which lists its labels."""

    def join_members(group: str) -> str:
        return ", ".join(label.name for label in labels if label.group == group) or "none"

    groups = list_pest_groups(label.group for label in labels)
    sentences = [f"Labels in the {group} total: {join_members(group)}." for group in groups]
    return " ".join([*sentences, f"Other labels: {join_members(OTHER_GROUP)}"])


def _parse_pests(
    pest_labels: Sequence[str], names: Sequence[str], new_names: Sequence[str]
) -> dict[str, str]:
    """Return the group of each listed label, or an empty string if none is given."""
    listed: dict[str, str] = {}
    wildcard_groups = {}
    for item in pest_labels:
        group, _, name = ("", "", item) if item in names else item.rpartition(GROUP_SEPARATOR)
        group = normalize_group(group)
        if name == ALL_LABELS:
            wildcard_groups = dict.fromkeys(new_names, group)
        elif name not in names:
            raise TrapdError(f"--pests has the unknown label {name}. The labels are: {', '.join(names)}.")
        elif listed.setdefault(name, group) != group:
            raise TrapdError(f"--pests lists {name} twice, for different groups. A label is in one group.")
    planthoppers = list(filter(_PLANTHOPPER_PATTERN.search, wildcard_groups))
    if len(planthoppers) < len(wildcard_groups):
        # `all` must not add planthoppers into the total of other pests.
        wildcard_groups |= dict.fromkeys(planthoppers, PLANTHOPPER_GROUP)
    return wildcard_groups | listed


def _fill_default_groups(groups: Mapping[str, str]) -> dict[str, str]:
    """Give a group to each pest whose group is empty.

    Beside planthoppers, a pest with another name gets a total of its own. If nothing tells the pests apart,
    they share the default total.
    """
    pests = [name for name, group in groups.items() if not group]
    planthoppers = [name for name in pests if _PLANTHOPPER_PATTERN.search(name)]
    if pests and not planthoppers and PLANTHOPPER_GROUP not in groups.values():
        log.warning(
            "These labels are reported as the %s total: %s. If they are other pests, pass --pest-group NAME.",
            PLANTHOPPER_GROUP,
            ", ".join(pests),
        )
        planthoppers = pests
    if separate_pests := [name for name in pests if name not in planthoppers]:
        log.warning(
            "Each of these labels has its own total, and needs its own threshold: %s. "
            "If they are planthoppers, pass --pest-group %s.",
            ", ".join(separate_pests),
            PLANTHOPPER_GROUP,
        )
    return {
        name: group or (PLANTHOPPER_GROUP if name in planthoppers else name) for name, group in groups.items()
    }


def _check_station_limits(labels: Sequence[Label]) -> None:
    if labels[0].group == OTHER_GROUP:
        raise TrapdError(
            "No label is a pest. List the pests with --pests, "
            f"and use a --pest-group other than `{OTHER_GROUP}`."
        )
    if len(labels) >= MAX_LABEL_COUNT:
        raise TrapdError(f"The images have {len(labels)} labels; the maximum is {MAX_LABEL_COUNT - 1}.")
    for label in labels:
        for kind, name in (("label", label.name), ("group", label.group)):
            if len(name) > MAX_LABEL_LENGTH or name == UNCERTAIN:
                raise TrapdError(
                    f"Invalid {kind} {name}: a {kind} has at most {MAX_LABEL_LENGTH} characters, "
                    f"and `{UNCERTAIN}` is reserved."
                )
        # Labels and groups share a namespace in counts, so a group may be named only after its sole member.
        members = [member for member in labels if member.group == label.name]
        if (members or label.name == OTHER_GROUP) and members != [label]:
            raise TrapdError(
                f"{label.name} is both a label and a group. Rename the label, or pass --pest-group."
            )
        if label.group in BUILTIN_TAXONOMY.keys() - {PLANTHOPPER_GROUP, OTHER_GROUP}:
            raise TrapdError(f"The group {label.group} has the name of a starter's label. Choose another.")
