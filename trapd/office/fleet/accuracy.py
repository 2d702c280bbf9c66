"""Each model's accuracy over time. Only audits count: other reviews are no random sample."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import date, timedelta
from typing import NamedTuple

from trapd.core.model_evaluation import AuditedInsect, AuditTotals, estimate_audit_totals
from trapd.core.records import WITHDRAWN
from trapd.office.db import OfficeDatabase


class ModelAccuracy(NamedTuple):
    model_id: str
    # By the week's Monday, in ascending order.
    weeks: dict[date, AuditTotals]

    @property
    def total(self) -> AuditTotals:
        return sum(self.weeks.values(), AuditTotals())


def load_model_accuracies(
    database: OfficeDatabase, groups: Mapping[str, str], first_nights: Mapping[str, date]
) -> list[ModelAccuracy]:
    """Return the audited models, the most recently audited first.

    `first_nights` has, by model, the first night that it cannot have learned from.
    """
    annotations = database.pool.load_annotations()
    weeks_by_model: dict[str, dict[date, AuditTotals]] = defaultdict(dict)
    for station_id, night_text, draw in database.pool.list_audits():
        insects = [
            AuditedInsect(label, annotations.get((station_id, ref), WITHDRAWN))
            for ref, label in draw.predicted_labels.items()
        ]
        totals = estimate_audit_totals(insects, draw.stratum_sizes, groups)
        night = date.fromisoformat(night_text)
        if totals and night >= first_nights.get(draw.model, date.min):
            weeks = weeks_by_model[draw.model]
            monday = night - timedelta(days=night.weekday())
            weeks[monday] = weeks.get(monday, AuditTotals()) + totals
    accuracies = [ModelAccuracy(model_id, weeks) for model_id, weeks in weeks_by_model.items()]
    return sorted(accuracies, key=lambda accuracy: (max(accuracy.weeks), min(accuracy.weeks)), reverse=True)
