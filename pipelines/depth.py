"""Images of more than 8 bits or 3 bands, and the one scale that brings a data set's to 8 bits."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

# For "integer" and for "float" images, the values that become black and white.
Scale = Mapping[str, Sequence[float]]
# Cameras and scanners put 10, 12 or 14 bits in a 16-bit file.
USUAL_WHITES = {"integer": (255, 1023, 4095, 16383, 65535), "float": (1, 255)}
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_DEPTH_AT = 24
NO_DATA = 1e30  # floats beyond this mark a missing value


class Extent(NamedTuple):
    """The range of one image's values."""

    kind: str
    low: float
    peak: float


class Samples(NamedTuple):
    """An image's values as the file has them."""

    values: np.ndarray  # (height, width, 1 or 3)
    alpha: np.ndarray | None = None
    min_is_white: bool = False
    orientation: int = 1
    profile: bytes | None = None

    def extent(self) -> Extent | None:
        """None for 8 bits. A hot or a dead pixel does not count."""
        if self.values.dtype == np.uint8:
            return None
        kind = "float" if self.values.dtype.kind == "f" else "integer"
        values = self._numbers()
        return Extent(kind, -_shared_peak(-values.min(axis=2)), _shared_peak(values.max(axis=2)))

    def picture(self, scale: Scale) -> Image.Image:
        """In 8 bits. An image of a kind that `scale` lacks is scaled by itself."""
        extent = self.extent()
        black, white = (scale.get(extent.kind) or scale_for([extent])[extent.kind]) if extent else (0, 255)
        levels = np.rint((self._numbers() - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)
        levels = 255 - levels if self.min_is_white else levels
        image = Image.fromarray(levels.squeeze(2) if levels.shape[2] == 1 else levels)
        if self.alpha is not None:
            opaque = 1 if self.alpha.dtype.kind == "f" else np.iinfo(self.alpha.dtype).max
            image.putalpha(Image.fromarray(np.rint(self.alpha * (255 / opaque)).clip(0, 255).astype(np.uint8)))
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        image.info["icc_profile"] = self.profile
        return image

    def _numbers(self) -> np.ndarray:
        return np.where(np.abs(self.values) < NO_DATA, self.values, 0).astype(np.float32)


def scale_for(extents: Iterable[Extent | None]) -> Scale:
    """Round values, so that one more image seldom changes them."""
    found = [extent for extent in extents if extent]
    scale = {}
    for kind in sorted({extent.kind for extent in found}):
        low = min(extent.low for extent in found if extent.kind == kind)
        peak = max(extent.peak for extent in found if extent.kind == kind)
        peak = max(peak, 255) if kind == "integer" else peak if peak > 0 else 1
        white = next((white for white in USUAL_WHITES[kind] if white / 4 < peak <= white), _power_of_two(peak))
        scale[kind] = [-_power_of_two(-low) if low < 0 else 0, white]
    return scale


def may_be_deep(start: bytes) -> bool:
    """By a file's first 32 bytes."""
    if start.startswith(PNG_START):
        return start[PNG_DEPTH_AT : PNG_DEPTH_AT + 1] == b"\x10"
    return start.startswith((*TIFF_STARTS, b"P2", b"P5", b"Pf", b"\0\0\0\x0cjP", b"\xff\x4f"))


def tiff_samples(data: bytes, max_pixels: int) -> Samples | None:
    """None for a TIFF that Pillow shows rightly."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            return None
        has_alpha = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        bands = page.samplesperpixel - has_alpha
        if page.bitspersample <= 8 and bands == (3 if page.photometric == PHOTOMETRIC.RGB else 1):
            return None
        if page.imagewidth * page.imagelength > max_pixels or page.size > 4 * max_pixels:
            raise Image.DecompressionBombError
        planes, _, height, width, _ = page.shaped
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(values[..., 0], 0, 2) if planes > 1 else values.reshape(height, width, -1)
        if page.nodata:
            values = np.where(values == page.nodata, 0, values)
        return Samples(
            values[..., : 3 if bands >= 3 else 1],
            values[..., -1] if has_alpha else None,
            page.photometric == PHOTOMETRIC.MINISWHITE,
            int(page.tags.valueof("Orientation", 1)),
            page.tags.valueof("InterColorProfile"),
        )


def deep_samples(image: Image.Image, data: bytes) -> Samples | None:
    """None for an image of 8 bits. Pillow would cut deep colour down to those by itself."""
    if image.format == "PNG" and data[PNG_DEPTH_AT] == 16:
        values = imagecodecs.png_decode(data)
    elif image.format == "JPEG2000" and _jpeg2000_bits(data) > 8:
        values = imagecodecs.jpeg2k_decode(data, planar=False)
    elif image.mode[0] in "IF":
        values = np.asarray(image)
    else:
        return None
    values = np.atleast_3d(values)
    alpha = values[..., -1] if values.shape[2] in (2, 4) else None
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
    colours = values[..., : 3 if values.shape[2] >= 3 else 1]
    return Samples(colours, alpha, orientation=orientation, profile=image.info.get("icc_profile"))


def _jpeg2000_bits(data: bytes) -> int:
    first_component = data.index(b"\xff\x4f\xff\x51") + 42
    return (data[first_component] & 0x7F) + 1


def _shared_peak(plane: np.ndarray) -> float:
    """The highest value that two neighbouring pixels reach."""
    pairs = [np.minimum(plane[1:], plane[:-1]), np.minimum(plane[:, 1:], plane[:, :-1])]
    return float(max((pair.max() for pair in pairs if pair.size), default=plane.max()))


def _power_of_two(value: float) -> float:
    return 2 ** math.ceil(math.log2(value))
