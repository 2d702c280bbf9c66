import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import ImageDecodeError, decode_image, encode_jpeg, read_image

IMAGE = generate_plate(size_mm=(40, 30)).image
GRAY = IMAGE[..., 1]


def encode_with_opencv(suffix, image=IMAGE, options=()):
    return cv2.imencode(suffix, image, options)[1].tobytes()


def encode_with_pillow(pillow_image, image_format, **options):
    output = io.BytesIO()
    pillow_image.save(output, image_format, **options)
    return output.getvalue()


def encode_png_with_missing_rows():
    """Return a PNG with valid checksums, whose header declares 10 more rows than its data has."""
    content = encode_with_opencv(".png", IMAGE[:-10])
    header = content[12:20] + struct.pack(">I", len(IMAGE)) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def decode_with_opencv(content):
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


PILLOW_IMAGE = Image.fromarray(IMAGE[..., ::-1])
JPEG = encode_jpeg(IMAGE)
PNG = encode_with_opencv(".png")
TIFF = encode_with_opencv(".tif")
# Bytes between two segments cause a harmless warning.
JPEG_WITH_WARNING = JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
LOSSLESS_FILES = {
    "png": PNG,
    "bmp": encode_with_opencv(".bmp"),
    "16-bit tiff": encode_with_opencv(".tif", IMAGE.astype(np.uint16) * 257),
    "16-bit png": encode_with_opencv(".png", IMAGE.astype(np.uint16) * 257),
    "png with alpha": encode_with_opencv(".png", cv2.cvtColor(IMAGE, cv2.COLOR_BGR2BGRA)),
}
PADDED_JPEGS = {
    "between segments": JPEG_WITH_WARNING,
    "after end marker": JPEG + b"a phone's trailer",
    "before end marker": JPEG[:-2] + bytes(40) + JPEG[-2:],
}
INCOMPLETE_FILES = {
    "empty": b"",
    "text": b"text",
    "jpeg signature only": JPEG[:4],
    "truncated jpeg": JPEG[: len(JPEG) // 2],
    "truncated jpeg with end marker": JPEG[: len(JPEG) // 2] + JPEG[-2:],
    "truncated jpeg after harmless warning": JPEG_WITH_WARNING[: len(JPEG) // 2] + JPEG[-2:],
    "truncated png": PNG[:-200],
    "png with missing rows": encode_png_with_missing_rows(),
    "png with flipped bit": PNG[:-30] + bytes([PNG[-30] ^ 1]) + PNG[-29:],
    "truncated bmp": LOSSLESS_FILES["bmp"][:-2000],
    "truncated webp": encode_with_opencv(".webp", options=[cv2.IMWRITE_WEBP_QUALITY, 80])[:-200],
    "tiff with zeroed range": TIFF[:3000] + bytes(3000) + TIFF[6000:],
    "tiff with two pages": cv2.imencodemulti(".tif", [IMAGE] * 2)[1].tobytes(),
}


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_decode_returns_original_pixels_of_lossless_file(name):
    assert np.array_equal(decode_image(LOSSLESS_FILES[name]), IMAGE)


def test_decode_accepts_png_with_black_last_rows():
    image = IMAGE.copy()
    image[-10:] = 0
    assert np.array_equal(decode_image(encode_with_opencv(".png", image)), image)


@pytest.mark.parametrize("suffix", [".ppm", ".jp2"])
def test_read_rejects_14_bit_color_data_in_16_bit_file(tmp_path, suffix):
    path = tmp_path / f"plate{suffix}"
    path.write_bytes(encode_with_opencv(suffix, IMAGE.astype(np.uint16) * 64))
    with pytest.raises(ImageDecodeError, match="14 of its 16"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_decode_scales_16_bit_grayscale_to_8_bits(suffix):
    content = encode_with_opencv(suffix, GRAY.astype(np.uint16) * 257)
    assert np.array_equal(decode_image(content), np.dstack([GRAY] * 3))


@pytest.mark.parametrize(
    ("mode", "options"),
    [("L", {}), ("CMYK", {}), ("CMYK", {"subsampling": 1}), ("RGB", {"progressive": True})],
    ids=["grayscale", "cmyk", "uncommon subsampling", "progressive"],
)
def test_decode_matches_opencv_on_jpeg_variant(mode, options):
    content = encode_with_pillow(PILLOW_IMAGE.convert(mode), "JPEG", **options)
    np.testing.assert_allclose(decode_image(content).astype(int), decode_with_opencv(content), atol=2)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_applies_exif_orientation_as_opencv_does(image_format, orientation):
    content = encode_with_pillow(PILLOW_IMAGE, image_format, exif=make_exif(orientation))
    assert np.array_equal(decode_image(content), decode_with_opencv(content))


@pytest.mark.parametrize("name", PADDED_JPEGS)
def test_decode_ignores_jpeg_padding(name):
    assert np.array_equal(decode_image(PADDED_JPEGS[name]), decode_image(JPEG))


def test_decode_ignores_malformed_exif():
    segment = b"Exif\0\0not a TIFF header"
    content = JPEG[:2] + b"\xff\xe1" + struct.pack(">H", len(segment) + 2) + segment + JPEG[2:]
    assert np.array_equal(decode_image(content), decode_image(JPEG))


@pytest.mark.parametrize("name", INCOMPLETE_FILES)
def test_decode_rejects_incomplete_image(name):
    with pytest.raises(ImageDecodeError):
        decode_image(INCOMPLETE_FILES[name])


def test_decode_rejects_jpeg_with_overwritten_block():
    rng = np.random.default_rng(0)
    content = encode_jpeg(cv2.add(IMAGE, rng.integers(0, 30, IMAGE.shape, np.uint8)))
    for start in rng.integers(1000, len(content) - 2000, 40):
        with pytest.raises(ImageDecodeError):
            decode_image(content[:start] + rng.bytes(512) + content[start + 512 :])


def test_decode_rejects_oversized_png_from_header():
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + PNG[24:29]
    with pytest.raises(ImageDecodeError, match="250 MP"):
        decode_image(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


def test_decode_rejects_oversized_jpeg_from_header():
    size_offset = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(ImageDecodeError, match="250 MP"):
        decode_image(JPEG[:size_offset] + struct.pack(">HH", 20_000, 20_000) + JPEG[size_offset + 4 :])


@pytest.mark.parametrize(("name", "alpha"), [("a.png", 0), ("a.tif", 128)])
def test_read_ignores_uniform_alpha(tmp_path, name, alpha):
    layer = PILLOW_IMAGE.copy()
    layer.putalpha(alpha)
    layer.save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), IMAGE)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_read_fills_transparency_with_white_and_applies_orientation(tmp_path, suffix):
    rgba = cv2.cvtColor(IMAGE, cv2.COLOR_BGR2RGBA)
    rgba[:100, :, 3] = 0
    path = tmp_path / f"a{suffix}"
    Image.fromarray(rgba).save(path, exif=make_exif(6), lossless=True, method=0)
    assert np.array_equal(read_image(path), np.rot90(np.where(rgba[..., 3:], IMAGE, 255), -1))


@pytest.mark.parametrize(
    ("name", "content", "expected_value"),
    [
        ("a.png", encode_with_opencv(".png", IMAGE.astype(np.uint16) << 4), "16 bits"),
        ("a.tif", encode_with_opencv(".tif", IMAGE.astype(np.uint16) << 6), "16 bits"),
        ("a.tif", encode_with_opencv(".tif", GRAY.astype(np.float32)), "32-bit"),
        ("a.NEF", TIFF, "raw"),
        ("a.png", encode_with_opencv(".png", GRAY // 128, [cv2.IMWRITE_PNG_BILEVEL, 1]), "1-bit"),
    ],
    ids=["12 bits", "14 bits", "floats", "raw", "1 bit"],
)
def test_read_rejects_file_that_would_be_miscounted(tmp_path, name, content, expected_value):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ImageDecodeError, match=f"{name}: .*{expected_value}"):
        read_image(tmp_path / name)
