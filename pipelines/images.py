"""Turn any ordinary image file into bytes that every decoder reads as a viewer shows them."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

import filetype
import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from fastssl.pipelines.copies import profile_note, signature
from fastssl.pipelines.depth import (
    PNG_DEPTH_AT,
    TIFF_STARTS,
    Extent,
    Samples,
    Scale,
    deep_samples,
    may_be_deep,
    tiff_samples,
)

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**30
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif"}
    | {".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"}
)
# Named, because some of Pillow's other formats start outside programs.
FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "PPM", "JPEG2000"]
CHANNELS = (1, 3, 4)
LOSSY = {"JPEG", "MPO", "WEBP", "AVIF", "HEIF"}
# JPEG's start-of-frame markers. Every decoder reads the first three: baseline, extended and progressive.
JPEG_PROCESSES = [marker for marker in range(0xC0, 0xD0) if marker not in (0xC4, 0xC8, 0xCC)]
PORTABLE_JPEG, LOSSLESS_JPEG = JPEG_PROCESSES[:3], (0xC3, 0xC7, 0xCB, 0xCF)
JPEG_END = b"\xff\xd9"
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
OUR_MARK = ("Software", "fastssl")  # in the pictures that we draw
PROFILE_TOLERANCE = 4  # levels; the many versions of sRGB differ by less

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # we name a damaged file ourselves
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

with contextlib.suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()
    FORMATS.append("HEIF")


class BadImage(Exception):
    """The message says why the file cannot be used."""


class Stored(NamedTuple):
    data: bytes
    extension: str
    width: int
    height: int
    signature: bytes


class Conversion(NamedTuple):
    """How the images of one data set are stored."""

    max_side: int | None = None
    short_side: int | None = None
    scale: Scale = {}
    profiles: bool = True  # whether colours are brought from an RGB profile to sRGB
    keep_webp: bool = False

    def shrink(self, width: int, height: int) -> float:
        return min(
            1, (self.max_side or math.inf) / max(width, height), (self.short_side or math.inf) / min(width, height)
        )


AS_IT_IS = Conversion()


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def read_file(path: str | PurePath, offset: int = 0, size: int | None = None) -> bytes:
    try:
        with open(path, "rb") as file:
            size = file.seek(0, 2) if size is None else size
            if size > MAX_FILE_BYTES:
                raise BadImage(f"over the limit of {MAX_FILE_BYTES:,} bytes a file")
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from error


def standardise(data: bytes, conversion: Conversion = AS_IT_IS) -> Stored:
    """An upright 8-bit JPEG or PNG: the same bytes where they already are one. Decodes, to find damage."""
    with _naming_faults(data):
        if samples := _samples(data):
            return _reencode(samples.picture(conversion.scale), conversion, lossy=False)
        with _open(data) as image:
            extension = _portable_extension(image, data, conversion)
            if not extension or conversion.shrink(*image.size) < 1:
                lossless = (image.format == "JPEG" and _jpeg_process(data) in LOSSLESS_JPEG) or b"VP8L" in data[:64]
                return _reencode(image, conversion, lossy=image.format in LOSSY and not lossless)
            width, height = image.size
            return Stored(data, extension, width, height, signature(image))


def extent_of(path: str, offset: int = 0, size: int | None = None) -> Extent | None:
    """The range of a deep image's values. None for any other file, at the cost of its first bytes."""
    with contextlib.suppress(BadImage):
        if may_be_deep(read_file(path, offset, 32)):
            with _naming_faults(data := read_file(path, offset, size)):
                return samples.extent() if (samples := _samples(data)) else None
    return None


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.info.get(OUR_MARK[0]) == OUR_MARK[1]:
        raise BadImage("fastssl drew it")
    return image


def _samples(data: bytes) -> Samples | None:
    if not may_be_deep(data):
        return None
    if data.startswith(TIFF_STARTS):
        return tiff_samples(data, MAX_PIXELS)
    with _open(data) as image:
        return deep_samples(image, data)


@contextlib.contextmanager
def _naming_faults(data: bytes) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadImage, MemoryError):  # a lack of memory is not the file's fault
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise BadImage(_what_it_is(data)) from error
    except Exception as error:  # the decoders raise many kinds
        raise BadImage(f"damaged: {error}") from error


def _what_it_is(data: bytes) -> str:
    if data[4:8] == b"ftyp" and data[8:12] in (b"heic", b"heix", b"mif1") and "HEIF" not in FORMATS:
        return "HEIC needs an extra: in the fastssl checkout, run pip install '.[heic]'"
    if not data or not (kind := filetype.guess(data)):
        return "not an image" if data else "empty file"
    if f".{kind.extension}" in SUFFIXES:
        return f"damaged, or a rare kind of {kind.extension.upper()} (such as 12-bit JPEG) that fastssl cannot read"
    return f"a {kind.extension.upper()} file ({kind.mime}), which fastssl cannot read; convert it to PNG or TIFF"


def from_memory(image: Any) -> bytes:
    """A PIL image, or an array or tensor of bytes or of floats from 0 to 1, as a file that shows the same."""
    if not isinstance(image, Image.Image):
        image = Image.fromarray(_as_bytes(image))
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels")
    try:
        picture = ImageOps.exif_transpose(image)
        is_deep = picture.mode[0] in "IF"  # it waits for its data set's scale
        picture = picture if is_deep else _as_shown(picture)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise BadImage(f"damaged: {error}") from error
    picture.info = {}
    picture.save(out := io.BytesIO(), "TIFF" if is_deep else "PNG", compress_level=1)
    return out.getvalue()


def _as_bytes(array: Any) -> np.ndarray:
    """A tensor has its channels first, as torch does. An array has them last, unless only the first axis can be."""
    is_tensor = hasattr(array, "detach")
    pixels = np.asarray(array.detach().cpu() if is_tensor else array)
    if pixels.ndim == 3 and len(pixels) in CHANNELS and (is_tensor or pixels.shape[2] not in CHANNELS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNELS)):
        raise BadImage(f"an array of shape {pixels.shape} is not one grey, RGB or RGBA image")
    white = {"f": 1, "b": 1, "i": 255, "u": 255}.get(pixels.dtype.kind)
    if white is None or not (pixels.min() >= 0 and pixels.max() <= white):
        raise BadImage("pixels must be integers from 0 to 255, or floats from 0 to 1, and not normalised")
    return (np.rint(pixels * np.float32(255)) if white == 1 else pixels).astype(np.uint8)


def _portable_extension(image: Image.Image, data: bytes, conversion: Conversion) -> str | None:
    if image.mode not in ("RGB", "L") or image.has_transparency_data or getattr(image, "is_animated", False):
        return None
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 or (conversion.profiles and _to_srgb(image)):
        return None
    if image.format == "JPEG" and (image.mode == "L" or image.info.get("adobe_transform") != 0):
        return "jpg" if _jpeg_process(data) in PORTABLE_JPEG else None
    if image.format == "PNG" and data[PNG_DEPTH_AT] == 8:
        return "png" if _is_flawless_png(data) else None
    if image.format == "WEBP" and conversion.keep_webp and data[12:16] != b"VP8X":  # DALI reads only the simple form
        return "webp"
    return None


def _jpeg_process(data: bytes) -> int | None:
    """Its start-of-frame marker, which Pillow does not tell. None if the frame has no end, which it forgives."""
    at = 2
    while data[at : at + 1] == b"\xff" and at + 4 <= len(data):
        if data[at + 1] in JPEG_PROCESSES:
            return data[at + 1] if data.rfind(JPEG_END) > at else None
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def _is_flawless_png(data: bytes) -> bool:
    """Pillow forgives faults on which the engines' libpng gives up, or crashes."""
    try:
        _open(data).verify()
        imagecodecs.png_decode(data)
    except (SyntaxError, OSError, ValueError, RuntimeError):
        return False
    return PNG_END in data


def _reencode(image: Image.Image, conversion: Conversion, lossy: bool) -> Stored:
    shrink = conversion.shrink(*image.size)
    shortest, longest = (round(side * shrink) for side in sorted(image.size))
    if lossy:
        image.draft(None, (max(1, round(image.width * shrink)), max(1, round(image.height * shrink))))
    upright = ImageOps.exif_transpose(image)
    picture = _as_shown(upright, conversion.profiles)
    note = (
        profile_note(image.info["icc_profile"])
        if conversion.profiles and image.mode == "RGB" and _to_srgb(image)
        else ""
    )
    if shrink < 1 and shortest == conversion.short_side:  # exactly, so that a weak view needs no resampling
        size = (longest, shortest) if picture.width > picture.height else (shortest, longest)
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    else:
        picture.thumbnail((longest, longest), Image.Resampling.BICUBIC, reducing_gap=None)
    picture.info = {}
    out = io.BytesIO()
    found = signature(upright if note else picture)
    if not lossy or longest > 65_500:
        notes = PngImagePlugin.PngInfo()
        if note:
            notes.add_text("comment", note)
        picture.save(out, "PNG", compress_level=1, pnginfo=notes)
        return Stored(out.getvalue(), "png", *picture.size, found)
    picture.save(
        out, "JPEG", comment=note or None, **({"quality": 90} if shrink < 1 else {"quality": 95, "subsampling": 0})
    )
    return Stored(out.getvalue(), "jpg", *picture.size, found)


def _as_shown(image: Image.Image, profiles: bool = True) -> Image.Image:
    """8-bit grey or RGB."""
    to_srgb = _to_srgb(image) if profiles or image.mode == "CMYK" else None
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        on_white, on_black = (
            Image.alpha_composite(Image.new("RGBA", image.size, ground), drawing).convert("RGB")
            for ground in ("white", "black")
        )
        image = on_white if ImageOps.invert(on_white).getbbox() else on_black  # a white drawing must not vanish
    if to_srgb:
        return to_srgb.apply(image.convert(to_srgb.input_mode))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None where the colours are sRGB's already, or the profile cannot be used."""
    profile = image.info.get("icc_profile")
    if not profile or image.mode in ("1", "L", "LA"):
        return None
    return _transform(profile, "CMYK" if image.mode == "CMYK" else "RGB")


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    colours = (np.indices((4, 4, 4)).reshape(3, 8, 8).transpose(1, 2, 0) * 60 + 40).astype(np.uint8)
    change = np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours
    return transform if np.abs(change).max() > PROFILE_TOLERANCE else None
