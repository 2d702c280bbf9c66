import itertools
import math
import time
from contextlib import closing
from pathlib import Path
from threading import Timer
from types import SimpleNamespace
from typing import get_args

import cv2
import genicam.gentl
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.http_camera import send_response, serve_http
from trapd.acquisition.cameras import CAMERA_DRIVERS, open_camera
from trapd.acquisition.cameras.genicam import convert_to_bgr
from trapd.acquisition.cameras.video import ExposureTimeEstimator
from trapd.acquisition.cameras.worker import CameraWorker
from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.sim.camera import SNAPSHOT_PATH, STREAM_PATH, serve_camera
from trapd.vision.image_io import encode_jpeg

# The GenICam package's simulated producer. It has three cameras, each showing a bouncing ball.
GENTL_PRODUCER = str(Path(genicam.__file__).with_name("viky.cti"))


class BarcodeCamera:
    """Encodes each frame's index as 16 black or white bars, and records when the frame was exposed."""

    def __init__(self):
        self.is_hung = False
        self.is_disconnected = False
        self.is_frozen = False
        # Index 0 is skipped, since its frame would be all black.
        self._exposure_times_s = [-math.inf]

    def capture_jpeg(self):
        if not self.is_frozen:
            self._exposure_times_s.append(time.monotonic())
        frame_index = len(self._exposure_times_s) - 1
        bars = np.array([255 * (frame_index >> bit & 1) for bit in range(16)], np.uint8)
        return encode_jpeg(np.tile(np.repeat(bars, 16)[:, None], (64, 1, 3)))

    def get_exposure_time_s(self, image):
        frame_index = sum(1 << bit for bit in range(16) if image[32, 8 + 16 * bit, 0] > 128)
        return self._exposure_times_s[frame_index]


def build_camera_config(source, kind):
    return CameraConfig(source=source, kind=kind, width_px=256, height_px=64, stream_delay_s=0, timeout_s=4)


def capture_expecting_fault(config):
    with CameraWorker(config) as worker, pytest.raises(CameraError) as raised:
        worker.capture_image()
    return raised.value.fault


def assert_captures_fresh_image(worker, camera):
    requested_s = time.monotonic()
    assert camera.get_exposure_time_s(worker.capture_image()) > requested_s


@pytest.fixture
def camera():
    return BarcodeCamera()


@pytest.fixture
def base_url(camera):
    with serve_camera(camera) as url:
        yield url


def test_every_configurable_camera_kind_has_driver():
    assert set(get_args(CameraConfig.model_fields["kind"].annotation)) == {*CAMERA_DRIVERS, "directory"}


def test_simulated_stream_delivers_stale_frames_to_plain_opencv(camera, base_url):
    capture = cv2.VideoCapture(base_url + STREAM_PATH, cv2.CAP_FFMPEG)
    time.sleep(1)
    requested_s = time.monotonic()
    _, image = capture.read()
    capture.release()
    assert camera.get_exposure_time_s(image) < requested_s - 0.5


def test_stream_image_is_fresh_despite_backlog(camera, base_url):
    with CameraWorker(build_camera_config(base_url + STREAM_PATH, "stream")) as worker:
        for idle_s, stall_s in [(0, 0), (1, 0), (0.2, 0.4), (2, 2.3), (0, 0)]:
            camera.is_hung = stall_s > 0
            Timer(stall_s, setattr, (camera, "is_hung", False)).start()
            time.sleep(idle_s)
            assert_captures_fresh_image(worker, camera)


@pytest.mark.parametrize(
    ("fault_attribute", "expected_codes"),
    [
        ("is_hung", {FaultCode.CAMERA_HUNG, FaultCode.CAMERA_LOST}),
        ("is_disconnected", {FaultCode.CAMERA_LOST}),
        ("is_frozen", {FaultCode.CAMERA_FROZEN}),
    ],
)
def test_failed_stream_is_reported_and_reopened(camera, base_url, fault_attribute, expected_codes):
    with CameraWorker(build_camera_config(base_url + STREAM_PATH, "stream")) as worker:
        worker.capture_image()
        setattr(camera, fault_attribute, True)
        with pytest.raises(CameraError) as raised:
            worker.capture_image()
        assert raised.value.fault.code in expected_codes
        setattr(camera, fault_attribute, False)
        assert_captures_fresh_image(worker, camera)


@given(
    initial_backlog=st.integers(0, 40),
    stalls=st.lists(st.tuples(st.floats(3, 25), st.floats(0, 8)), max_size=4),
    frames_per_s=st.integers(5, 60),
)
def test_exposure_bound_is_never_later_than_exposure(initial_backlog, stalls, frames_per_s):
    estimator = ExposureTimeEstimator(opened_s=0)
    period_s = 1 / frames_per_s
    arrival_s = 0.0
    tight_bound_count = 0
    for frame_index in range(-initial_backlog, 40 * frames_per_s):
        exposure_s = frame_index / frames_per_s
        arrival_s = max(arrival_s + 0.002, exposure_s + period_s)
        for stall_start_s, stall_duration_s in sorted(stalls):
            if stall_start_s < arrival_s < stall_start_s + stall_duration_s:
                arrival_s = stall_start_s + stall_duration_s
        bound_s = estimator.add_frame(arrival_s, cpu_time_s=frame_index * 0.002)
        assert bound_s <= exposure_s + 1e-6
        if bound_s > exposure_s - 2 * period_s:
            tight_bound_count += 1
    assert tight_bound_count > 3 * frames_per_s


def test_exposure_bound_is_unknown_while_reader_is_saturated():
    estimator = ExposureTimeEstimator(opened_s=0)
    bounds_s = {estimator.add_frame(index / 10, cpu_time_s=index / 10) for index in range(100)}
    assert bounds_s == {-math.inf}


def test_cached_snapshot_is_skipped(camera):
    jpegs = itertools.chain([camera.capture_jpeg()] * 5, iter(camera.capture_jpeg, None))
    with (
        serve_http(lambda handler: send_response(handler, 200, next(jpegs))) as address,
        CameraWorker(build_camera_config(f"http://{address}", "snapshot")) as worker,
    ):
        assert_captures_fresh_image(worker, camera)


def test_frame_of_wrong_size_is_rejected(base_url):
    fault = capture_expecting_fault(CameraConfig(source=base_url + SNAPSHOT_PATH, kind="snapshot"))
    assert fault.code == FaultCode.CAMERA_SIZE
    assert "256×64" in fault.cause
    assert "782×576" in fault.cause


def test_missing_v4l2_device_names_source_key(tmp_path):
    fault = capture_expecting_fault(CameraConfig(source=str(tmp_path / "video0")))
    assert fault.code == FaultCode.CAMERA_LOST
    assert "[camera] source" in fault.action


def test_regular_file_is_rejected_as_v4l2_device(tmp_path):
    (tmp_path / "video0").touch()
    fault = capture_expecting_fault(CameraConfig(source=str(tmp_path / "video0")))
    assert fault.code == FaultCode.CAMERA_LOST
    assert "V4L2" in fault.action


class FakeV4l2Capture:
    """Has only the controls in `ranges`, and clamps a value to its range, as V4L2 drivers do."""

    def __init__(self, ranges):
        self._ranges = ranges
        self.values = {}
        self.is_released = False

    def isOpened(self):
        return True

    def set(self, property_id, value):
        if property_id in self._ranges:
            self.values[property_id] = np.clip(value, *self._ranges[property_id])
        return property_id in self._ranges

    def get(self, property_id):
        return self.values.get(property_id, -1)

    def grab(self):
        return False

    def release(self):
        self.is_released = True


def open_fake_v4l2_camera(monkeypatch, tmp_path, capture, **settings):
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    (tmp_path / "video0").touch()
    return open_camera(CameraConfig(source=str(tmp_path / "video0"), **settings))


@pytest.mark.parametrize(
    ("settings", "ranges", "expected_detail"),
    [
        ({"exposure": 100}, {}, "exposure = 100"),
        ({"exposure": 9000}, {cv2.CAP_PROP_EXPOSURE: (1, 5000)}, "5000"),
        (
            {"exposure": 100},
            {cv2.CAP_PROP_EXPOSURE: (1, 5000), cv2.CAP_PROP_AUTO_EXPOSURE: (3, 3)},
            "automatic",
        ),
        ({"lens_focus": 0}, {}, "lens_focus = 0"),
    ],
)
def test_rejected_v4l2_control_is_reported(monkeypatch, tmp_path, settings, ranges, expected_detail):
    capture = FakeV4l2Capture(ranges)
    with pytest.raises(CameraError) as raised:
        open_fake_v4l2_camera(monkeypatch, tmp_path, capture, **settings)
    assert raised.value.fault.code == FaultCode.CAMERA_CONTROL
    assert expected_detail in raised.value.fault.cause
    assert capture.is_released


def test_v4l2_camera_without_automatic_modes_accepts_controls(monkeypatch, tmp_path):
    capture = FakeV4l2Capture({cv2.CAP_PROP_EXPOSURE: (1, 5000), cv2.CAP_PROP_FOCUS: (0, 255)})
    open_fake_v4l2_camera(monkeypatch, tmp_path, capture, exposure=100, lens_focus=30).close()
    assert capture.values == {cv2.CAP_PROP_EXPOSURE: 100, cv2.CAP_PROP_FOCUS: 30}


def test_genicam_camera_delivers_live_bgr_images():
    config = CameraConfig(
        source=GENTL_PRODUCER, kind="genicam", serial_number="0", width_px=400, height_px=400
    )
    with CameraWorker(config) as worker:
        images = [worker.capture_image() for _ in range(3)]
    blue, _, red = images[0].mean(axis=(0, 1))
    assert red > blue, "the first camera's ball is red"


def test_genicam_camera_times_out_on_incomplete_buffers(monkeypatch):
    monkeypatch.setattr(genicam.gentl.Buffer, "is_complete", lambda _: False)
    config = CameraConfig(source=GENTL_PRODUCER, kind="genicam", serial_number="0", timeout_s=0.5)
    with closing(open_camera(config)) as camera, pytest.raises(CameraError) as raised:
        next(camera.read_images(0))
    assert raised.value.fault.code == FaultCode.CAMERA_HUNG


def test_ambiguous_genicam_camera_lists_serial_numbers():
    fault = capture_expecting_fault(CameraConfig(source=GENTL_PRODUCER, kind="genicam"))
    assert "0, 1, 2" in fault.cause


@pytest.mark.parametrize(
    ("pattern", "red_row", "red_column"), [("RG", 0, 0), ("GR", 0, 1), ("GB", 1, 0), ("BG", 1, 1)]
)
def test_demosaicing_preserves_red(pattern, red_row, red_column):
    raw_image = np.zeros((8, 12), np.uint8)
    raw_image[red_row::2, red_column:8:2] = 200
    component = SimpleNamespace(
        data_format=f"Bayer{pattern}8", data=raw_image.ravel(), width=8, height=8, x_padding=4
    )
    assert convert_to_bgr(component)[4, 4].tolist() == [0, 0, 200]
