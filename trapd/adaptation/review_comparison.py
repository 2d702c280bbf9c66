"""Compares a candidate model with the active one on reviewed insects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trapd.adaptation.cross_validation import EXCLUDED, ValidationResult, assign_folds
from trapd.adaptation.embeddings import CropEmbeddings
from trapd.adaptation.errors import ModelRejectedError
from trapd.adaptation.pipeline import LabeledCrop, encode_labels, select_labels, select_unlearned
from trapd.bundles.bundle import Bundle
from trapd.core.boxes import contains_points, get_box_centers, pad_boxes
from trapd.core.labels import OTHER_GROUP
from trapd.core.model_differences import Discordance
from trapd.core.records import Crop
from trapd.utils.arrays import Indices, Mask
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import decode_image

# Reviews explain a change of a group's count if at least this many of the reclassified insects have one.
MIN_DISPUTED_REVIEWS = 3
# A model is shown to recognize a class of insects by this accuracy, on at least this many reviews.
MIN_ACCURACY = 0.7
MIN_CLASS_REVIEWS = 5
# For a model with no classifier: the detection must be this close to the crop's center.
MAX_CENTER_OFFSET_MM = 1.5

ReviewVerdict = Literal["confirmed", "contradicted", "unknown"]
Names = NDArray[np.str_]


@dataclass(frozen=True)
class ReviewComparison:
    """The predictions of both models. All labels outside the active model's pest groups are `OTHER_GROUP`."""

    validation: ValidationResult
    # The group of each of `validation.labels`.
    label_groups: Names
    is_new_to_candidate: Mask

    @property
    def review_count(self) -> int:
        return len(self.validation.targets)

    @property
    def is_improvement(self) -> bool:
        """Whether the candidate makes significantly fewer errors."""
        return Discordance.from_masks(*self._get_correct_masks()).is_significant_gain

    @property
    def recognizes_pests(self) -> bool:
        return self._recognizes_class(self._get_groups()[0] != OTHER_GROUP)

    @property
    def recognizes_non_pests(self) -> bool:
        return self._recognizes_class(self._get_groups()[0] == OTHER_GROUP)

    def check_accuracy(self) -> None:
        """Raise `ModelRejectedError` if the candidate is significantly worse.

        The reviews that it learned from favor it, so the others are also tested on their own.
        """
        for is_included in (np.ones(self.review_count, bool), self.is_new_to_candidate):
            self._check_groups(is_included)
            self._check_labels(is_included)
        self._check_recalls()

    def assess_increase(self, group: str) -> ReviewVerdict:
        """Return whether the insects that the candidate moves into `group` belong to it."""
        is_member, by_active, by_candidate = (groups == group for groups in self._get_groups())
        verdict = _assess_disputed(is_member[by_candidate & ~by_active])
        # Reviews of pests alone would confirm a model that counts every insect.
        return "unknown" if verdict == "confirmed" and not self.recognizes_non_pests else verdict

    def assess_decrease(self, group: str) -> ReviewVerdict:
        """Return whether the insects that the candidate moves out of `group` belong elsewhere."""
        is_member, by_active, by_candidate = (groups == group for groups in self._get_groups())
        return _assess_disputed(~is_member[by_active & ~by_candidate])

    def _get_groups(self) -> tuple[Names, Names, Names]:
        """Return each insect's true group, its group by the active model, and that by the candidate."""
        validation = self.validation
        return (
            self.label_groups[validation.targets],
            self.label_groups[validation.predictions_before],
            self.label_groups[validation.predictions_after],
        )

    def _get_correct_masks(self) -> tuple[Mask, Mask]:
        validation = self.validation
        return (
            validation.predictions_before == validation.targets,
            validation.predictions_after == validation.targets,
        )

    def _recognizes_class(self, is_member: Mask) -> bool:
        expected, _, by_candidate = self._get_groups()
        is_correct = (by_candidate == expected)[is_member]
        return bool(len(is_correct) >= MIN_CLASS_REVIEWS and is_correct.mean() >= MIN_ACCURACY)

    def _check_groups(self, is_included: Mask) -> None:
        expected, by_active, by_candidate = (groups[is_included] for groups in self._get_groups())
        if not Discordance.from_masks(by_active == expected, by_candidate == expected).is_significant_loss:
            return
        is_pest = expected != OTHER_GROUP
        active_errors = by_active != expected
        candidate_errors = by_candidate != expected
        added_errors = candidate_errors.astype(int) - active_errors
        if added_errors[is_pest].sum() >= added_errors[~is_pest].sum():
            raise ModelRejectedError(
                "missed_insects",
                f"Of {is_pest.sum()} reviewed pests, it leaves {candidate_errors[is_pest].sum()} out of "
                f"their group's total; the active model leaves out {active_errors[is_pest].sum()}.",
            )
        raise ModelRejectedError(
            "false_detections",
            f"Of {(~is_pest).sum()} reviewed objects that are not pests, it counts "
            f"{candidate_errors[~is_pest].sum()} as pests; the active model counts "
            f"{active_errors[~is_pest].sum()}.",
        )

    def _check_labels(self, is_included: Mask) -> None:
        by_active, by_candidate = (is_correct[is_included] for is_correct in self._get_correct_masks())
        if Discordance.from_masks(by_active, by_candidate).is_significant_loss:
            raise ModelRejectedError(
                "wrong_labels",
                f"It misclassifies {(~by_candidate).sum()} of {len(by_candidate)} reviewed insects; "
                f"the active model misclassifies {(~by_active).sum()}.",
            )

    def _check_recalls(self) -> None:
        """Refuse the loss of half of a pest label's recall, whatever the gain on other labels."""
        validation = self.validation
        by_active, by_candidate = self._get_correct_masks()
        for label in validation.regressed_labels:
            score = validation.label_scores[label]
            has_label = validation.targets == validation.labels.index(label)
            is_loss = Discordance.from_masks(
                by_active & has_label, by_candidate & has_label
            ).is_significant_loss
            if label != OTHER_GROUP and is_loss and 2 * score.correct_after <= score.correct_before:
                raise ModelRejectedError(
                    "wrong_labels",
                    f"It recognizes {score.correct_after} of {score.support} reviewed {label}; "
                    f"the active model recognizes {score.correct_before}.",
                )


def compare_on_reviews(
    active: InsectCounter, candidate: InsectCounter, samples: Sequence[LabeledCrop]
) -> ReviewComparison:
    """Classify `samples` with both models. Those with a label that neither model has are left out."""
    active_groups = active.bundle.metadata.groups
    groups = candidate.bundle.metadata.groups | active_groups
    samples = [sample for sample in samples if sample.label in groups]
    predictions_by_row = _predict_without_leakage(active, samples)
    samples = [samples[row] for row in predictions_by_row]

    pest_groups = set(active_groups.values()) - {OTHER_GROUP}
    pest_labels = [label for label, group in groups.items() if group in pest_groups]
    index_by_label: dict[str | None, int] = {label: index for index, label in enumerate(pest_labels)}

    def encode_names(names: Sequence[str | None]) -> Indices:
        return np.array([index_by_label.get(name, len(pest_labels)) for name in names], np.intp)

    validation = ValidationResult(
        [*pest_labels, OTHER_GROUP],
        targets=encode_names([sample.label for sample in samples]),
        predictions_before=encode_names(list(predictions_by_row.values())),
        predictions_after=encode_names([_classify_crop(candidate, sample.crop) for sample in samples]),
    )
    label_groups = np.array([*(groups[label] for label in pest_labels), OTHER_GROUP])
    return ReviewComparison(validation, label_groups, select_unlearned(candidate.bundle, samples))


def cross_validate_bundle(
    bundle: Bundle,
    samples: Sequence[LabeledCrop],
    site_labels: Mapping[str, str],
    folds: Indices,
    fast: bool,
    thread_count: int,
) -> dict[int, str]:
    """Return, by row, the label from heads that were fitted to the other folds. Excluded rows are absent."""
    labels = select_labels(bundle, samples, site_labels)
    names = [label.name for label in labels]
    embeddings = CropEmbeddings(bundle, [sample.crop for sample in samples], fast, thread_count)
    predictions = embeddings.cross_validate(labels, encode_labels(names, samples), folds)
    return {row: names[index] for row, index in enumerate(predictions) if index != EXCLUDED}


def _predict_without_leakage(counter: InsectCounter, samples: Sequence[LabeledCrop]) -> dict[int, str | None]:
    """Return predictions by row. Samples that the model learned from are cross-validated, or left out."""
    bundle = counter.bundle
    unlearned_rows = np.flatnonzero(select_unlearned(bundle, samples)).tolist()
    predictions: dict[int, str | None] = {}
    if len(unlearned_rows) < len(samples):
        groups = bundle.metadata.groups
        names = [label.name for label in select_labels(bundle, samples, groups)]
        rows = [row for row, sample in enumerate(samples) if sample.label in names]
        known_samples = [samples[row] for row in rows]
        if known_samples:
            observations = [sample.observation for sample in known_samples]
            folds = assign_folds(observations, encode_labels(names, known_samples))
            validated = cross_validate_bundle(bundle, known_samples, groups, folds, counter.fast, 1)
            predictions = {rows[index]: label for index, label in validated.items()}
    return predictions | {row: _classify_crop(counter, samples[row].crop) for row in unlearned_rows}


def _classify_crop(counter: InsectCounter, crop: Crop) -> str | None:
    """Return the label of the crop's central insect, or None if the model detects none there."""
    image = decode_image(crop.jpeg)
    center_px = np.array(image.shape[1::-1]) / 2
    center_box_px = pad_boxes(np.tile(center_px, 2), MAX_CENTER_OFFSET_MM * crop.px_per_mm)
    if counter.classifier:
        return counter.classify_boxes(image, crop.px_per_mm, center_box_px[None]).labels[0]
    detections = counter.count_insects(image, crop.px_per_mm)
    is_central = contains_points(center_box_px, get_box_centers(detections.boxes_px))
    return next(iter(detections.select_rows(is_central).labels), None)


def _assess_disputed(is_candidate_correct: Mask) -> ReviewVerdict:
    correct_count = int(is_candidate_correct.sum())
    wrong_count = len(is_candidate_correct) - correct_count
    if max(correct_count, wrong_count) < MIN_DISPUTED_REVIEWS or correct_count == wrong_count:
        return "unknown"
    return "confirmed" if correct_count > wrong_count else "contradicted"
