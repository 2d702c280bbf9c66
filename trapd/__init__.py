"""Counts rice planthoppers in insect light traps."""

import os

MAX_IMAGE_PIXELS = 250_000_000

# OpenCV reads these variables once, on import. Its log messages would duplicate trapd's errors.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_IMAGE_PIXELS))
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "3")
# Otherwise ONNX Runtime stores a device ID and sends telemetry over the station's metered connection.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
