"""Every ordinary form comes out of both engines as a viewer shows it."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from fastssl.pipelines.plain import plain_view
from PIL import Image
from support import encoded

from fastssl.pipelines.engines import make_engine
from fastssl.pipelines.images import BadImage, standardise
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
    "16-bit colour": (
        raw_png(96, 96, 16, b"".join(b"\0" + row.repeat(2).tobytes() for row in np.asarray(SCENE))),
        SCENE,
    ),
}


@pytest.fixture(scope="module", params=["torch", "dali"])
def engine(request):
    return make_engine(request.param, Policy(Augment(), 96, (0.5,) * 3, (0.5,) * 3), torch.device("cpu"))


@pytest.mark.parametrize("form", FORMS)
def test_as_a_viewer_shows_it(engine, form):
    data, shown = FORMS[form]
    stored = standardise(data)
    view = plain_view(engine, np.arange(1), {0: stored.data}, np.array([[stored.width, stored.height]]))
    assert np.abs(engine.pixels(view)[0].astype(int) - np.asarray(shown.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_ordinary_files_keep_their_bytes_and_damaged_ones_are_caught(form):
    data = encoded(SCENE, form)
    assert standardise(data, max_side=96).data is data
    for damaged in (data[: len(data) * 3 // 4], data[:30], b"", b"<html>"):
        with pytest.raises(BadImage):
            standardise(damaged)


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_max_side_shrinks_the_upright_picture(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = standardise(encoded(SCENE.resize((400, 200)), form, exif=exif), max_side=50)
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
