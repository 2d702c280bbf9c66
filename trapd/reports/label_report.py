"""The `Labels` table: the group and the names of each label and group in a workbook."""

from collections.abc import Collection

from trapd.core.labels import BUILTIN_TAXONOMY
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name, get_scientific_name
from trapd.reports.spreadsheet import Cell, Table


def build_label_tables(subjects: Collection[str], _: Translator) -> list[Table]:
    """Return the table, or none if all `subjects` are built in."""
    taxonomy = {**BUILTIN_TAXONOMY, **_.get_taxonomy()}
    if all(subject in BUILTIN_TAXONOMY or subject not in taxonomy for subject in subjects):
        return []
    chinese = Translator("zh").with_taxonomy(taxonomy)
    rows: list[list[Cell]] = [
        [
            subject,
            get_label_name(taxonomy[subject].group, _),
            get_label_name(subject, chinese)
            if subject in BUILTIN_TAXONOMY
            else taxonomy[subject].chinese_name,
            get_scientific_name(subject, _),
        ]
        for subject in subjects
        if subject in taxonomy
    ]
    return [Table(_("Labels"), [_("Label"), _("Group"), _("Chinese name"), _("Scientific name")], rows)]
