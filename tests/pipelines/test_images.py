"""Every ordinary form comes out of both engines as a viewer shows it."""

import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import encoded

import fastssl
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.images import BadImage, Conversion, from_memory, standardise
from fastssl.pipelines.policy import Augment, Policy
from fastssl.pipelines.synthetic import picture

SCENE = picture(np.random.default_rng(0), (96, 96), grain=0)
GREY = SCENE.convert("L")
LEVELS = np.asarray(GREY).astype(float) / 255
T = Image.Transpose
STORED_AS = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE, 6: T.ROTATE_90}
STORED_AS |= {7: T.TRANSVERSE, 8: T.ROTATE_270}


def oriented(orientation, form="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(SCENE.transpose(STORED_AS[orientation]) if orientation > 1 else SCENE, form, exif=exif, quality=95)


def raw_png(width, height, depth, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def drawing(ink):
    return encoded(Image.merge("LA", [Image.new("L", GREY.size, ink), GREY]))


def deep(white):
    return Image.fromarray(np.rint(LEVELS * white).astype(np.uint16))


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def in_adobe_rgb():
    """By the two spaces' published matrices and curves."""
    srgb = np.asarray(SCENE) / 255
    linear = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    wide = (linear @ np.array([[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]]).T) ** (1 / 2.2)
    return encoded(
        Image.fromarray(np.rint(wide * 255).astype(np.uint8)), icc_profile=imagecodecs.cms_profile("adobergb")
    )


RGB, RGB16 = np.asarray(SCENE), np.asarray(SCENE) * np.uint16(257)
PALETTE = SCENE.quantize()
FORMS = {
    **{f"exif {n}": (oriented(n), SCENE) for n in range(1, 9)},
    **{f"exif 6 {form}": (oriented(6, form), SCENE) for form in ("PNG", "WEBP", "TIFF")},
    **{form: (encoded(SCENE, form, quality=95), SCENE) for form in ("WEBP", "AVIF", "HEIF", "BMP", "PPM")},
    "progressive": (encoded(SCENE, "JPEG", progressive=True, quality=95), SCENE),
    "rgb jpeg": (encoded(SCENE, "JPEG", keep_rgb=True, quality=95), SCENE),
    "cmyk": (encoded(SCENE.convert("CMYK"), "JPEG", quality=95), SCENE),
    "grey jpeg": (encoded(GREY, "JPEG"), GREY),
    "palette": (encoded(PALETTE), PALETTE),
    "one bit": (encoded(GREY.convert("1")), GREY.convert("1")),
    "animated gif": (encoded(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE),
    "black drawing": (drawing(0), GREY.point(lambda v: 255 - v)),
    "white drawing": (drawing(255), GREY),
    "16-bit png": (encoded(deep(65535)), GREY),
    "12 bits in a tiff": (encoded(deep(4095), "TIFF"), GREY),
    "float tiff": (encoded(Image.fromarray(LEVELS.astype(np.float32)), "TIFF"), GREY),
    "12 bits in a colour png": (imagecodecs.png_encode(RGB16 >> 4), SCENE),
    "16-bit jpeg 2000": (
        imagecodecs.jpeg2k_encode(np.where(RGB > 128, 65535, RGB16)),
        SCENE.point(lambda v: 255 if v > 128 else v),
    ),
    "min-is-white": (tiff(65535 - np.asarray(deep(65535)), photometric="miniswhite"), GREY),
    "an infrared band": (tiff(np.dstack([RGB, RGB[..., :1] // 4]), photometric="rgb", extrasamples=[0]), SCENE),
    "five deep planes": (
        tiff(np.moveaxis(np.dstack([RGB16, RGB16[..., :2]]), 2, 0), photometric="minisblack", planarconfig="separate"),
        SCENE,
    ),
    "float colour": (tiff(RGB / 255, photometric="rgb"), SCENE),
    "deep and turned": (tiff(np.rot90(RGB16), photometric="rgb", extratags=[(274, "H", 1, 6)]), SCENE),
    "a hot pixel": (
        encoded(Image.fromarray(np.where(np.arange(96**2).reshape(96, 96) == 500, 65535, deep(4095)))),
        GREY,
    ),
    "adobe rgb": (in_adobe_rgb(), SCENE),
    "a jpeg with a wrong end": (encoded(SCENE, "JPEG", quality=95)[:-1] + b"\xdb", SCENE),
    "lossless jpeg": (imagecodecs.jpeg_encode(np.asarray(GREY), lossless=True), GREY),
    **{f"a bad checksum at {at}": (flipped(encoded(SCENE), len(encoded(SCENE)) - at), SCENE) for at in (1, 13)},
    "16-bit colour": (
        raw_png(96, 96, 16, b"".join(b"\0" + row.repeat(2).tobytes() for row in np.asarray(SCENE))),
        SCENE,
    ),
}


@pytest.fixture(scope="module", params=["torch", "dali"])
def engine(request):
    return EngineChoice(request.param, torch.device("cpu")).make(Policy(Augment(), 96, (0.5,) * 3, (0.5,) * 3))


@pytest.mark.parametrize("form", FORMS)
def test_as_a_viewer_shows_it(engine, form):
    data, shown = FORMS[form]
    stored = standardise(data)
    (view,) = engine.render([stored.data], [engine.policy.plan("plain", np.array([[stored.width, stored.height]]))])
    assert np.abs(engine.pixels(view)[0].astype(int) - np.asarray(shown.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_ordinary_files_keep_their_bytes_and_damaged_ones_are_caught(form):
    data = encoded(SCENE, form)
    assert standardise(data, Conversion(96)).data is data
    for damaged in (data[: len(data) * 3 // 4], data[:30], b"", b"<html>"):
        with pytest.raises(BadImage):
            standardise(damaged)


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_max_side_shrinks_the_upright_picture(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = standardise(encoded(SCENE.resize((400, 200)), form, exif=exif), Conversion(50))
    assert Image.open(io.BytesIO(stored.data)).size == (stored.width, stored.height) == (25, 50)


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadImage, match="120,000,000 pixels"):
        standardise(raw_png(side, side, 8, b""))


def test_heic_without_its_extra_names_the_fix():
    code = "import sys; sys.modules['pillow_heif'] = None; from fastssl.pipelines.images import standardise as s"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; s(sys.stdin.buffer.read())"], input=FORMS["HEIF"][0], capture_output=True
    )
    assert b"[heic]" in done.stderr.splitlines()[-1]


def test_a_file_that_we_cannot_read_is_called_what_it_is():
    with pytest.raises(BadImage, match="a DCM file"):
        standardise(bytes(128) + b"DICM" + bytes(64))


def test_a_panorama_keeps_its_height():
    stored = standardise(encoded(SCENE.resize((6400, 100))), Conversion(short_side=50))
    assert (stored.width, stored.height) == (3200, 50)


def test_a_lack_of_memory_is_not_damage(monkeypatch):
    monkeypatch.setattr(Image, "open", lambda *_, **__: bytearray(2**60))
    with pytest.raises(MemoryError):
        standardise(encoded(SCENE))


def test_deep_images_share_one_scale(tmp_path):
    frames = {"dim": Image.new("I;16", (8, 8), 1000), "bright": Image.new("I;16", (8, 8), 16000)}
    data = fastssl.pack([(frame, name) for name, frame in frames.items()], tmp_path / "out")
    levels = {data.classes[data.labels[i]]: Image.open(io.BytesIO(data.read_one(i))).getpixel((0, 0)) for i in (0, 1)}
    assert levels == {"dim": round(1000 / 16383 * 255), "bright": round(16000 / 16383 * 255)}
    alone = standardise(from_memory(frames["dim"]), Conversion(scale=data.scale))
    assert Image.open(io.BytesIO(alone.data)).getpixel((0, 0)) == levels["dim"]
