"""The groups' totals and the labels' names in the output of `trapd count`."""

from collections.abc import Mapping

from trapd.core.labels import list_pest_groups, select_named_subjects
from trapd.core.records import ModelMetadata


def format_counts(counts: Mapping[str, int], model: ModelMetadata) -> str:
    """Return each label's count, then each pest group's total if the model has several."""
    text = ", ".join(f"{label} {count}" for label, count in counts.items())
    pest_groups = list_pest_groups(model.groups.values())
    if len(pest_groups) < 2:
        return text
    totals = model.sum_by_group(counts)
    return f"{text}; totals: " + ", ".join(f"{group} {totals[group]}" for group in pest_groups)


def list_name_lines(model: ModelMetadata) -> list[str]:
    """Return a line for each label and group that the model gives a Chinese or a scientific name."""
    return [
        f"{subject}: " + ", ".join(filter(None, (info.chinese_name, info.scientific_name)))
        for subject, info in select_named_subjects(model.taxonomy).items()
    ]
