"""Adapts a station's model to the reviews in its database, and installs the result."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from sqlite3 import Connection

from trapd.adaptation.pipeline import AdaptationResult, LabeledCrop, adapt_bundle
from trapd.adaptation.starter_upgrade import refit_starter, uses_outdated_starter
from trapd.bundles.bundle import Bundle, open_bundle, serialize_manifest
from trapd.bundles.manifest import MANIFEST_FILE, MODEL_CARD_FILE
from trapd.bundles.registry import ModelRegistry
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name
from trapd.station.db import reviews
from trapd.station.db.database import Database
from trapd.station.db.taxonomy import load_learnable_labels
from trapd.utils.filesystem import write_atomically
from trapd.vision.runtimes.cpu import get_default_thread_count

log = logging.getLogger(__name__)
# In the registry's directory. It holds the id of the last starter to which an upgrade was attempted.
UPGRADE_MARKER_FILE = "upgrade-tried"
# Only the most recent reviews are used. More would add time, and little accuracy.
MAX_SAMPLES_PER_LABEL = 400
MAX_SAMPLES = 2000

_FitFunction = Callable[[Bundle, Sequence[LabeledCrop], Mapping[str, str], bool, int], AdaptationResult]


class ModelAdapter:
    """Installs an adapted model in the registry, from which the daemon loads it between sweeps."""

    def __init__(self, registry: ModelRegistry, database: Database, fast: bool) -> None:
        self._registry = registry
        self._database = database
        self._fast = fast

    def adapt_model(self) -> AdaptationResult:
        """Refit the active model. If it is an outdated starter, try the current starter first."""
        with self._registry.acquire_lock():
            if uses_outdated_starter(self._registry):
                result = self._fit_and_install(refit_starter, get_default_thread_count())
                if result.manifest:
                    return result
            return self._fit_and_install(adapt_bundle, get_default_thread_count())

    def upgrade_adapted_starter(self) -> None:
        """Move an outdated starter's adaptation to the current starter.

        This is attempted once for each starter, so that a rollback persists. `adapt_model` always tries.
        """
        if not uses_outdated_starter(self._registry):
            return
        marker_path = self._registry.directory / UPGRADE_MARKER_FILE
        starter_id = open_bundle().id.encode()
        if marker_path.exists() and marker_path.read_bytes() == starter_id:
            return
        with self._registry.acquire_lock():
            log.info("Refitting this station's reviews on the new starter")
            # One thread leaves a core free for sweeps.
            result = self._fit_and_install(refit_starter, thread_count=1)
            write_atomically(marker_path, starter_id)
        level = logging.INFO if result.manifest else logging.WARNING
        log.log(level, "%s", describe_adaptation(result, Translator()))

    def _fit_and_install(self, fit: _FitFunction, thread_count: int) -> AdaptationResult:
        bundle = self._registry.open_active_bundle()
        metadata = bundle.metadata
        with self._database.read_snapshot() as connection:
            samples = load_samples(connection, metadata.debris_label, MAX_SAMPLES)
            site_labels = load_learnable_labels(connection, metadata)
        result = fit(bundle, samples, site_labels, self._fast, thread_count)
        if result.manifest:
            generated_files = {
                MANIFEST_FILE: serialize_manifest(result.manifest, result.files),
                MODEL_CARD_FILE: _format_model_card(result).encode(),
            }
            self._registry.install_files(result.files | generated_files)
        return result


def describe_adaptation(result: AdaptationResult, _: Translator) -> str:
    """Return the validation's error counts and its outcome, for a technician."""
    validation = result.validation
    comparison = _(
        "Of {judged} reviewed insects that neither was fitted to, "
        "the model in use misnames {before} and the new one {after}.",
        judged=len(validation.targets),
        before=validation.error_count_before,
        after=validation.error_count_after,
    )
    scores = validation.summarize("insects") if validation.label_groups else None
    if scores and scores.baseline.pest_f1 is not None and scores.candidate.pest_f1 is not None:
        comparison += (
            " " + _("Pest F1") + f": {scores.baseline.pest_f1:.2f} → {scores.candidate.pest_f1:.2f}."
        )
    if result.manifest:
        outcome = _("The new one counts from the next sweep on.")
    elif not validation.is_improvement:
        outcome = _("That is no clear gain, so nothing was changed. Review more insects.")
    else:
        names = ", ".join(get_label_name(label, _) for label in validation.regressed_labels)
        outcome = _("But it is worse at {names}, so nothing was changed. Review more of those.", names=names)
    return f"{comparison} {outcome}"


def load_samples(connection: Connection, debris_label: str | None, max_count: int) -> list[LabeledCrop]:
    """Return the most recent reviews that have a crop. False positives get `debris_label`."""
    observations = reviews.list_examples(connection)
    audited_keys = reviews.load_audited_keys(connection)
    label_count = len({observation.label for observation in observations})
    max_per_label = min(MAX_SAMPLES_PER_LABEL, max_count // max(label_count, 1))
    samples = []
    sample_counts = Counter[str]()
    for observation in observations:
        label = observation.label or debris_label
        if not label or sample_counts[label] >= max_per_label:
            continue
        crop = reviews.load_crop(connection, observation.key)
        if crop:
            samples.append(LabeledCrop(observation, label, crop, observation.key in audited_keys))
            sample_counts[label] += 1
    return samples


def _format_model_card(result: AdaptationResult) -> str:
    return (
        f"# Adapted from `{result.parent.id}`\n\n"
        f"Its head was refitted to {result.sample_count} insects that technicians reviewed at one station. "
        f"{describe_adaptation(result, Translator())}\n\n"
        "The networks, their training data and its terms are the original's.\n"
    )
