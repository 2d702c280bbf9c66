"""Decides whether a candidate model is worse than the active one.

Reviews outrank the station's frames, which outrank reference images and the negative control. Where no
review explains a changed count, the starter is a third opinion.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from trapd.adaptation.errors import ModelRejectedError
from trapd.adaptation.frame_comparison import FrameComparison, GroupCounts, ScaledImage, compare_on_frames
from trapd.adaptation.negative_control import BEETLE_COUNT, draw_negative_control
from trapd.adaptation.pipeline import MIN_AUDITED_SAMPLES, LabeledCrop
from trapd.adaptation.review_comparison import compare_on_reviews
from trapd.bundles.bundle import open_bundle
from trapd.core.labels import OTHER_GROUP
from trapd.core.model_differences import find_permuted_labels, is_significant_excess
from trapd.i18n import format_count
from trapd.vision.counter import InsectCounter
from trapd.vision.runtime_selection import load_reference_image
from trapd.vision.runtimes.cpu import CpuRuntime

# A count has changed if one model's is below this fraction of the other's, and the difference is significant.
MIN_COUNT_RATIO = 0.75
# Equally good models differ by this fraction of all insects, on a plate with many insects and few pests.
FALSE_POSITIVE_TOLERANCE = 0.02
# A label occurs at a station if it has this many insects.
MIN_LABEL_INSECTS = 3
# Frames with fewer pests, or fewer other insects, do not show how a model treats them.
MIN_FRAME_INSECTS = 10
# How much more of the candidate's count than of the active model's may be implausible boxes.
MAX_IMPLAUSIBLE_FRACTION = 0.25
# One insect's box may be this factor outside the manifest's range for the median.
LENGTH_TOLERANCE = 1.25
MAX_CONTROL_EXCESS = BEETLE_COUNT // 4
# Reference images are not the station's, so only a count below this fraction is evidence.
MIN_REFERENCE_RATIO = 0.5
# With no review to decide, the starter's count is trusted to within this factor.
MAX_STARTER_FACTOR = 2
# Within this factor of the active model's time, a candidate is never too slow.
MAX_SLOWDOWN = 2
_ANY_LENGTH_MM = (0, math.inf)
_AUDIT_ADVICE = "No review supports the change. If it is right, audit a recent night, and try again."


class TimeLimits(NamedTuple):
    """The CPU time that a model may use."""

    per_megapixel_s: float
    per_mm2_s: float


class FrameCounts(NamedTuple):
    frame_count: int
    # By pest group: the active model's total over those frames, and the candidate's.
    before: Mapping[str, int]
    after: Mapping[str, int]
    # The groups whose change of count the reviews confirm.
    confirmed_groups: tuple[str, ...] = ()


class ComparisonSummary(NamedTuple):
    review_count: int
    active_error_count: int
    candidate_error_count: int
    frame_counts: FrameCounts | None
    notes: tuple[str, ...]

    def format_text(self) -> str:
        sentences = []
        if self.review_count:
            sentences.append(
                f"It misclassifies {self.candidate_error_count} of {self.review_count} reviewed insects; "
                f"the previous model misclassifies {self.active_error_count}."
            )
        if counts := self.frame_counts:
            sentences.append(
                f"It counts {format_count(sum(counts.after.values()), 'pest')} in "
                f"{format_count(counts.frame_count, 'recent frame')}; "
                f"the previous model counts {sum(counts.before.values())}."
            )
        if not sentences:
            sentences.append("The station has no reviews or frames, so only test images were compared.")
        return " ".join([*sentences, *self.notes])


def compare_models(
    active: InsectCounter,
    candidate: InsectCounter,
    samples: Sequence[LabeledCrop],
    load_frames: Callable[[], Iterable[ScaledImage]],
    time_limits: TimeLimits,
) -> ComparisonSummary:
    """Raise `ModelRejectedError` if `candidate` is worse on the station's `samples` and frames."""
    return _ModelComparison(active, candidate, samples, load_frames, time_limits).run_checks()


class _ModelComparison:
    def __init__(
        self,
        active: InsectCounter,
        candidate: InsectCounter,
        samples: Sequence[LabeledCrop],
        load_frames: Callable[[], Iterable[ScaledImage]],
        time_limits: TimeLimits,
    ) -> None:
        self._active = active
        self._candidate = candidate
        self._samples = samples
        self._load_frames = load_frames
        self._time_limits = time_limits
        self._active_groups = active.bundle.metadata.groups
        self._candidate_groups = candidate.bundle.metadata.groups
        # Both models' labels in each of the active model's pest groups.
        self._labels_by_group: dict[str, set[str]] = {
            group: set() for group in self._active_groups.values() if group != OTHER_GROUP
        }
        for label, group in (self._candidate_groups | self._active_groups).items():
            self._labels_by_group.get(group, set()).add(label)
        self._pest_labels = set[str]().union(*self._labels_by_group.values())
        self._reviews = compare_on_reviews(active, candidate, samples)
        self._notes: list[str] = []

    def run_checks(self) -> ComparisonSummary:
        self._check_labels()
        self._reviews.check_accuracy()
        frames = self._frames
        self._check_speed(frames)
        for group, labels in self._labels_by_group.items():
            self._check_count(group, labels)
        self._check_permutation(frames, "recent frames")

        pests = frames.count_group(self._pest_labels)
        if pests.candidate < MIN_FRAME_INSECTS:
            self._check_references()
        has_non_pests = frames.insect_count - pests.active >= MIN_FRAME_INSECTS
        if not has_non_pests and not self._reviews.recognizes_non_pests:
            self._check_negative_control()
        return self._summarize_results()

    def _summarize_results(self) -> ComparisonSummary:
        validation = self._reviews.validation
        counts = {group: self._frames.count_group(labels) for group, labels in self._labels_by_group.items()}
        frame_counts = FrameCounts(
            len(self._frames.frames),
            before={group: count.active for group, count in counts.items()},
            after={group: count.candidate for group, count in counts.items()},
            confirmed_groups=tuple(group for group in counts if self._is_confirmed(group, counts[group])),
        )
        return ComparisonSummary(
            review_count=self._reviews.review_count,
            active_error_count=validation.error_count_before,
            candidate_error_count=validation.error_count_after,
            frame_counts=frame_counts if frame_counts.frame_count else None,
            notes=tuple(self._notes),
        )

    def _is_confirmed(self, group: str, counts: GroupCounts) -> bool:
        if counts.candidate > counts.active:
            return self._reviews.assess_increase(group) == "confirmed"
        return self._reviews.assess_decrease(group) == "confirmed"

    @cached_property
    def _frames(self) -> FrameComparison:
        return self._count_images(self._load_frames())

    @cached_property
    def _control_counts(self) -> GroupCounts:
        return self._count_images([draw_negative_control()]).count_group(self._pest_labels)

    @cached_property
    def _starter_reference(self) -> FrameComparison:
        return self._count_images([ScaledImage(*load_reference_image(open_bundle()))])

    @cached_property
    def _starter(self) -> InsectCounter:
        bundle = open_bundle()
        return InsectCounter(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count=1), fast=True)

    def _count_with_starter(self, group: str) -> int | None:
        """Return the starter's count of `group` in the compared frames, or None if it has no such group."""
        groups = self._starter.bundle.metadata.groups
        if group not in groups.values():
            return None
        images = islice(self._load_frames(), len(self._frames.frames))
        return sum(
            groups[label] == group for image in images for label in self._starter.count_insects(*image).labels
        )

    def _count_images(self, images: Iterable[ScaledImage]) -> FrameComparison:
        return compare_on_frames(self._active, self._candidate, images)

    def _check_labels(self) -> None:
        for group in self._labels_by_group:
            if group not in self._candidate_groups.values():
                raise ModelRejectedError("missing_group", f"It has no label in the pest group {group}.")
        for label, group in self._candidate_groups.items():
            # The comparison uses the active model's groups, so it would not see this rise of a total.
            if group in self._labels_by_group and self._active_groups.get(label) == OTHER_GROUP:
                raise ModelRejectedError(
                    "false_detections", f"It moves the label {label} into the pest group {group}."
                )
        missing_labels = [
            label
            for label, group in self._active_groups.items()
            if group != OTHER_GROUP and self._candidate_groups.get(label) != group
        ]
        if not missing_labels:
            return
        label_counts = Counter(sample.label for sample in self._samples)
        if len(self._samples) < MIN_AUDITED_SAMPLES:
            label_counts |= self._frames.count_active_labels()
        for label in missing_labels:
            group = self._active_groups[label]
            # Under another group, a label would silently leave its total whenever its species arrives.
            if label in self._candidate_groups:
                raise ModelRejectedError(
                    "missing_label", f"It moves the label {label} out of the group {group}."
                )
            if label_counts[label] >= MIN_LABEL_INSECTS:
                raise ModelRejectedError(
                    "missing_label",
                    f"It has no label {label}, which {label_counts[label]} recent insects here have.",
                )
        self._notes.append(f"It lacks these labels: {', '.join(missing_labels)}.")

    def _check_speed(self, comparison: FrameComparison) -> None:
        frames = comparison.frames
        active_time_s = sum(frame.active.cpu_time_s for frame in frames)
        candidate_time_s = sum(frame.candidate.cpu_time_s for frame in frames)
        if candidate_time_s <= MAX_SLOWDOWN * active_time_s:
            return
        limit_s = min(
            self._time_limits.per_megapixel_s * sum(frame.megapixel_count for frame in frames),
            self._time_limits.per_mm2_s * sum(frame.area_mm2 for frame in frames),
        )
        if candidate_time_s > limit_s:
            raise ModelRejectedError(
                "too_slow",
                f"It uses {candidate_time_s:.1f} s of CPU time for {format_count(len(frames), 'frame')}, and "
                f"the active model {active_time_s:.1f} s; above {limit_s:.1f} s, sweeps would be late.",
            )

    def _check_count(self, group: str, labels: Collection[str]) -> None:
        counts = self._frames.count_group(labels)
        difference = (
            f"It counts {counts.candidate} {group} in recent frames, and the active model {counts.active}."
        )
        tolerance = FALSE_POSITIVE_TOLERANCE * self._frames.insect_count
        if _is_decrease(counts, tolerance):
            self._check_decrease(group, labels, difference, tolerance)
        elif _is_decrease(GroupCounts(counts.candidate, counts.active, counts.shared), tolerance):
            self._check_increase(group, labels, difference, counts.candidate)

    def _check_decrease(self, group: str, labels: Collection[str], difference: str, tolerance: float) -> None:
        """Accept a lower count only if the active model's additional pests are shown to be false."""
        active_count, candidate_count = self._frames.count_implausible(labels, _ANY_LENGTH_MM)
        counts = self._frames.count_group(labels)
        if counts.candidate - candidate_count >= MIN_COUNT_RATIO * (counts.active - active_count):
            return
        verdict = self._reviews.assess_decrease(group)
        if verdict == "contradicted":
            raise ModelRejectedError("missed_insects", f"{difference} Reviews support the active model.")
        if _is_decrease(self._frames.count_group(labels, reclassify=True), tolerance):
            raise ModelRejectedError("missed_insects", f"{difference} Its detector misses them.")
        if verdict == "unknown" and not self._is_active_overcounting(group, counts):
            raise ModelRejectedError("missed_insects", f"{difference} {_AUDIT_ADVICE}")

    def _is_active_overcounting(self, group: str, counts: GroupCounts) -> bool:
        """Return whether the active model fails the negative control, and the starter counts no more."""
        if self._control_counts.active - self._control_counts.candidate <= MAX_CONTROL_EXCESS:
            return False
        return counts.candidate >= MIN_COUNT_RATIO * (self._count_with_starter(group) or 0)

    def _check_increase(self, group: str, labels: Collection[str], difference: str, count: int) -> None:
        """Accept a higher count if reviews confirm it, or else if nothing shows it to be false."""
        verdict = self._reviews.assess_increase(group)
        if verdict == "contradicted":
            raise ModelRejectedError("false_detections", f"{difference} Reviews support the active model.")
        length_range_mm = _ANY_LENGTH_MM if verdict == "confirmed" else self._get_length_range_mm(group)
        active_count, candidate_count = self._frames.count_implausible(labels, length_range_mm)
        if _is_implausible_excess(active_count, candidate_count, count):
            raise ModelRejectedError(
                "false_detections",
                f"{difference} {candidate_count} of its boxes are empty, duplicates, or of the wrong size.",
            )
        if verdict == "confirmed":
            return
        self._check_negative_control(f"{difference} ")
        if not (self._reviews.recognizes_pests and self._reviews.recognizes_non_pests):
            starter_count = self._count_with_starter(group)
            if starter_count is not None and _exceeds_starter(count, starter_count):
                raise ModelRejectedError(
                    "false_detections", f"{difference} The starter counts {starter_count}. {_AUDIT_ADVICE}"
                )
        self._notes.append(f"No review confirms the higher count of {group}: audit the next night.")

    def _get_length_range_mm(self, group: str) -> tuple[float, float]:
        """Return the plausible box lengths, from a manifest whose only pest group is `group`."""
        for bundle in (self._active.bundle, open_bundle()):
            has_only_group = set(bundle.metadata.groups.values()) - {OTHER_GROUP} == {group}
            if has_only_group and bundle.manifest.pest_length_mm:
                min_length_mm, max_length_mm = bundle.manifest.pest_length_mm
                return min_length_mm / LENGTH_TOLERANCE, max_length_mm * LENGTH_TOLERANCE
        return _ANY_LENGTH_MM

    def _check_negative_control(self, context: str = "") -> None:
        counts = self._control_counts
        if counts.candidate - counts.active > MAX_CONTROL_EXCESS:
            raise ModelRejectedError(
                "false_detections",
                f"{context}It counts {counts.candidate} pests in a test image that has none; "
                f"the active model counts {counts.active}.",
            )

    def _check_permutation(self, frames: FrameComparison, source: str) -> None:
        labels = find_permuted_labels(frames.list_label_pairs())
        if labels and not self._reviews.is_improvement and not self._agrees_with_starter(labels):
            raise ModelRejectedError(
                "wrong_labels", f"In {source}, it exchanges the active model's labels {' and '.join(labels)}."
            )

    def _agrees_with_starter(self, labels: Collection[str]) -> bool:
        """Return whether the starter's reference image shows that the active model permutes `labels`."""
        starter = self._starter
        images = [ScaledImage(*load_reference_image(starter.bundle))]
        active_score, candidate_score = (
            sum(
                expected == actual
                for expected, actual in compare_on_frames(starter, counter, images).list_label_pairs()
                if expected in labels
            )
            for counter in (self._active, self._candidate)
        )
        return candidate_score > active_score

    def _check_references(self) -> None:
        """Check the candidate on the starter's reference image, for lack of pests in the frames."""
        frames = self._starter_reference
        if not self._frames.frames:
            self._check_speed(frames)
        all_labels = {*self._active_groups, *self._candidate_groups}
        active_count, candidate_count = frames.count_implausible(all_labels, _ANY_LENGTH_MM)
        if _is_implausible_excess(active_count, candidate_count, frames.count_group(all_labels).candidate):
            raise ModelRejectedError(
                "false_detections",
                f"In a test image, {candidate_count} of its boxes are empty or duplicates.",
            )
        self._check_permutation(frames, "a test image")
        self._check_reference_count(all_labels, "insects")
        if not self._reviews.recognizes_pests:
            self._check_reference_count(self._pest_labels, "pests")

    def _check_reference_count(self, labels: Collection[str], subject: str) -> None:
        counts = self._starter_reference.count_group(labels)
        if counts.candidate >= MIN_REFERENCE_RATIO * counts.active:
            return
        # A model that was trained on photographs may reject drawn insects, so its own image takes precedence.
        bundle = self._candidate.bundle
        if bundle.manifest.reference:
            own_counts = self._count_images([ScaledImage(*load_reference_image(bundle))]).count_group(labels)
            if own_counts.candidate >= max(MIN_REFERENCE_RATIO * own_counts.active, 1):
                return
        raise ModelRejectedError(
            "missed_insects",
            f"It finds {counts.candidate} {subject} in a test image; the active model finds {counts.active}.",
        )


def _is_decrease(counts: GroupCounts, tolerance: float) -> bool:
    is_large = counts.candidate < min(MIN_COUNT_RATIO * counts.active, counts.active - tolerance)
    return is_large and counts.discordance.is_significant_loss


def _exceeds_starter(count: int, starter_count: int) -> bool:
    return count > MAX_STARTER_FACTOR * starter_count and is_significant_excess(count, starter_count)


def _is_implausible_excess(active_count: int, candidate_count: int, total_count: int) -> bool:
    is_large = candidate_count - active_count > MAX_IMPLAUSIBLE_FRACTION * total_count
    return is_large and is_significant_excess(candidate_count, active_count)
