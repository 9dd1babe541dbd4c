"""Turn any ordinary image file into bytes that every decoder reads as a viewer shows them."""

import contextlib
import io
import warnings
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**30
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif"}
    | {".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"}
)
# Named, because some of Pillow's other formats start outside programs.
FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "PPM", "JPEG2000"]
CHANNELS = (1, 3, 4)
LOSSY = {"JPEG", "MPO", "AVIF", "HEIF"}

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


def standardise(data: bytes, max_side: int | None = None, *, keep_webp: bool = False) -> Stored:
    """An upright 8-bit JPEG or PNG: the same bytes where they already are one. Decodes, to find damage."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            shrink = max_side / max(width, height) if max_side else 1
            if shrink >= 1 and (extension := _portable_extension(image, data, keep_webp)):
                image.draft("L", (1, 1))  # a JPEG still reads every byte, at a fraction of the cost
                image.load()
                return Stored(data, extension, width, height)
            return _reencode(image, data, min(shrink, 1))
    except Image.DecompressionBombError as error:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        if data[4:8] == b"ftyp" and data[8:12] in (b"heic", b"heix", b"mif1") and "HEIF" not in FORMATS:
            raise BadImage("HEIC needs an extra: in the fastssl checkout, run pip install '.[heic]'") from error
        raise BadImage("not an image" if data else "empty file") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"damaged: {error}") from error


def from_memory(image: Any) -> bytes:
    """A PIL image, or an array or tensor of bytes or of floats from 0 to 1, as a PNG that shows the same."""
    if not isinstance(image, Image.Image):
        image = Image.fromarray(_as_bytes(image))
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels")
    try:
        picture = _as_shown(ImageOps.exif_transpose(image))
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise BadImage(f"damaged: {error}") from error
    picture.info = {}
    picture.save(out := io.BytesIO(), "PNG", compress_level=1)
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


def _portable_extension(image: Image.Image, data: bytes, keep_webp: bool) -> str | None:
    if image.mode not in ("RGB", "L") or image.has_transparency_data or getattr(image, "is_animated", False):
        return None
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        return None
    if image.format == "JPEG" and (image.mode == "L" or image.info.get("adobe_transform") != 0):
        return "jpg"
    if image.format == "PNG" and data[24] == 8:  # the bit depth: Pillow calls 16-bit colour "RGB" too
        return "png"
    if image.format == "WEBP" and keep_webp and data[12:16] != b"VP8X":  # DALI reads only the simple form
        return "webp"
    return None


def _reencode(image: Image.Image, data: bytes, shrink: float) -> Stored:
    lossy = image.format in LOSSY or (image.format == "WEBP" and b"VP8L" not in data[:64])
    longest = round(max(image.size) * shrink)
    image.draft(None, (max(1, round(image.width * shrink)), max(1, round(image.height * shrink))))
    picture = _as_shown(ImageOps.exif_transpose(image))
    picture.thumbnail((longest, longest), Image.Resampling.BICUBIC, reducing_gap=None)
    picture.info = {}
    out = io.BytesIO()
    if not lossy or longest > 65_500:
        picture.save(out, "PNG", compress_level=1)
        return Stored(out.getvalue(), "png", *picture.size)
    picture.save(out, "JPEG", **({"quality": 90} if shrink < 1 else {"quality": 95, "subsampling": 0}))
    return Stored(out.getvalue(), "jpg", *picture.size)


def _as_shown(image: Image.Image) -> Image.Image:
    """8-bit grey or RGB."""
    if image.mode[0] in "IF":
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        grey = _to_eight_bits(values, is_float=image.mode == "F")
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        on_white, on_black = (
            Image.alpha_composite(Image.new("RGBA", image.size, ground), drawing).convert("RGB")
            for ground in ("white", "black")
        )
        return on_white if ImageOps.invert(on_white).getbbox() else on_black  # a white drawing must not vanish
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):
            shown = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            return shown or image
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _to_eight_bits(values: np.ndarray, is_float: bool) -> np.ndarray:
    values = values - min(values.min(), 0)
    peak = float(values.max())
    # Cameras and scanners put 10, 12 or 14 bits in a 16-bit file.
    whites = (1, 255) if is_float else tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
    white = next((white for white in whites if peak <= white), peak)
    return np.rint(values * (255 / white)).astype(np.uint8)
