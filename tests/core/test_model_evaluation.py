import numpy as np
import pytest

from trapd.core.model_evaluation import AuditedInsect, AuditTotals, estimate_audit_totals
from trapd.core.records import UNCERTAIN, WITHDRAWN

GROUPS = {"brown": "planthopper", "small_brown": "planthopper", "moth": "moths", "other_insect": "other"}


def test_audit_totals_weight_each_stratum_by_its_size():
    insects = [AuditedInsect("brown", label) for label in ("brown", "small_brown", "moth", None)]
    insects += [
        AuditedInsect("other_insect", label) for label in ("brown", None, "other_insect", "other_insect")
    ]

    totals = estimate_audit_totals(insects, {"brown": 4, "other_insect": 400}, GROUPS)

    assert totals.accuracy == pytest.approx(301 / 404)
    assert totals.pest_precision == pytest.approx(2 / 4)
    assert totals.pest_recall == pytest.approx(2 / 103)
    assert (totals + totals).accuracy_margin == pytest.approx(totals.accuracy_margin / 2**0.5)


@pytest.mark.parametrize("annotations", [["brown", WITHDRAWN], ["brown", UNCERTAIN], []])
def test_audit_without_enough_answers_has_no_totals(annotations):
    insects = [AuditedInsect("brown", annotation) for annotation in annotations]

    assert estimate_audit_totals(insects, {"brown": 10}, GROUPS) is None


def test_audit_accuracy_is_unbiased_and_its_interval_covers():
    rng = np.random.default_rng(0)
    strata = {
        "brown": ["brown"] * 60 + ["moth"] * 140,
        "other_insect": ["other_insect"] * 720 + ["brown"] * 80,
    }
    sizes = {label: len(stratum) for label, stratum in strata.items()}
    estimates = []
    for _ in range(200):
        insects = [
            AuditedInsect(label, annotation)
            for label, count in (("brown", 75), ("other_insect", 25))
            for annotation in rng.choice(strata[label], count, replace=False).tolist()
        ]
        estimates.append(estimate_audit_totals(insects, sizes, GROUPS))

    assert sum(estimates, AuditTotals()).accuracy == pytest.approx(0.78, abs=0.01)
    assert np.mean([abs(totals.accuracy - 0.78) <= totals.accuracy_margin for totals in estimates]) > 0.88
