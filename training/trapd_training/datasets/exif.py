"""Reads an image's size and EXIF orientation without decoding it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from trapd.vision.image_io import ImageDecodeError, open_pillow_image
from trapd_training.datasets.schema import WarningLog

PNG_TAIL_BYTES = 2**17


class Orientation(NamedTuple):
    """The steps, in order, that turn a raw image into the oriented one."""

    swaps_axes: bool = False
    mirrors_x: bool = False
    mirrors_y: bool = False


IDENTITY = Orientation()
ORIENTATION_BY_EXIF_VALUE = {
    2: Orientation(mirrors_x=True),
    3: Orientation(mirrors_x=True, mirrors_y=True),
    4: Orientation(mirrors_y=True),
    5: Orientation(swaps_axes=True),
    6: Orientation(swaps_axes=True, mirrors_x=True),
    7: Orientation(swaps_axes=True, mirrors_x=True, mirrors_y=True),
    8: Orientation(swaps_axes=True, mirrors_y=True),
}


@dataclass(frozen=True)
class ImageHeader:
    raw_wh: tuple[int, int]
    orientation: Orientation

    @property
    def oriented_wh(self) -> tuple[int, int]:
        return self.raw_wh[::-1] if self.orientation.swaps_axes else self.raw_wh

    @property
    def has_orientation(self) -> bool:
        return self.orientation != IDENTITY


def read_header(path: Path) -> ImageHeader:
    with open_pillow_image(path) as image:
        exif_value = _read_exif(path, image).get(ExifTags.Base.Orientation, 1)
        orientation = ORIENTATION_BY_EXIF_VALUE.get(exif_value, IDENTITY)
        if image.format == "TIFF" and orientation.swaps_axes:
            # Pillow reports the oriented size of a TIFF.
            return ImageHeader(image.size[::-1], orientation)
        return ImageHeader(image.size, orientation)


def read_header_or_warn(path: Path, warnings: WarningLog) -> ImageHeader | None:
    try:
        return read_header(path)
    except ImageDecodeError as error:
        warnings.add_warning("Skipped images that cannot be opened", error)
        return None


def _read_exif(path: Path, image: Image.Image) -> Image.Exif:
    """Return the EXIF data that the daemon's decoder applies.

    Pillow's `getexif` would add an orientation from XMP, and decode every PNG.
    """
    if image.format == "TIFF":
        return image.getexif()
    if image.format == "PNG":
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - PNG_TAIL_BYTES, 0))
            # Some programs write this chunk after the pixel data.
            if b"eXIf" in file.read():
                image.load()
    exif = Image.Exif()
    exif.load(image.info.get("exif", b""))
    return exif
