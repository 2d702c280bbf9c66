"""Takes the desired model from its download to its activation or rejection, one short step at a time."""

import logging
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

from trapd.adaptation.errors import ModelRejectedError
from trapd.bundles.bundle import open_bundle
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.mqtt.chunks import Chunk
from trapd.mqtt.deployment import MAX_REASON_LENGTH, CountComparison, DeploymentStatus
from trapd.mqtt.desired_state import ModelTarget
from trapd.station.fleet.download import BundleDownload, CorruptFileError, delete_downloads, validate_files
from trapd.station.fleet.state import StateStore
from trapd.station.model_gate import install_candidate
from trapd.station.model_manager import create_registry
from trapd.utils.backoff import Backoff

log = logging.getLogger(__name__)
DOWNLOAD_DIRECTORY = "files"
MAX_CORRUPT_FILE_COUNT = 3
MIN_RETRY_DELAY_S = 5.0
MAX_RETRY_DELAY_S = 3600.0


class ModelDeployer:
    """Handles one `ModelTarget`. After a temporary error it waits, and starts again from what is on disk."""

    def __init__(
        self,
        target: ModelTarget,
        store: StateStore,
        get_config: Callable[[], StationConfig],
        stop_event: Event,
    ) -> None:
        """`get_config` returns the config under which the model would run."""
        self.target = target
        self._store = store
        self._get_config = get_config
        self._stop_event = stop_event
        self._directory = store.directory / DOWNLOAD_DIRECTORY
        self._backoff = Backoff(MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        # None before the first step, after an error, and once the status is final.
        self.download: BundleDownload | None = None
        self.status = store.state.outcome or DeploymentStatus(
            deployment_id=target.deployment_id, model=target.id, state="downloading"
        )

    @property
    def is_step_due(self) -> bool:
        is_waiting = self.download is not None and not self.download.is_complete
        return not (self.status.is_final or is_waiting) and self._backoff.is_due

    def run_step(self) -> None:
        """Prepare the download, or install a complete one, which may take minutes."""
        with self._handle_errors():
            if self.download:
                self._install_bundle()
            elif not (self.target.is_rollback and self._roll_back()):
                self._prepare_download()

    def add_chunk(self, chunk: Chunk) -> bool:
        """Return whether `chunk` was the next one, and was stored."""
        with self._handle_errors():
            if self.download and self.download.add_chunk(chunk):
                self._update_progress(self.download)
                return True
        return False

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            try:
                yield
            except CorruptFileError as error:
                self._handle_corrupt_file(error)
            except ModelRejectedError as error:
                self._finish(state="rejected", code=error.code, reason=str(error)[:MAX_REASON_LENGTH])
        except (TrapdError, OSError, sqlite3.Error) as error:
            self._back_off(str(error))

    def _roll_back(self) -> bool:
        """Return False if the station lacks the model, and the office offers its files."""
        bundle = create_registry(self._get_config()).roll_back_to(self.target.id)
        if bundle:
            self._finish(state="installed", reason="")
        elif not self.target.files:
            reason = f"The station has no intact {self.target.id}, or it lacks a label of the thresholds."
            self._finish(state="rejected", code="unknown_model", reason=reason)
        return self.status.is_final

    def _prepare_download(self) -> None:
        try:
            validate_files(self.target.files)
        except TrapdError as error:
            raise ModelRejectedError("invalid", str(error)) from None
        download = self._scan_files()
        # The registry copies the whole bundle. Below half of `min_free_mb`, the disk alert is raised.
        reserve_bytes = self._get_config().storage.min_free_mb * 10**6 // 2
        required_bytes = download.remaining_bytes + self.target.size_bytes + reserve_bytes
        free_bytes = shutil.disk_usage(self._directory).free
        if free_bytes < required_bytes:
            raise TrapdError(
                f"The model needs {required_bytes / 10**6:.0f} MB of free space, and the station has "
                f"{free_bytes / 10**6:.0f} MB. Free some, or increase [storage] keep_free_mb."
            )
        self.download = download
        self._update_progress(download)

    def _scan_files(self) -> BundleDownload:
        bundles = create_registry(self._get_config()).list_readable_bundles()
        return BundleDownload(self._directory, self.target.files, [bundle.directory for bundle in bundles])

    def _update_progress(self, download: BundleDownload) -> None:
        self._update_status(
            state="comparing" if download.is_complete else "downloading",
            received_bytes=download.total_bytes - download.remaining_bytes,
            total_bytes=download.total_bytes,
            reason="",
        )

    def _install_bundle(self) -> None:
        # A model whose files were to be reused may have been deleted during the download.
        download = self._scan_files()
        if not download.is_complete:
            self.download = None
            return
        with download.assemble_bundle() as directory:
            try:
                bundle_id = open_bundle(directory).id
            except TrapdError as error:
                raise ModelRejectedError(
                    "invalid", str(error).replace(str(directory), self.target.id)
                ) from None
            if bundle_id != self.target.id:
                raise ModelRejectedError(
                    "invalid", f"The files are those of {bundle_id}, not {self.target.id}."
                )
            installation = install_candidate(self._get_config(), directory, self._stop_event)
        counts = installation.frame_counts
        self._finish(
            state="installed",
            reason=installation.summary[:MAX_REASON_LENGTH],
            counts=counts and CountComparison(**counts._asdict()),
        )

    def _handle_corrupt_file(self, error: CorruptFileError) -> None:
        corrupt_count = self._store.state.corrupt_count + 1
        self._store.save_corrupt_count(corrupt_count)
        self.download = None
        if corrupt_count < MAX_CORRUPT_FILE_COUNT:
            log.warning("%s, and is fetched again", error)
        else:
            self._finish(state="rejected", code="corrupt", reason=f"{error}, after {corrupt_count} attempts.")

    def _finish(self, **changes: object) -> None:
        """Store the final status. A rejected model's files stay, in case it is deployed again."""
        outcome = self.status.model_copy(update=changes)
        self._store.save_outcome(outcome)
        self.status = outcome
        self.download = None
        if outcome.state == "installed":
            delete_downloads(self._directory)
        level = logging.INFO if outcome.state == "installed" else logging.WARNING
        log.log(level, "The office's model %s was %s. %s", outcome.model, outcome.state, outcome.reason)

    def _back_off(self, reason: str) -> None:
        if reason != self.status.reason and not self._stop_event.is_set():
            log.warning("The office's model %s is delayed. %s", self.target.id, reason)
        self._update_status(reason=reason[:MAX_REASON_LENGTH])
        self.download = None
        self._backoff.record_failure()

    def _update_status(self, **changes: object) -> None:
        self.status = self.status.model_copy(update=changes)
