"""A directory station with a settable clock, and a model that counts dark squares."""

from datetime import datetime
from io import BytesIO
from threading import Event

import cv2
import numpy as np
from PIL import ExifTags, Image

from support.station_harness import MODEL, ZONE, FakePublisher, WritePath, query_rows
from support.stations import read_outbox_messages
from trapd.config.station import StationConfig
from trapd.core.detections import Detections
from trapd.core.reliability import FrameEvidence
from trapd.station.clock import Host, StationClock
from trapd.station.db.nights import list_night_messages
from trapd.station.directory_worker import DirectoryWorker
from trapd.station.scheduler import SchedulerState

PX_PER_MM = 2
SIDE_PX = 320
# Irregular positions, at least 6 mm apart, in a fixed random order.
_GRID_PX = np.indices((15, 15)).reshape(2, -1).T * 20 + 10
_POSITIONS_PX = np.random.default_rng(0).permutation(
    _GRID_PX + np.random.default_rng(1).integers(0, 8, _GRID_PX.shape)
)


def render_image(insect_ids, image_format="JPEG", exif_time=None, exif_offset=None, width_px=SIDE_PX):
    """Return a file's content. An insect has the same position in every image."""
    pixels = np.full((SIDE_PX, width_px, 3), 180, np.uint8)
    for x, y in _POSITIONS_PX[list(insect_ids)]:
        pixels[y : y + 4, x : x + 4] = 20
    exif = Image.Exif()
    fields = {ExifTags.Base.DateTimeOriginal: exif_time, ExifTags.Base.OffsetTimeOriginal: exif_offset}
    exif[ExifTags.IFD.Exif] = {tag: value for tag, value in fields.items() if value}
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=90, exif=exif.tobytes() if exif_time else b"")
    return buffer.getvalue()


class SquareCounter:
    """A `ModelManager` to which each dark square is a brown planthopper."""

    metadata = MODEL
    runtime_name = "scripted"

    def __init__(self):
        self.check_results = {}
        self.frame_count = 0

    def count_with_evidence(self, image, px_per_mm):
        self.frame_count += 1
        _, _, statistics, _ = cv2.connectedComponentsWithStats((image[..., 0] < 100).astype(np.uint8))
        corners_px = statistics[1:, :2].astype(float)
        count = len(corners_px)
        detections = Detections(
            np.hstack([corners_px, corners_px + 4]), ("brown",) * count, np.full(count, 0.9)
        )
        return detections, FrameEvidence(px_per_mm, count, ())

    def reload_if_changed(self):
        return False


class _SettableHost(Host):
    def __init__(self, station):
        self._station = station

    def get_system_time_s(self):
        return self._station.now.replace(tzinfo=ZONE).timestamp()

    def is_synchronized(self):
        return True

    def get_temperature_c(self):
        return None


class DirectoryStation(WritePath):
    """Its files are in `root`. `now` is the local time."""

    def __init__(self, directory, plate_kind="emptied", **tables):
        self.root = directory / "images"
        self.root.mkdir(parents=True)
        (directory / "state").mkdir()
        self.now = datetime.fromisoformat("2027-07-10 13:00")
        self.counter = SquareCounter()
        tables["schedule"] = {"timezone": ZONE.key} | tables.get("schedule", {})
        tables["camera"] = {
            "kind": "directory",
            "source": str(self.root),
            "px_per_mm": PX_PER_MM,
        } | tables.get("camera", {})
        tables |= {
            "station": {"id": "test", "state_dir": directory / "state"},
            "plate": {"kind": plate_kind} if plate_kind else {},
            "storage": {"keep_free_mb": 1},
        }
        super().__init__(StationConfig.model_validate(tables), MODEL, FakePublisher())

    def write_file(self, name, content):
        """`content` is bytes, or the ids of the insects in the image."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else render_image(content))
        return path

    def run_once(self, now=None):
        """Start as a new process does, and count the files that are there."""
        if now:
            self.now = datetime.fromisoformat(now)
        self.restart()
        host = _SettableHost(self)
        clock = StationClock(host, rtc=None)
        clock.restore_boots(self.boots)
        DirectoryWorker(
            config=self.config,
            schedule=self.config.build_schedule(),
            clock=clock,
            host=host,
            state=SchedulerState(),
            model_manager=self.counter,
            image_store=self.image_store,
            writer=self.writer,
            health_monitor=self.health,
            on_heartbeat=lambda: None,
            stop_event=Event(),
            once=True,
        ).run()

    def list_nights(self):
        with self.database.read_snapshot() as connection:
            return list_night_messages(connection)

    def get_results(self):
        """Return each night's count of brown planthoppers, followed by its status or else its fault codes."""
        return {
            night.night.isoformat(): (
                night.counts["brown"],
                *([fault.code for fault in night.incomplete_reasons] or [night.status]),
            )
            for night in self.list_nights()
        }

    def count_sweeps(self):
        return query_rows(self.state_dir, "SELECT count(*) FROM sweeps")[0][0]

    def list_alerts(self):
        return [(alert["code"], alert["state"]) for alert in read_outbox_messages(self.state_dir, "alert")]
