"""The wording of a model's evaluation, for the command line and the dashboard."""

from trapd.core.model_evaluation import HoldoutKind
from trapd.i18n import Translator, gettext_noop
from trapd.i18n.display_names import get_label_name
from trapd.office.fleet.model_store import ModelRecord

HOLDOUT_NAMES: dict[HoldoutKind, str] = {
    "stations": gettext_noop("Held-out stations"),
    "nights": gettext_noop("Held-out nights"),
    "insects": gettext_noop("Held-out insects of the same nights"),
}


def describe_verdict(record: ModelRecord, _: Translator) -> str:
    if record.is_recommended is None:
        return _("Not evaluated.")
    if record.is_recommended:
        return _("Recommended: it is better than {model}.", model=record.baseline_id)
    labels = dict.fromkeys(
        label for evaluation in record.evaluations for label in evaluation.regressed_labels
    )
    if labels:
        names = ", ".join(get_label_name(label, _) for label in labels)
        return _("Not recommended: it is worse at {names}. Review more of those.", names=names)
    if any(evaluation.is_regression for evaluation in record.evaluations):
        return _("Not recommended: it is worse than {model}.", model=record.baseline_id)
    return _("Not recommended: it is no clear gain. Review more insects.")


def format_score(score: float | None) -> str:
    return "–" if score is None else f"{score:.2f}"
