"""Finding images that are one picture, saved again in another format, quality or size.

A small signature finds candidates in near-linear time, and their pixels decide.
"""

import base64
import io

import numpy as np
from PIL import Image, ImageCms

SIGNATURE_SIDE = 8
SIGNATURE_BYTES = SIGNATURE_SIDE**2
SEARCHED_FREQUENCIES = 4  # a side; a tree is quick only in few dimensions
SIGNATURE_GAP = 3  # levels of 255, as a root mean square
CANDIDATES = 3  # for each image
ASPECT_GAP = 0.04
DETAIL_SIDE, BLOCK = 64, 4
# In every block, the pictures may differ by this many levels, plus this share of the block's own contrast.
BLOCK_GAP, BLOCK_GAP_SHARE = 2.5, 0.25
# Overall they may differ by this much: most where one is resampled, and least between lossless files.
RESIZED_GAP, COMPRESSED_GAP, LOSSLESS_GAP = 3, 2.5, 1
COLOUR_GAP = 12
SMALLEST_SIDE, LEAST_CONTRAST = 16, 2  # with less, too little is left to tell a copy from a likeness
# Most tools drop a colour profile and keep the numbers. So an image that we bring to sRGB gets the signature of its own
# numbers, and carries its profile in a comment.
PROFILE_NOTE, LARGEST_NOTED_PROFILE = "converted from the profile ", 40_000


def profile_note(profile: bytes) -> str:
    return PROFILE_NOTE + base64.b64encode(profile).decode() if len(profile) <= LARGEST_NOTED_PROFILE else ""


def signature(image: Image.Image) -> bytes:
    """A JPEG is decoded at a fraction of its size and cost, though every byte is read."""
    _, box = image.draft("L", (DETAIL_SIDE, DETAIL_SIDE)) or (None, None)
    grey = image if image.mode == "L" else image.convert("L")
    return grey.resize((SIGNATURE_SIDE, SIGNATURE_SIDE), Image.Resampling.BILINEAR, box).tobytes()


def candidates(signatures: np.ndarray, asked: np.ndarray, among: np.ndarray) -> np.ndarray:
    """(n, 2) pairs of a row of `asked` and another of `among`, whose signatures are close."""
    from scipy.spatial import KDTree

    if not len(asked) or not len(among):
        return np.empty((0, 2), np.int64)
    reach = SIGNATURE_GAP * SIGNATURE_SIDE
    tree = KDTree(np.concatenate([_low_frequencies(signatures[rows]) for rows in _pieces(among)]))
    found = []
    for rows in _pieces(asked):
        _, nearest = tree.query(_low_frequencies(signatures[rows]), CANDIDATES + 1, eps=1, distance_upper_bound=reach)
        row, place = np.nonzero(nearest < len(among))
        pairs = np.stack([rows[row], among[nearest[row, place]]], axis=1)
        gaps = np.linalg.norm(signatures[pairs[:, 0]].astype(np.float32) - signatures[pairs[:, 1]], axis=1)
        found.append(pairs[(gaps <= reach) & (pairs[:, 0] != pairs[:, 1])])
    return np.unique(np.sort(np.concatenate(found), axis=1), axis=0)


def _pieces(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // 2**16 + 1)


def is_copy(first: bytes, second: bytes) -> bool:
    """Whether two stored images agree everywhere, as far as the smaller one shows detail."""
    if first == second:
        return True
    images = [Image.open(io.BytesIO(data)) for data in (first, second)]
    smaller, larger = sorted(images, key=lambda image: image.width * image.height)
    width, height = smaller.size
    slack = ASPECT_GAP + 1 / min(width, height)  # for rounding
    if abs(np.log(width / height * larger.height / larger.width)) > slack or min(width, height) < SMALLEST_SIDE:
        return False
    is_lossless = smaller.size == larger.size and smaller.format == larger.format == "PNG"
    overall_gap = RESIZED_GAP if smaller.size != larger.size else LOSSLESS_GAP if is_lossless else COMPRESSED_GAP
    # Half the smaller's size leaves out what compression and resampling change most.
    blocks = [min(DETAIL_SIDE, side // 2) // BLOCK for side in (width, height)]
    shown = [_shrunk(image, *blocks) for image in images]
    pairs = [shown]
    for own, other in (shown, shown[::-1]):
        if to_srgb := _noted(own):
            pairs.append([own, to_srgb.apply(other)])
    return any(_agree(_in_blocks(one), _in_blocks(other), overall_gap, is_lossless) for one, other in pairs)


def _agree(one: np.ndarray, other: np.ndarray, overall_gap: float, is_lossless: bool) -> bool:
    contrast = np.minimum(one[..., 0].std(axis=1), other[..., 0].std(axis=1))
    gap = one - other
    shading = np.sqrt(np.mean((gap[..., 0] if is_lossless else _untoned(gap[..., 0], one)) ** 2, axis=1))
    return bool(
        one[..., 0].std() >= LEAST_CONTRAST
        and np.sqrt(np.mean(shading**2)) <= overall_gap
        and np.all(shading <= BLOCK_GAP + BLOCK_GAP_SHARE * contrast)
        and np.abs(gap[..., 1:].mean(axis=1)).max() <= COLOUR_GAP
    )


def _untoned(gap: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """What is left of a gap in luma without a slight change of tone, as from a colour profile that was dropped."""
    luma, blue, red = colours.reshape(-1, 3).T / 128 - 1
    terms = np.stack([np.ones_like(luma), luma, luma**2, luma**3, blue, red], axis=1)
    return gap - (terms @ np.linalg.lstsq(terms, gap.ravel())[0]).reshape(gap.shape)


def _noted(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    note = image.info.get("comment", "")
    note = note.decode("latin-1") if isinstance(note, bytes) else note
    if not note.startswith(PROFILE_NOTE):
        return None
    try:
        profile = io.BytesIO(base64.b64decode(note.removeprefix(PROFILE_NOTE)))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except (ValueError, ImageCms.PyCMSError):
        return None


def _shrunk(image: Image.Image, across: int, down: int) -> Image.Image:
    size = (across * BLOCK, down * BLOCK)
    _, box = image.draft(None, (4 * size[0], 4 * size[1])) or (None, None)
    return image.convert("RGB").resize(size, Image.Resampling.BILINEAR, box)


def _in_blocks(image: Image.Image) -> np.ndarray:
    """(blocks, pixels, 3) of luma and chroma."""
    pixels = np.asarray(image.convert("YCbCr"), np.float32)
    return pixels.reshape(-1, BLOCK, image.width // BLOCK, BLOCK, 3).swapaxes(1, 2).reshape(-1, BLOCK**2, 3)


def _low_frequencies(signatures: np.ndarray) -> np.ndarray:
    from scipy.fft import dctn

    squares = signatures.reshape(-1, SIGNATURE_SIDE, SIGNATURE_SIDE).astype(np.float32)
    spectra = dctn(squares, axes=(1, 2), norm="ortho")
    return spectra[:, :SEARCHED_FREQUENCIES, :SEARCHED_FREQUENCIES].reshape(len(squares), -1)
