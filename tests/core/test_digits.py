"""Each method learns from the unlabeled images, on scikit-learn's handwritten digits with 40 labels."""

import pytest

import fastssl
from fastssl.methods import METHODS
from fastssl.tools.cli.demo import write_digits

SETTINGS = {"labels_per_class": 4, "seed": 100, "image_size": 8, "precision": "fp32", "device": "cpu"}
# Their steps are cheap, and their weight rises slowly.
SLOW = {"pseudo-label": 2000, "flex-pl": 1200, "pi-model": 1200, "mean-teacher": 1200}
LEAST_GAIN = 1


@pytest.fixture(scope="module")
def top1(tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    write_digits(root / "images")

    def train(method, steps):
        out = root / f"{method}-{steps}"  # labels only is finished already from its second call on
        return fastssl.train("tiny", root / "images", out, method=method, steps=steps, eval_every=steps, **SETTINGS)[
            "top1"
        ]

    return train


@pytest.mark.parametrize("method", [name for name in METHODS if name != "supervised" and not METHODS[name].clusters])
def test_a_gain_over_labels_only(top1, method):
    steps = SLOW.get(method, 400)
    assert top1(method, steps) > top1("supervised", steps) + LEAST_GAIN
