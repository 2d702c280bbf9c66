"""The backgrounds and insects from which patches and crops are sampled."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.random import Generator

from trapd.core.boxes import get_box_sizes, pad_boxes
from trapd.utils.arrays import Boxes, Floats
from trapd_training.datasets.cutouts import Cutout
from trapd_training.recipes import SetSettings
from trapd_training.sampling import choose_item, draw_log_uniform
from trapd_training.sampling.composite import Composite
from trapd_training.sampling.source_images import DEBRIS, UNLABELED_INSECT, SourceImage
from trapd_training.sparse.dictionary import truncate_cutout

# Above this fraction of a set's samples, unlabeled objects would crowd out the labeled ones.
MAX_UNLABELED_FRACTION = 0.3
OTHER_LENGTH_RANGE_MM = (1.5, 40)
# Beyond this magnification, a cutout is visibly blurred.
MAX_MAGNIFICATION = 4.5


@dataclass
class ImageSet:
    """Images that are sampled with the same settings."""

    sources: list[SourceImage] = field(default_factory=list)
    # By label.
    objects: dict[str, list[tuple[SourceImage, Boxes]]] = field(default_factory=lambda: defaultdict(list))
    cutouts: dict[str, list[Cutout]] = field(default_factory=lambda: defaultdict(list))

    def choose_label(self, rng: Generator) -> str:
        """Return a random label. Annotated labels are equally probable, however rare."""
        annotated = [label for label in self.objects if label not in (UNLABELED_INSECT, DEBRIS)]
        unlabeled = DEBRIS if DEBRIS in self.objects else UNLABELED_INSECT
        object_count = sum(map(len, self.objects.values()))
        unlabeled_fraction = len(self.objects.get(unlabeled, ())) / max(object_count, 1)
        if not annotated or rng.random() < min(unlabeled_fraction, MAX_UNLABELED_FRACTION):
            return unlabeled
        return choose_item(annotated, rng)


class InstancePool:
    def __init__(
        self,
        sources: Sequence[SourceImage],
        settings: Mapping[str, SetSettings],
        pest_labels: Collection[str],
    ) -> None:
        """Images of the sets that `settings` does not name are sampled as one set."""
        self.sources = sources
        self.pest_labels = pest_labels
        self._settings = settings
        sets: dict[str | None, ImageSet] = defaultdict(ImageSet)
        for source in sources:
            image_set = sets[source.set_name if source.set_name in settings else None]
            image_set.sources.append(source)
            for label, box in source.objects:
                image_set.objects[label].append((source, box))
            for label, cutout in source.cutouts:
                image_set.cutouts[label].append(cutout)
        self.sets = list(sets.values())
        all_settings = [settings[name] if name else SetSettings() for name in sets]
        self._patch_weights = np.cumsum([set_settings.patch_weight for set_settings in all_settings])
        self._insect_weights = np.cumsum([set_settings.insect_weight for set_settings in all_settings])
        self.empty_close_ups = [source for source in sources if source.empty_image is not None]
        lengths_mm = [
            float(get_box_sizes(box).max()) / source.labeled.px_per_mm
            for source in sources
            for label, box in source.objects
            if label in pest_labels
        ]
        # The median length of a pest's box, and by how much it exceeds the insect on each side.
        self.length_mm = float(np.median(lengths_mm or [4]))
        margins_mm = [margin_mm for source in sources for margin_mm in source.margins_mm]
        self.margin_mm = max(float(np.median(margins_mm or [0])), 0)

    def select_pests(self, excluded_paths: Collection[Path]) -> "InstancePool":
        """Return a pool without `excluded_paths`, in which only the sets with pests supply insects."""
        sources = [source for source in self.sources if source.path not in excluded_paths]
        pest_sets = {source.set_name for source in sources if {*source.labeled.labels} & {*self.pest_labels}}
        settings = {
            name: set_settings if name in pest_sets else set_settings.model_copy(update={"insect_weight": 0})
            for name, set_settings in self._settings.items()
        }
        return InstancePool(sources, settings, self.pest_labels)

    def count_non_pests(self) -> int:
        return sum(label not in self.pest_labels for source in self.sources for label, _ in source.objects)

    def choose_background_set(self, rng: Generator) -> ImageSet:
        return self._choose_set(self._patch_weights, rng)

    def choose_insect_set(self, rng: Generator) -> ImageSet:
        return self._choose_set(self._insect_weights, rng)

    def paste_random_object(
        self,
        composite: Composite,
        center_px: Floats,
        rng: Generator,
        any_length: bool = False,
        truncation_probability: float = 0,
    ) -> None:
        image_set = self.choose_insect_set(rng)
        label = image_set.choose_label(rng)
        if label in image_set.cutouts:
            cutout = choose_item(image_set.cutouts[label], rng)
            if rng.random() < truncation_probability:
                cutout = truncate_cutout(cutout, rng)
            self.paste_object(composite, cutout, label, center_px, rng, any_length)

    def paste_object(
        self,
        composite: Composite,
        cutout: Cutout,
        label: str,
        center_px: Floats,
        rng: Generator,
        any_length: bool = False,
    ) -> Boxes | None:
        """Paste `cutout`, annotate it unless it is debris, and return its box."""
        scale = self.draw_scale(label, cutout.length_mm, cutout.px_per_mm, rng, any_length)
        box = composite.paste_cutout(cutout, center_px, scale * np.exp(rng.normal(0, 0.05, 2)), rng)
        if box is not None and label != DEBRIS:
            composite.add_box(pad_boxes(box, self.margin_mm * composite.px_per_mm), label)
        return box

    def draw_scale(
        self, label: str, length_mm: float, px_per_mm: float, rng: Generator, any_length: bool = False
    ) -> float:
        """Return a scale factor for an object.

        Pests keep about their size. Most others get a pest's, so that size alone cannot separate them.
        """
        draw = rng.random()
        if label in self.pest_labels or draw < 0.25:
            return float(np.exp(rng.normal(0, 0.05 if rng.random() < 0.5 else 0.15)))
        if any_length:
            target_mm = draw_log_uniform(*OTHER_LENGTH_RANGE_MM, rng)
        else:
            target_mm = (self.length_mm - 2 * self.margin_mm) * float(np.exp(rng.normal(0, 0.22)))
        return min(max(target_mm, OTHER_LENGTH_RANGE_MM[0]) / length_mm, MAX_MAGNIFICATION * px_per_mm / 10)

    def _choose_set(self, cumulative_weights: Floats, rng: Generator) -> ImageSet:
        return self.sets[int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1]))]
