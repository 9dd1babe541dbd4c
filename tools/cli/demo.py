"""`demo`: scikit-learn's handwritten digits, through the same code as any data."""

import shlex
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fastssl.pipelines.store.format import is_packed
from fastssl.runtime.console import table
from fastssl.runtime.files import PathLike, cache_folder
from fastssl.tools.api.pack import pack
from fastssl.tools.api.train import train

LABELS_PER_CLASS = 4


def write_digits(folder: Path) -> None:
    """Every fourth image is for the test."""
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target)):
        path = folder / ("test" if number % 4 == 0 else "train") / str(label) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8)).save(path)


def demo(out: PathLike | None = None) -> str:
    data = cache_folder() / "digits"  # it outlives the demo, so that the run can be scored and reported on
    with tempfile.TemporaryDirectory() as scratch:
        if not is_packed(data):
            write_digits(Path(scratch, "digits"))
            pack(Path(scratch, "digits"), data)
        semi = train("tiny", data, out or Path(scratch, "flexmatch"), labels_per_class=LABELS_PER_CLASS)
        alone = train("tiny", data, Path(scratch, "supervised"), labels_per_class=LABELS_PER_CLASS, method="supervised")
    rows = [["labels only", f"{alone['top1']:.1f}%"], ["FlexMatch", f"{semi['top1']:.1f}%"]]
    look = f"See what it learned:\n  fastssl report {shlex.quote(str(out))}\n" if out else ""
    return (
        f"\nDigits: {semi['labels']} labels, {semi['pool']:,} images, scored on {semi['samples']} others.\n\n"
        f"{table(['method', 'top-1'], rows)}\n\n{look}"
        "Next, your own images, in a folder a class and the rest in unlabeled/:\n"
        "  fastssl train quick --data photos --out runs/photos"
    )
