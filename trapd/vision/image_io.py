"""Decodes and encodes images: JPEG with simplejpeg, and the other formats with Pillow.

Decoding is strict. A lenient decoder fills a missing region in, and that region would count as bare plate.
"""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageSequence, JpegImagePlugin, TiffImagePlugin

from trapd import MAX_IMAGE_PIXELS
from trapd.core.capture_time import ExifTimes
from trapd.errors import TrapdError
from trapd.utils.arrays import ImageArray

MAX_FILE_BYTES = 2**31 - 1
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
# These are recognized too, so that no image file is skipped silently.
UNSUPPORTED_SUFFIXES = (*RAW_SUFFIXES, ".heic", ".heif", ".avif", ".jxl", ".gif", ".jp2", ".pgm", ".ppm")
# Of the images that `trapd count --draw` writes.
ANNOTATED_SUFFIX = ".marked.jpg"

_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_TIFF_SIGNATURES = (b"II", b"MM")
_PNG_BIT_DEPTH_OFFSET = 24
_DECODED_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "WEBP", "AVIF", "GIF", "JPEG2000", "PPM")
# The gray level with which libjpeg fills missing blocks.
_JPEG_FILL_LEVEL = 128
_JPEG_DATA_LOSS_WARNING = re.compile(
    r"premature end|bad \w+ code|instead of RST|Unsupported marker|before marker 0xd[0-79]", re.IGNORECASE
)
_JPEG_PADDING_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
# The highest 8-bit level of a 16-bit image that uses only 14 bits.
_MAX_14_BIT_LEVEL = 2**14 >> 8

_CORRUPT_JPEG = "the JPEG is truncated or corrupt"
_CORRUPT_TIFF = "the TIFF is corrupt, or of an unsupported type such as 32-bit; save it as PNG"
_CORRUPT_IMAGE = "truncated, corrupt, or not a JPEG, PNG, TIFF, BMP or WebP image"
_TOO_MANY_PIXELS = f"the image is over {MAX_IMAGE_PIXELS // 10**6} MP"

# Pillow rejects an image of more than twice this many pixels.
Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2


class ImageDecodeError(TrapdError):
    pass


class FileAccessError(ImageDecodeError):
    """The file could not be read, whatever its content."""


class DecodedImage(NamedTuple):
    image: ImageArray
    # Bits per sample in the file, where that is 1 or more than 8; otherwise 8.
    bit_depth: int = 8
    # The file's content, if it is a JPEG that needs no rotation and no lenient decoder.
    jpeg: bytes | None = None


def is_image_name(name: str) -> bool:
    """Return whether `name` is an image's, but not a hidden file's (such as AppleDouble's) or an output's."""
    has_suffix = name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES)
    return has_suffix and not name.startswith(".") and not name.endswith(ANNOTATED_SUFFIX)


def read_exif_times(path: Path) -> ExifTimes:
    """Read only the file's header. The times are empty if it has none, or is unreadable."""
    tags = ExifTags.Base
    try:
        with open_pillow_image(path) as pillow_image:
            # A PNG's own method would decode the whole image.
            exif = Image.Image.getexif(pillow_image)
            fields = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    # Pillow raises many types for a corrupt file.
    except Exception:
        return ExifTimes()

    def format_time(time_tag: int, offset_tag: int) -> str:
        return "".join(str(fields.get(tag, "")).strip("\0 ") for tag in (time_tag, offset_tag))

    return ExifTimes(
        original=format_time(tags.DateTimeOriginal, tags.OffsetTimeOriginal)
        or format_time(tags.DateTimeDigitized, tags.OffsetTimeDigitized),
        modified=format_time(tags.DateTime, tags.OffsetTime),
    )


def read_image(path: Path) -> ImageArray:
    return read_image_file(path).image


def read_image_file(path: Path) -> DecodedImage:
    """Read a file as `decode_image` does. Also reject one whose bit depth would make it miscounted."""
    try:
        file_bytes = path.stat().st_size
        if file_bytes > MAX_FILE_BYTES:
            raise ImageDecodeError(f"the file has {file_bytes / 10**9:.1f} GB; the limit is 2 GB")
        # Most raw files are TIFF containers, of which only the preview would be read.
        if path.suffix.lower() in RAW_SUFFIXES:
            raise ImageDecodeError("a camera's raw file is not supported; export it as JPEG or TIFF")
        decoded = _decode_content(path.read_bytes())
        _check_bit_depth(decoded.image, decoded.bit_depth)
    except OSError as error:
        raise FileAccessError(f"{path}: {error.strerror}") from None
    except ImageDecodeError as error:
        raise ImageDecodeError(f"{path}: {error}") from None
    return decoded


def decode_image(content: bytes) -> ImageArray:
    """Return an 8-bit BGR image, rotated by its EXIF orientation. Transparent regions are white."""
    return _decode_content(content).image


def encode_jpeg(image: ImageArray, quality: int = 95) -> bytes:
    content: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, "BGR")
    return content


def write_image(path: Path, image: ImageArray) -> None:
    """Write `image` as JPEG, whatever the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_jpeg(image))


def create_thumbnail(jpeg: bytes, min_width_px: int) -> bytes:
    """Return a smaller JPEG. It is downscaled while decoding, which is much faster than a resize."""
    try:
        thumbnail: bytes = simplejpeg.encode_jpeg(simplejpeg.decode_jpeg(jpeg, min_width=min_width_px), 75)
    except ValueError:
        raise ImageDecodeError(_CORRUPT_JPEG) from None
    return thumbnail


@contextmanager
def open_pillow_image(path: Path) -> Iterator[Image.Image]:
    """Open a file with Pillow, to read its header or palette. Errors are raised as `ImageDecodeError`."""
    try:
        # Given a path, Pillow 12 memory-maps an uncompressed TIFF, and scrambles it if it is rotated.
        with path.open("rb") as file, _open_without_warnings(file) as pillow_image:
            yield pillow_image
    except Image.DecompressionBombError:
        raise ImageDecodeError(f"{path}: {_TOO_MANY_PIXELS}") from None
    except (OSError, SyntaxError, ValueError) as error:
        default_reason = _CORRUPT_TIFF if path.suffix.lower().startswith(".tif") else _CORRUPT_IMAGE
        raise ImageDecodeError(f"{path}: {getattr(error, 'strerror', None) or default_reason}") from None


@contextmanager
def _suppress_pillow_warnings() -> Iterator[None]:
    """Pillow warns about large images and malformed EXIF fields."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


@contextmanager
def _open_without_warnings(file: IO[bytes]) -> Iterator[Image.Image]:
    with _suppress_pillow_warnings(), Image.open(file) as pillow_image:
        yield pillow_image


def _decode_content(content: bytes) -> DecodedImage:
    if not content:
        raise ImageDecodeError("the file is empty")
    if content.startswith(_JPEG_SIGNATURE):
        return _decode_jpeg(content)
    return _decode_with_pillow(content)


def _check_bit_depth(image: ImageArray, bit_depth: int) -> None:
    if bit_depth == 1:
        raise ImageDecodeError("the image is 1-bit black and white; scan it in color or grayscale")
    # Industrial cameras store 10 to 14 bits in 16-bit files, and do not record how many.
    if bit_depth > 8 and image.max() <= _MAX_14_BIT_LEVEL:
        raise ImageDecodeError("the image uses at most 14 of its 16 bits, so it is dark; save it with 8 bits")


def _decode_jpeg(content: bytes) -> DecodedImage:
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(content)
        if height * width > MAX_IMAGE_PIXELS:
            raise ImageDecodeError(_TOO_MANY_PIXELS)
        image = simplejpeg.decode_jpeg(content, "BGR", strict=True)
    # The KeyError is for an uncommon chroma subsampling mode.
    except (ValueError, KeyError) as error:
        return DecodedImage(_decode_irregular_jpeg(content, str(error)))
    orientation = _read_jpeg_orientation(content)
    return DecodedImage(_apply_orientation(image, orientation), jpeg=content if orientation == 1 else None)


def _decode_irregular_jpeg(content: bytes, warning: str) -> ImageArray:
    """Decode a JPEG that the strict decoder rejected with `warning`, provided that no image data was lost.

    simplejpeg cannot continue past a warning in the header, so Pillow decodes these.
    """
    padding = _JPEG_PADDING_WARNING.search(warning)
    if padding:
        # Some cameras pad with zeros. Any other leftover bytes mean that the decoder lost synchronization.
        if bytes(int(padding[1])) + _JPEG_END_MARKER not in content:
            raise ImageDecodeError(_CORRUPT_JPEG)
        return _decode_with_pillow(content).image
    if _JPEG_DATA_LOSS_WARNING.search(warning):
        raise ImageDecodeError(_CORRUPT_JPEG)
    image = _decode_with_pillow(content).image
    # Only the first warning is reported, so a harmless one may hide a truncation. After the EXIF
    # orientation is applied, the filled region may be on any side.
    borders = (image[0], image[-1], image[:, 0], image[:, -1])
    if any((border == _JPEG_FILL_LEVEL).all() for border in borders):
        raise ImageDecodeError(_CORRUPT_JPEG)
    return image


def _read_jpeg_orientation(content: bytes) -> int:
    # A station's own frames have no EXIF segment, and need no header parsing.
    if b"Exif\0\0" not in content:
        return 1
    try:
        with _suppress_pillow_warnings(), JpegImagePlugin.JpegImageFile(io.BytesIO(content)) as header:
            return _get_orientation(header)
    except (OSError, SyntaxError, ValueError):
        return 1


def _get_orientation(pillow_image: Image.Image) -> int:
    """Return the EXIF orientation. `Image.getexif` would also take one from XMP."""
    exif = Image.Exif()
    try:
        exif.load(pillow_image.info.get("exif", b""))
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return orientation if isinstance(orientation, int) else 1


def _apply_orientation(image: ImageArray, orientation: int) -> ImageArray:
    if orientation in (5, 6, 7, 8):
        image = cv2.transpose(image)
    if orientation in (2, 3, 6, 7):
        image = cv2.flip(image, 1)
    if orientation in (3, 4, 7, 8):
        image = cv2.flip(image, 0)
    return image


def _decode_with_pillow(content: bytes) -> DecodedImage:
    try:
        # Only `verify` checks a PNG's checksums, and it leaves the image unusable.
        with _open_without_warnings(io.BytesIO(content)) as pillow_image:
            if pillow_image.format not in _DECODED_FORMATS:
                raise ImageDecodeError(_CORRUPT_IMAGE)
            _check_single_page(pillow_image)
            pillow_image.verify()
        with _open_without_warnings(io.BytesIO(content)) as pillow_image:
            _check_png_rows(pillow_image, content)
            bit_depth = _get_bit_depth(pillow_image, content)
            image = _convert_to_bgr(pillow_image, bit_depth)
            # Pillow applies a TIFF's orientation itself.
            orientation = 1 if pillow_image.format == "TIFF" else _get_orientation(pillow_image)
    except ImageDecodeError:
        raise
    except Image.DecompressionBombError:
        raise ImageDecodeError(_TOO_MANY_PIXELS) from None
    # Pillow raises many types for a corrupt file, from OSError to SyntaxError.
    except Exception:
        is_tiff = content.startswith(_TIFF_SIGNATURES)
        raise ImageDecodeError(_CORRUPT_TIFF if is_tiff else _CORRUPT_IMAGE) from None
    return DecodedImage(_apply_orientation(image, orientation), bit_depth)


def _check_single_page(pillow_image: Image.Image) -> None:
    if pillow_image.format != "TIFF":
        return
    sizes = [page.size for page in ImageSequence.Iterator(pillow_image)]
    # Smaller pages are previews.
    page_count = sizes.count(sizes[0])
    if page_count > 1:
        raise ImageDecodeError(f"the TIFF has {page_count} pages; save each as a separate file")


def _check_png_rows(pillow_image: Image.Image, content: bytes) -> None:
    """Reject a PNG whose data ends before its last row. Pillow leaves such rows zero; libpng fails."""
    if pillow_image.format != "PNG":
        return
    width, height = pillow_image.size
    # The last pass of an interlaced image ends in either of these.
    last_rows = np.asarray(pillow_image.crop((0, max(height - 2, 0), width, height)))
    if not all(row.any() for row in last_rows) and _decode_with_opencv(content) is None:
        raise ImageDecodeError(_CORRUPT_IMAGE)


def _decode_with_opencv(content: bytes) -> ImageArray | None:
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)


def _get_bit_depth(pillow_image: Image.Image, content: bytes) -> int:
    """Return the depth as stored. Pillow's mode does not show it for a color image."""
    if pillow_image.mode == "1":
        return 1
    if isinstance(pillow_image, TiffImagePlugin.TiffImageFile):
        return max(8, *pillow_image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,)))
    if pillow_image.format == "PNG":
        return max(8, content[_PNG_BIT_DEPTH_OFFSET])
    if pillow_image.format in ("PPM", "JPEG2000"):
        stored_image = _decode_with_opencv(content)
        return 8 if stored_image is None else 8 * stored_image.itemsize
    return 8


def _convert_to_bgr(pillow_image: Image.Image, bit_depth: int) -> ImageArray:
    if bit_depth > 16 or pillow_image.mode == "F":
        raise ValueError(f"mode {pillow_image.mode} with {bit_depth} bits is not supported")
    if pillow_image.mode.startswith("I"):
        # `convert` would clip a deep grayscale image at 255, not scale it.
        gray = (np.asarray(pillow_image).clip(0) >> (bit_depth - 8)).astype(np.uint8)
        if _is_white_zero(pillow_image):
            gray = 255 - gray
        return cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR)
    if pillow_image.has_transparency_data:
        rgba = np.array(pillow_image.convert("RGBA"))
        # A threshold, because blending would fade the insects of a uniformly translucent layer.
        rgba[rgba[..., 3] < rgba[..., 3].max() / 2] = 255
        return cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR)
    if pillow_image.mode != "RGB":
        pillow_image = pillow_image.convert("RGB")
    return cv2.cvtColor(np.asarray(pillow_image), cv2.COLOR_RGB2BGR)


def _is_white_zero(pillow_image: Image.Image) -> bool:
    """Return whether a TIFF stores white as 0. Pillow inverts such a file only up to 8 bits."""
    return (
        isinstance(pillow_image, TiffImagePlugin.TiffImageFile)
        and pillow_image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    )
