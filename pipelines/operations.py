"""The ops of a strong view, and how RandAugment and CTAugment draw them."""

import numpy as np

Range = tuple[float, float]
# Each op and the range of its magnitude. CTAugment's are the widest, and an op with (0, 1) is blended in by that much.
CTAUGMENT: dict[str, Range] = {
    "identity": (0, 0),
    "autocontrast": (0, 1),
    "equalize": (0, 1),
    "invert": (0, 1),
    "blur": (0, 1),
    "smooth": (0, 1),
    "brightness": (0.1, 2),
    "color": (0.1, 2),
    "contrast": (0.1, 2),
    "sharpness": (0.1, 2),
    "posterize": (1, 9),  # bits, rounded down
    "solarize": (0, 256),
    "cutout": (0, 0.5),  # of the side
    "rotate": (-45, 45),
    "shear_x": (-0.3, 0.3),
    "shear_y": (-0.3, 0.3),
    "translate_x": (-0.3, 0.3),
    "translate_y": (-0.3, 0.3),
    "rescale": (0, 0.25),  # cut from each edge
}
# As FlexMatch ran it.
RANDAUGMENT: dict[str, Range] = {
    "identity": (0, 0),
    "autocontrast": (1, 1),
    "equalize": (1, 1),
    "brightness": (0.05, 0.95),
    "color": (0.05, 0.95),
    "contrast": (0.05, 0.95),
    "sharpness": (0.05, 0.95),
    "posterize": (4, 8),
    "solarize": (0, 256),
    "rotate": (-30, 30),
    "shear_x": (-0.3, 0.3),
    "shear_y": (-0.3, 0.3),
    "translate_x": (-0.3, 0.3),
    "translate_y": (-0.3, 0.3),
}
OPS = tuple(CTAUGMENT)
FIRST_WARP = OPS.index("rotate")  # this op and all after it are affine
BINS = np.array([{"identity": 1, "posterize": 8}.get(op, 17) for op in OPS])  # into which CTAugment cuts each range
BIN_FLOOR, BIN_THRESHOLD = 0.01, 0.8
CUTOUT_FILL = (125, 123, 114)
LUMA = (0.299, 0.587, 0.114)
# Pillow's filters.
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
BLUR = np.pad(np.zeros((3, 3), np.float32), 1, constant_values=1 / 16)


def bin_chances(weights: np.ndarray) -> np.ndarray:
    """From CTAugment's (ops, bins) weights, how often each level is drawn."""
    scores = np.where(np.arange(weights.shape[1]) < BINS[:, None], weights.astype(np.float64) + BIN_FLOOR, 0)
    scores[scores < BIN_THRESHOLD * scores.max(axis=1, keepdims=True)] = 0
    return scores / scores.sum(axis=1, keepdims=True)


def learned_levels(ops: np.ndarray, levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Uniform levels, from 0 to 1, moved into the bins that the weights favour."""
    ends = np.minimum(bin_chances(weights).cumsum(axis=1), 1)
    moved = np.empty_like(levels)
    for op in np.unique(ops):
        edges = np.append(0, ends[op, : BINS[op]]) / ends[op, -1]
        drawn = levels[ops == op]
        bins = np.searchsorted(edges, drawn, side="right") - 1
        moved[ops == op] = (bins + (drawn - edges[bins]) / (edges[bins + 1] - edges[bins])) / BINS[op]
    return moved


def bins_of(ops: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Flat places in the table of weights."""
    return ops * BINS.max() + (levels * BINS[ops]).astype(np.int64)


def affine(ops: np.ndarray, magnitudes: np.ndarray, width: int, height: int) -> np.ndarray:
    """(n, 2, 3) matrices from output to input coordinates; the identity for ops that move nothing."""
    degrees, shear_x, shear_y, move_x, move_y, cut = (
        np.where(ops == op, magnitudes, 0) for op in range(FIRST_WARP, len(OPS))
    )
    cos, sin = np.cos(np.radians(degrees)) * (1 - 2 * cut), np.sin(np.radians(degrees))
    x = [cos, shear_x - sin, (width * (1 - cos) + height * sin) / 2 + move_x * width]
    y = [shear_y + sin, cos, (height * (1 - cos) - width * sin) / 2 + move_y * height]
    return np.ascontiguousarray(np.array([x, y], np.float32).transpose(2, 0, 1))


def posterize_mask(bits: np.ndarray) -> np.ndarray:
    return (0xFF00 >> np.clip(bits, 0, 8).astype(np.int64)).astype(np.uint8)
