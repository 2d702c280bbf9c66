"""Camera drivers, one for each `[camera] kind`.

Error messages never quote `[camera] source`, since a URL may contain a password.
"""

from collections.abc import Callable, Generator
from typing import Protocol

from trapd.acquisition.cameras.genicam import GenicamCamera
from trapd.acquisition.cameras.snapshot import SnapshotCamera
from trapd.acquisition.cameras.stream import open_stream_camera
from trapd.acquisition.cameras.v4l2 import open_v4l2_camera
from trapd.config.station import CameraConfig
from trapd.utils.arrays import ImageArray


class Camera(Protocol):
    """An open camera. It is used from one thread, and reports failures as `CameraError`."""

    def read_images(self, not_before_s: float) -> Generator[ImageArray, None, None]:
        """Yield successive BGR images.

        All but the first must have been exposed after `not_before_s`, a past time on the monotonic clock.
        The caller closes the generator before it uses an image, and closing may raise `CameraError` too.
        """

    def close(self) -> None: ...


# To add a kind: implement `Camera`, register it here, and allow its name in `CameraConfig.kind`.
CAMERA_DRIVERS: dict[str, Callable[[CameraConfig], Camera]] = {
    "v4l2": open_v4l2_camera,
    "stream": open_stream_camera,
    "snapshot": SnapshotCamera,
    "genicam": GenicamCamera,
}


def open_camera(config: CameraConfig) -> Camera:
    return CAMERA_DRIVERS[config.kind](config)
