"""Fills the template of the starter's model card with measured values."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from trapd.bundles.bundle import Bundle, open_bundle
from trapd_models.backbone import MOBILENET
from trapd_models.crop_classifier import DINO_V2_SMALL
from trapd_training.engine.checkpoints import Checkpoint
from trapd_training.evaluation.matching import DetectionMetrics
from trapd_training.export.variants import QuantizationTrial
from trapd_training.runs import TrainingRun
from trapd_training.starter.cross_validation import (
    DEFAULT_PX_PER_MM,
    SCALES_PX_PER_MM,
    Confusions,
    SpeciesResult,
)
from trapd_training.starter.error_rates import SIMULATED_NIGHT_COUNT, GroupErrors, simulate_coverage
from trapd_training.starter.evaluation import COMPOSITE_SETS, INSECT_SETS, PLANTHOPPER_SETS

FOLDS_TEXT = (
    "The shipped network classifies `val`. Each of {count} folds of `train` is classified by a network that "
    "trained on the others,\non planthoppers alone and for a fraction of the steps."
)
NO_FOLDS_TEXT = "**These are the specimens of `val` alone; `train` was not cross-validated.**"


def render_card(bundle: Bundle, *sections: Mapping[str, str]) -> str:
    template = resources.files(__package__).joinpath("model_card.md").read_text(encoding="utf-8")
    values = {name: text for section in sections for name, text in section.items()}
    return Template(template).substitute(values, id=bundle.id, runtime=bundle.cpu_runtime)


def format_counting(
    species: Sequence[str],
    metrics_by_set: Mapping[str, DetectionMetrics],
    fast_metrics_by_set: Mapping[str, DetectionMetrics],
) -> dict[str, str]:
    def format_pest_fraction(metrics: DetectionMetrics) -> str:
        counts = metrics.predicted_label_counts
        return f"{sum(counts[label] for label in species) / max(counts.total(), 1):.1%}"

    planthopper_rows = [
        [
            f"`{name}`",
            "composite" if name in COMPOSITE_SETS else "real",
            *_format_metrics(metrics_by_set[name]),
            f"{fast_metrics_by_set[name].f1:.3f}",
        ]
        for name in PLANTHOPPER_SETS
        if name != "bycatch"
    ]
    insect_rows = [
        [
            f"`{name}`",
            *_format_metrics(metrics_by_set[name]),
            format_pest_fraction(metrics_by_set[name]),
            format_pest_fraction(fast_metrics_by_set[name]),
        ]
        for name in INSECT_SETS
    ]
    shipped_rows = [
        [f"`{name}`{mode}", *_format_species_recalls(species, by_set[name])]
        for name in COMPOSITE_SETS
        for mode, by_set in (("", metrics_by_set), (", `--fast`", fast_metrics_by_set))
    ]
    return {
        "planthopper_rows": _format_rows(planthopper_rows),
        "insect_rows": _format_rows(insect_rows),
        "shipped_species_rows": _format_rows(shipped_rows),
        "bycatch_images": str(metrics_by_set["bycatch"].image_count),
        "bycatch_false": str(metrics_by_set["bycatch"].false_positive_count),
        "bycatch_false_fast": str(fast_metrics_by_set["bycatch"].false_positive_count),
    }


def format_species(
    species: Sequence[str], results: Mapping[str, SpeciesResult], fold_count: int
) -> dict[str, str]:
    rows = []
    for name, result in results.items():
        real = result.real[DEFAULT_PX_PER_MM]
        support = (*real.total.sum(axis=1), real.total.sum())
        rows.append(
            [f"{name}: specimens, in {len(real.by_group)} groups", *(f"{count:.0f}" for count in support)]
        )
        rows.append([f"{name}: real images", *_format_recalls(real)])
        rows.append([f"{name}: composites", *_format_recalls(result.composite)])
    scale_rows = [
        [name, *(f"{confusions.compute_recalls()[-1]:.2f}" for confusions in result.real.values())]
        for name, result in results.items()
    ]
    return {
        "species": " | ".join(f"`{name}`" for name in species),
        "folds": FOLDS_TEXT.format(count=fold_count) if fold_count else NO_FOLDS_TEXT,
        "species_rows": _format_rows(rows),
        "scales": " | ".join(map(str, SCALES_PX_PER_MM)),
        "scale_rows": _format_rows(scale_rows),
    }


def format_intervals(species: Sequence[str], confusions: Confusions, errors: GroupErrors) -> dict[str, str]:
    rows = []
    for name, has_dominant_species in (("any mix of species", False), ("one species is over 80%", True)):
        coverage = simulate_coverage(species, confusions, errors, has_dominant_species)
        rows.append([name, *(f"{fraction:.0%}" for fraction in coverage)])
    return {"nights": str(SIMULATED_NIGHT_COUNT), "range_rows": _format_rows(rows)}


def format_training(
    run: TrainingRun, run_directory: Path, trials: Iterable[QuantizationTrial]
) -> dict[str, str]:
    trial_rows = (
        [
            f"`{trial.runtime}`",
            ", ".join(trial.quantized_roles),
            f"{100 * max(trial.metric_drop, 0):.2f}",
            *("yes" if flag else "no" for flag in (trial.matches_reference, trial.is_accepted)),
        ]
        for trial in trials
    )
    pretrained_text = (
        f"The networks start from those of `{open_bundle(run.request.initial_bundle).id}`. The detector and "
        "the first stage are parts of MobileNetV4, and descend\n"
        f"from timm's `{MOBILENET}` (ImageNet-1k, Apache-2.0). The second stage descends from Meta's\n"
        f"DINOv2-small, `{DINO_V2_SMALL}` (Apache-2.0)."
    )
    return {
        **{
            f"{role}_steps": f"{Checkpoint(run_directory, role).read_final_progress().step:,}"
            for role in run.manifest.graphs
        },
        "start": pretrained_text if run.request.pretrained else "The networks start from random weights.",
        "trial_rows": _format_rows(trial_rows),
    }


def _format_rows(rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _format_metrics(metrics: DetectionMetrics) -> list[str]:
    fractions = (f"{value:.3f}" for value in (metrics.precision, metrics.recall, metrics.f1))
    count_error = metrics.absolute_count_error / max(metrics.true_count, 1)
    return [f"{metrics.true_count:,}", *fractions, f"{count_error:.1%}"]


def _format_species_recalls(species: Sequence[str], metrics: DetectionMetrics) -> list[str]:
    recalls = {label: metrics.compute_label_accuracy(label) for label, _ in metrics.confusion_counts}
    cells = [f"{recalls[name]:.2f}" if name in recalls else "" for name in species]
    return [*cells, f"{sum(recalls.values()) / max(len(recalls), 1):.2f}"]


def _format_recalls(confusions: Confusions) -> list[str]:
    rows = zip(confusions.compute_recalls(), confusions.compute_intervals(), strict=True)
    return [
        "" if np.isnan(recall) else f"{recall:.2f} ({low:.2f}–{high:.2f})" for recall, (low, high) in rows
    ]
