"""Logins, proxies and size changes of network cameras."""

import base64
import hashlib
import io
import itertools
import ssl
import time
from contextlib import closing
from urllib.request import parse_http_list, parse_keqv_list

import cv2
import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support.http_camera import send_mjpeg, send_response, serve_http
from support.rigs import get_true_position
from support.stations import build_station_config, run_single_sweep
from trapd.acquisition.cameras import http_client, open_camera
from trapd.acquisition.cameras.mjpeg import split_jpegs
from trapd.acquisition.cameras.worker import CameraWorker
from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.sim.station import simulate_station
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import encode_jpeg

SHAPE = (96, 128, 3)
PASSWORD = "Ri/ce#27?稻"
BASIC_CHALLENGE = 'Basic realm="camera"'
rng = np.random.default_rng(0)


def capture_noise(shape=SHAPE):
    return rng.integers(0, 256, shape, np.uint8)


def capture_jpeg():
    return encode_jpeg(capture_noise())


def send_frames(handler):
    if handler.path.endswith("mjpg"):
        send_mjpeg(handler, iter(capture_jpeg, None))
    else:
        send_response(handler, 200, capture_jpeg())


def build_config(source, kind="snapshot", timeout_s=10):
    return CameraConfig(
        source=source, kind=kind, width_px=128, height_px=96, stream_delay_s=0, timeout_s=timeout_s
    )


def capture_image(source, kind="snapshot"):
    with CameraWorker(build_config(source, kind)) as camera:
        return camera.capture_image()


def capture_expecting_fault(source, kind="snapshot"):
    with pytest.raises(CameraError) as raised:
        capture_image(source, kind)
    return raised.value.fault


def require_basic_login(*challenges):
    def handle_get(handler):
        if (
            handler.headers["Authorization"]
            == "Basic " + base64.b64encode(f"viewer:{PASSWORD}".encode()).decode()
        ):
            send_frames(handler)
        else:
            send_response(handler, 401, b"", *(("WWW-Authenticate", challenge) for challenge in challenges))

    return handle_get


def require_digest_login(*challenges):
    """Follows RFC 7616. Each nonce is good for one request."""
    nonces = [0]

    def is_authorized(handler):
        scheme, _, parameters = handler.headers.get("Authorization", "").partition(" ")
        assert scheme != "Basic", "the plain password must not be sent"
        if not scheme:
            return False
        fields = parse_keqv_list(parse_http_list(parameters))
        algorithm = fields.get("algorithm", "MD5").lower()

        def compute_hash(*parts):
            name = algorithm.removesuffix("-sess").replace("-", "")
            return hashlib.new(name, ":".join(parts).encode()).hexdigest()

        nonce = str(nonces[-1])
        secret = compute_hash("viewer", "camera", PASSWORD)
        if algorithm.endswith("-sess"):
            secret = compute_hash(secret, nonce, fields["cnonce"])
        extra_parts = [fields[key] for key in ("nc", "cnonce", "qop")] if "qop" in fields else []
        return fields["response"] == compute_hash(
            secret, nonce, *extra_parts, compute_hash("GET", handler.path)
        )

    def handle_get(handler):
        is_accepted = is_authorized(handler)
        nonces.append(nonces[-1] + 1)
        if is_accepted:
            send_frames(handler)
            return
        common = f'Digest realm="camera", nonce="{nonces[-1]}"'
        headers = [("WWW-Authenticate", challenge.replace("Digest", common)) for challenge in challenges]
        send_response(handler, 401, b"", *headers)

    return handle_get


@pytest.mark.parametrize(
    "challenges", [[BASIC_CHALLENGE], ["Basic"], [], ['Digest realm="a", nonce="b"', "Basic"]]
)
def test_basic_login_accepts_unencoded_password(challenges):
    with serve_http(require_basic_login(*challenges)) as address:
        assert capture_image(f"http://viewer:{PASSWORD}@{address}/a.jpg").shape == SHAPE


@pytest.mark.parametrize(
    "challenges",
    [
        ["Digest"],
        ['Digest, qop="auth", algorithm=md5'],
        ['Digest, qop="auth-int, auth", opaque=""'],
        ['Digest, qop="auth", algorithm=MD5-sess'],
        ['Digest, qop="auth", algorithm=SHA-256'],
        ['Digest, qop="auth", algorithm=SHA-256', 'Digest, qop="auth", algorithm=MD5'],
        [BASIC_CHALLENGE, 'Digest, qop="auth"'],
        ['Digest, qop="auth"', BASIC_CHALLENGE],
    ],
)
def test_digest_login_succeeds(challenges):
    with serve_http(require_digest_login(*challenges)) as address:
        assert capture_image(f"http://viewer:{PASSWORD}@{address}/a.cgi?channel=1").shape == SHAPE


def test_digest_login_succeeds_on_mjpeg_stream():
    with serve_http(require_digest_login('Digest, qop="auth", algorithm=SHA-256')) as address:
        assert capture_image(f"http://viewer:{PASSWORD}@{address}/a.mjpg", "stream").shape == SHAPE


def test_unsupported_digest_algorithm_is_named():
    with serve_http(require_digest_login("Digest, algorithm=SM3")) as address:
        assert "SM3" in capture_expecting_fault(f"http://viewer:{PASSWORD}@{address}/").cause


@pytest.mark.parametrize("kind", ["snapshot", "stream"])
def test_rejected_login_names_status_but_not_password(kind):
    with serve_http(require_basic_login(BASIC_CHALLENGE)) as address:
        fault = capture_expecting_fault(f"http://viewer:secret@{address}/", kind)
    assert "401" in fault.cause
    assert "secret" not in fault.text


def test_https_camera_is_verified_against_system_authorities(tmp_path, monkeypatch):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serve_http(send_frames, context) as address:
        assert "TLS" in capture_expecting_fault(f"https://{address}/").cause
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert capture_image(f"https://{address}/").shape == SHAPE


def test_slow_snapshot_times_out():
    def send_slowly(handler):
        send_response(handler, 200)
        while True:
            handler.wfile.write(b"\0")
            time.sleep(0.05)

    with (
        serve_http(send_slowly) as address,
        closing(open_camera(build_config(f"http://{address}/", timeout_s=2))) as camera,
        pytest.raises(CameraError) as raised,
    ):
        next(camera.read_images(0))
    assert raised.value.fault.code == FaultCode.CAMERA_HUNG


def test_stream_without_jpegs_is_reported_and_closes():
    with (
        serve_http(lambda handler: send_mjpeg(handler, itertools.repeat(b"no signal"))) as address,
        closing(open_camera(build_config(f"http://{address}/", "stream", timeout_s=2))) as camera,
        pytest.raises(CameraError) as raised,
    ):
        next(camera.read_images(0))
    assert raised.value.fault.code in (FaultCode.CAMERA_HUNG, FaultCode.CAMERA_LOST)


def test_chunked_mjpeg_stream_is_read():
    def send_chunks(handler):
        handler.protocol_version = "HTTP/1.1"
        headers = {"Content-Type": "multipart/x-mixed-replace", "Transfer-Encoding": "chunked"}
        send_response(handler, 200, b"", *headers.items())
        for jpeg in iter(capture_jpeg, None):
            for chunk in (jpeg[:1000], jpeg[1000:]):
                handler.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            time.sleep(0.1 - time.monotonic() % 0.1)

    with serve_http(send_chunks) as address:
        assert capture_image(f"http://{address}/", "stream").shape == SHAPE


def test_oversized_snapshot_is_rejected(monkeypatch):
    monkeypatch.setattr(http_client, "MAX_IMAGE_BYTES", 10**6)
    with serve_http(lambda handler: send_response(handler, 200, bytes(10**6 + 1))) as address:
        assert "1 MB" in capture_expecting_fault(f"http://{address}/").cause


def encode_mpeg_packets(directory, shape):
    """Return a function that gives the next frame of an endless MPEG transport stream."""
    path = directory / f"{shape[0]}.ts"
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), 25, shape[1::-1])
    for _ in range(48):
        writer.write(capture_noise(shape))
    writer.release()
    packets = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 188)
    # A video packet with the "payload unit start" bit begins a frame.
    frame_starts = np.flatnonzero((packets[:, 1] == 0x41) & (packets[:, 2] == 0))
    return [frame.tobytes() for frame in np.split(packets, frame_starts[1:])]


class MpegCamera:
    """Serves a stream that FFmpeg reads. It crops its frames while `is_cropped` is set."""

    def __init__(self, directory):
        self.is_cropped = False
        self._frames = [encode_mpeg_packets(directory, shape) for shape in (SHAPE, (64, 96, 3))]

    def handle_get(self, handler):
        send_response(handler, 200, b"", ("Content-Type", "video/mp2t"))
        for index in itertools.cycle(range(48)):
            # The size can change only at a key frame.
            if index % 12 == 0:
                frames = self._frames[self.is_cropped]
            handler.wfile.write(frames[index])
            time.sleep(0.04 - time.monotonic() % 0.04)


def test_ffmpeg_stream_that_changes_size_is_rejected(tmp_path):
    server = MpegCamera(tmp_path)
    with (
        serve_http(server.handle_get) as address,
        CameraWorker(build_config(f"http://{address}/a.ts", "stream", timeout_s=30)) as camera,
    ):
        assert camera.capture_image().shape == SHAPE
        server.is_cropped = True
        with pytest.raises(CameraError) as raised:
            camera.capture_image()
    assert raised.value.fault.code == FaultCode.CAMERA_SIZE


def test_sweep_is_partial_if_mjpeg_stream_changes_size(tmp_path):
    plate = generate_plate(seed=1, size_mm=(110, 50))
    config = build_station_config(tmp_path, plate, sweep={"patience_s": 0})
    with simulate_station(plate, config) as station:

        def capture_cropping_jpeg():
            is_at_second_stop = get_true_position(station.runner)["x"] > 55
            image = station.camera.render_image()
            return encode_jpeg(image[48:528, 71:711] if is_at_second_stop else image)

        with serve_http(
            lambda handler: send_mjpeg(handler, iter(capture_cropping_jpeg, None), 0.2)
        ) as address:
            camera = CameraConfig(source=f"http://{address}/", kind="stream", stream_delay_s=0, timeout_s=30)
            (sweep,) = run_single_sweep(station.config.model_copy(update={"camera": camera}))
    assert not sweep.message.complete
    assert sweep.message.cause.code == FaultCode.CAMERA_SIZE


@pytest.mark.parametrize(("path", "kind"), [("a.jpg", "snapshot"), ("a.mjpg", "stream"), ("a.ts", "stream")])
def test_camera_is_reached_without_proxy(tmp_path, monkeypatch, path, kind):
    proxied_paths = []

    def reject_request(handler):
        proxied_paths.append(handler.path)
        send_response(handler, 502)

    handle_get = MpegCamera(tmp_path).handle_get if path.endswith(".ts") else send_frames
    with serve_http(reject_request) as proxy_address, serve_http(handle_get) as address:
        monkeypatch.setenv("http_proxy", f"http://{proxy_address}")
        monkeypatch.setenv("no_proxy", "office.example")
        assert capture_image(f"http://{address}/{path}", kind).shape == SHAPE
    assert proxied_paths == []


def encode_with_thumbnail(**options):
    output = io.BytesIO()
    Image.fromarray(capture_noise((16, 16, 3))).save(
        output, "JPEG", exif=b"Exif\0\0" + encode_jpeg(capture_noise((8, 8, 3))), **options
    )
    return output.getvalue()


JPEGS = [
    encode_with_thumbnail(),
    encode_with_thumbnail(progressive=True),
    encode_with_thumbnail(restart_marker_blocks=1),
]


@given(
    chunk_bytes=st.integers(1, 3000), separator=st.sampled_from([b"", b"\r\n--frame\r\n\r\n", b"\xff\0\xff"])
)
def test_jpegs_are_split_whatever_the_chunks_and_boundaries(chunk_bytes, separator):
    truncated_jpeg = JPEGS[0][:-20]
    stream = separator.join([JPEGS[0][-50:], JPEGS[0], truncated_jpeg, *JPEGS[1:]])
    chunks = (stream[start : start + chunk_bytes] for start in range(0, len(stream), chunk_bytes))
    assert list(split_jpegs(chunks)) == JPEGS
