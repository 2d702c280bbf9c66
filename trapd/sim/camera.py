"""A simulated camera that renders the plate at its mount's true position, and its HTTP server."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import NamedTuple

import cv2
import numpy as np

from trapd.core.geometry import Geometry
from trapd.sim.synthetic_plate import SimulatedPlate
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.image_io import encode_jpeg
from trapd.vision.transforms import AREA_SAMPLING_BELOW, PADDING_GRAY, rescale_image
from trapd_bridge.mock.runner import MachineRunner

NOISE_STD = 1.2
NOISE_MARGIN_PX = 256
# The exposure keeps a white plate below this level, as a technician would set it.
MAX_PLATE_LEVEL = 240
OVEREXPOSURE_GAIN = 5
BLUR_MM_PER_DEFOCUS_MM = 0.12
FAULT_BLUR_MM = 0.6
# The fraction of the contrast that a fogged lens transmits, and the level that it scatters toward.
FOG_TRANSMITTANCE = 0.25
FOG_LEVEL = 190
SWING_HZ = 6.0
STREAM_FRAMES_PER_S = 15
SNAPSHOT_PATH = "/snapshot.jpg"
STREAM_PATH = "/stream.mjpg"


@dataclass(frozen=True)
class Optics:
    """The camera's true mounting, which may differ from the config."""

    geometry: Geometry
    # The Y position of best focus, if Y is motorized.
    focus_mm: float = 20.0
    # The amplitude and time constant of the damped oscillation after the rig stops.
    swing_mm: float = 0.0
    swing_decay_s: float = 0.25


@dataclass
class FixedMount:
    """Holds a camera over `center_mm`. The lamp is on while `lamp_path` exists, or always if that is None."""

    center_mm: Floats
    lamp_path: Path | None
    is_lamp_dead: bool = False


class _MountState(NamedTuple):
    position_mm: dict[str, float]
    stationary_s: float
    lamp_intensity: float


def _read_mount_state(mount: MachineRunner | FixedMount) -> _MountState:
    if isinstance(mount, FixedMount):
        is_lit = not mount.is_lamp_dead and (mount.lamp_path is None or mount.lamp_path.exists())
        return _MountState(dict(zip("xz", mount.center_mm, strict=True)), 0, 1 if is_lit else 0)
    with mount.lock_machine() as machine:
        position_mm = {name: axis.carriage_mm for name, axis in machine.axes.items()}
        return _MountState(position_mm, machine.time_s - machine.last_moved_s, machine.lamp_intensity)


class SimulatedCamera:
    def __init__(
        self, plate: SimulatedPlate, optics: Optics, mount: MachineRunner | FixedMount, seed: int
    ) -> None:
        self._optics = optics
        self._geometry = optics.geometry
        self._mount = mount
        self._rng = np.random.default_rng(seed)
        self._lock = Lock()
        self.set_plate(plate)
        # Each frame adds a random window of this array, which is faster than sampling new noise.
        noise_shape = (
            self._geometry.height_px + NOISE_MARGIN_PX,
            self._geometry.width_px + NOISE_MARGIN_PX,
            3,
        )
        self._noise = np.empty(noise_shape, np.int8)
        # Row by row, since a 50 MP array of floats would take over 1 GB.
        for row in self._noise:
            row[:] = self._rng.normal(0, NOISE_STD, row.shape).round()
        self._last_jpeg = b""
        # Injected faults. A hung camera keeps its connections open; a disconnected one drops them.
        self.is_hung = False
        self.is_disconnected = False
        self.is_frozen = False
        self.is_covered = False
        self.is_overexposed = False
        self.is_blurred = False
        self.is_fogged = False

    def set_plate(self, plate: SimulatedPlate) -> None:
        # Every resampling blurs, so the image is downscaled in advance only where it would alias.
        ratio = self._geometry.px_per_mm / plate.px_per_mm
        image = rescale_image(plate.image, ratio) if ratio < AREA_SAMPLING_BELOW else plate.image
        plate_level = max(float(np.percentile(image[::8, ::8], 90)), 1)
        self._plate_image = image
        self._plate_px_per_mm = np.array(image.shape[1::-1]) / plate.size_mm
        self._exposure = min(1, MAX_PLATE_LEVEL / plate_level)

    def capture_jpeg(self) -> bytes:
        with self._lock:
            if not (self.is_frozen and self._last_jpeg):
                self._last_jpeg = encode_jpeg(self.render_image())
            return self._last_jpeg

    def render_image(self) -> ImageArray:
        position_mm, stationary_s, lamp_intensity = _read_mount_state(self._mount)
        amplitude_mm = self._optics.swing_mm * math.exp(-stationary_s / self._optics.swing_decay_s)
        swing_mm = amplitude_mm * math.sin(2 * math.pi * SWING_HZ * stationary_s)
        image = self._warp_plate(np.array([position_mm["x"] + swing_mm, position_mm["z"]]))
        image = self._apply_blur(image, position_mm.get("y", self._optics.focus_mm))
        if self.is_fogged:
            image = cv2.convertScaleAbs(
                image, alpha=FOG_TRANSMITTANCE, beta=(1 - FOG_TRANSMITTANCE) * FOG_LEVEL
            )
        return self._apply_sensor_model(image, lamp_intensity)

    def _warp_plate(self, center_mm: Floats) -> ImageArray:
        geometry = self._geometry
        size_px = (geometry.width_px, geometry.height_px)
        linear = self._plate_px_per_mm[:, None] * geometry.rotation_matrix.T / geometry.px_per_mm
        # OpenCV's origin is the center of the first pixel; trapd's is its corner.
        offset = center_mm * self._plate_px_per_mm - 0.5 - linear @ (np.array(size_px) / 2 - 0.5)
        return cv2.warpAffine(
            self._plate_image,
            np.column_stack([linear, offset]),
            size_px,
            flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
            borderValue=[PADDING_GRAY] * 3,
        )

    def _apply_blur(self, image: ImageArray, y_mm: float) -> ImageArray:
        sigma_mm = BLUR_MM_PER_DEFOCUS_MM * abs(y_mm - self._optics.focus_mm)
        if self.is_blurred:
            sigma_mm += FAULT_BLUR_MM
        sigma_px = sigma_mm * self._geometry.px_per_mm
        return cv2.GaussianBlur(image, (0, 0), sigma_px) if sigma_px > 0.1 else image

    def _apply_sensor_model(self, image: ImageArray, lamp_intensity: float) -> ImageArray:
        gain = lamp_intensity * self._exposure
        if self.is_covered:
            gain = 0
        elif self.is_overexposed:
            gain *= OVEREXPOSURE_GAIN
        top, left = self._rng.integers(0, NOISE_MARGIN_PX, 2)
        noise = self._noise[top : top + self._geometry.height_px, left : left + self._geometry.width_px]
        return cv2.add(cv2.convertScaleAbs(image, alpha=gain), noise, dtype=cv2.CV_8U)


class _CameraServer(ThreadingHTTPServer):
    def __init__(self, host: str, camera: SimulatedCamera) -> None:
        super().__init__((host, 0), _CameraRequestHandler)
        self.camera = camera
        self.stop_event = Event()

    def wait_until_responsive(self) -> bool:
        """Block while the camera is hung, then return whether it can send."""
        while self.camera.is_hung and not self.stop_event.wait(0.02):
            pass
        return not (self.camera.is_disconnected or self.stop_event.is_set())

    def capture_jpeg(self) -> bytes:
        return self.camera.capture_jpeg()


class _CameraRequestHandler(BaseHTTPRequestHandler):
    server: _CameraServer
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        handlers = {SNAPSHOT_PATH: self._send_snapshot, STREAM_PATH: self._send_stream}
        with suppress(ConnectionError):
            if self.path not in handlers:
                self.send_error(404)
            elif self.server.wait_until_responsive():
                handlers[self.path]()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _send_headers(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _send_snapshot(self) -> None:
        self._send_headers("image/jpeg")
        self.wfile.write(self.server.capture_jpeg())

    def _send_stream(self) -> None:
        """Send MJPEG without dropping frames: unread ones accumulate, as they do in the worst cameras."""
        self._send_headers("multipart/x-mixed-replace; boundary=frame")
        jpegs: SimpleQueue[bytes] = SimpleQueue()
        end_event = Event()

        def capture_periodically() -> None:
            period_s = 1 / STREAM_FRAMES_PER_S
            while not end_event.wait(period_s - time.monotonic() % period_s):
                jpegs.put(self.server.capture_jpeg())

        Thread(target=capture_periodically, name="sim-camera", daemon=True).start()
        try:
            while True:
                jpeg = jpegs.get()
                if not self.server.wait_until_responsive():
                    return
                header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(header.encode() + jpeg + b"\r\n")
        finally:
            end_event.set()


def get_camera_path(camera_kind: str) -> str:
    return STREAM_PATH if camera_kind == "stream" else SNAPSHOT_PATH


@contextmanager
def serve_camera(camera: SimulatedCamera) -> Iterator[str]:
    """Serve `SNAPSHOT_PATH` and `STREAM_PATH` on loopback, and yield the base URL."""
    host = "127.0.0.1"
    with _CameraServer(host, camera) as server:
        Thread(target=server.serve_forever, args=(0.05,), name="sim-camera-server", daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.stop_event.set()
            server.shutdown()
