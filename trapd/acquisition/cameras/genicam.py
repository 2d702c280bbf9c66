"""GenICam industrial cameras, through harvesters and the vendor's GenTL producer."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import cv2

from trapd.config.station import CameraConfig
from trapd.core.faults import CameraError, FaultCode
from trapd.utils.arrays import ImageArray

# GenICam names a Bayer pattern by its first row, as OpenCV's four-letter names do.
BGR_CONVERSIONS = {
    "BGR8": None,
    "RGB8": cv2.COLOR_RGB2BGR,
    "BGRa8": cv2.COLOR_BGRA2BGR,
    "RGBa8": cv2.COLOR_RGBA2BGR,
    "Mono8": cv2.COLOR_GRAY2BGR,
    "BayerRG8": cv2.COLOR_BayerRGGB2BGR,
    "BayerGR8": cv2.COLOR_BayerGRBG2BGR,
    "BayerGB8": cv2.COLOR_BayerGBRG2BGR,
    "BayerBG8": cv2.COLOR_BayerBGGR2BGR,
}


class GenicamCamera:
    """Uses the frame size, exposure and pixel format that the vendor's tool saved in the camera."""

    def __init__(self, config: CameraConfig) -> None:
        try:
            # An optional extra.
            from harvesters.core import Harvester
        except ImportError:
            raise CameraError(
                FaultCode.CAMERA_LOST,
                '[camera] kind = "genicam" requires the harvesters package.',
                "Install trapd's [genicam] extra.",
            ) from None
        self._timeout_s = config.timeout_s
        with ExitStack() as stack, _translate_errors("open"):
            harvester = stack.enter_context(Harvester())
            harvester.add_file(config.source, check_existence=True)
            harvester.update()
            serial_numbers = [device.serial_number for device in harvester.device_info_list]
            device_index = _find_device_index(serial_numbers, config.serial_number)
            self._acquirer = stack.enter_context(harvester.create(device_index))
            self._resources = stack.pop_all()

    def read_images(self, not_before_s: float) -> Generator[ImageArray, None, None]:
        """Yield images from a newly started acquisition, so that no buffer can hold a stale one."""
        with _translate_errors("deliver a frame"):
            self._acquirer.start()
            try:
                while True:
                    with self._fetch_complete_buffer() as buffer:
                        image = convert_to_bgr(buffer.payload.components[0])
                    yield image
            finally:
                self._acquirer.stop()

    def close(self) -> None:
        with suppress(CameraError), _translate_errors("close"):
            self._resources.close()

    def _fetch_complete_buffer(self) -> Any:
        # harvesters' `fetch` restarts its timeout at each incomplete buffer; `try_fetch` returns None.
        deadline_s = time.monotonic() + self._timeout_s
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            buffer = self._acquirer.try_fetch(timeout=remaining_s)
            if buffer is not None:
                return buffer
        raise CameraError(
            FaultCode.CAMERA_HUNG,
            f"The GenICam camera delivered no complete frame within {self._timeout_s:g} s.",
            "Check its cable and that its trigger mode is off, or lower its packet size or frame rate.",
        )


def _find_device_index(serial_numbers: list[str], requested_serial_number: str) -> int:
    """Return the index of the only matching device. An empty `requested_serial_number` matches all."""
    matching_indices = [
        index
        for index, serial_number in enumerate(serial_numbers)
        if requested_serial_number in ("", serial_number)
    ]
    if len(matching_indices) != 1:
        raise CameraError(
            FaultCode.CAMERA_LOST,
            f"[camera] serial_number = {requested_serial_number!r} must match exactly one GenICam camera; "
            f"found: {', '.join(serial_numbers) or 'none'}.",
            "Check the cable, and set [camera] serial_number.",
        )
    return matching_indices[0]


def convert_to_bgr(component: Any) -> ImageArray:
    """Return a BGR copy of a harvesters image component."""
    pixel_format = component.data_format.removesuffix("Packed")
    if pixel_format not in BGR_CONVERSIONS:
        raise CameraError(
            FaultCode.CAMERA_LOST,
            f"The camera's pixel format {pixel_format} is not supported.",
            f"Set it to one of {', '.join(BGR_CONVERSIONS)}.",
        )
    padded_rows = component.data.reshape(component.height, -1)
    rows = padded_rows[:, : padded_rows.shape[1] - component.x_padding]
    image: ImageArray = rows.reshape(component.height, component.width, -1)
    conversion = BGR_CONVERSIONS[pixel_format]
    return image.copy() if conversion is None else cv2.cvtColor(image, conversion)


@contextmanager
def _translate_errors(operation: str) -> Iterator[None]:
    # The vendor's library, GenTL, GenApi and harvesters have no common exception base class.
    try:
        yield
    except CameraError:
        raise
    except Exception as error:
        raise CameraError(
            FaultCode.CAMERA_LOST,
            f"The GenICam camera failed to {operation} ({type(error).__name__}).",
            "Check its cable, that its trigger mode is off, and the .cti file in [camera] source.",
        ) from None
