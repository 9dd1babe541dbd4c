"""Copies of one picture stay on one side, and images that only look alike are kept."""

import shutil

import imagecodecs
import numpy as np
import pytest
import webdataset
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images
from support import QUICK, contents

import fastssl
from fastssl.pipelines.selection import SelectionConfig, select
from fastssl.pipelines.store.packing import open_data
from fastssl.tools.assembly.setup import set_up

WIDE_PRIMARIES = [0.68, 0.32, 0.265, 0.69, 0.15, 0.06]  # P3


def crops(count):
    """Different parts of two real photos."""
    photos = load_sample_images().images
    corners = [(photo, y, x) for y in (330, 240, 150) for x in range(0, 540, 60) for photo in photos]
    return [Image.fromarray(photo[y : y + 96, x : x + 96]) for photo, y, x in corners[:count]]


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def save_copy(image, stem, kind):
    suffix = [".jpg", ".webp", ".png", ".bmp"][kind % 4]
    save(image.reduce(2) if suffix == ".png" else image, stem.with_suffix(suffix), quality=85)


@pytest.fixture
def leaky(tmp_path):
    for number, image in enumerate(crops(24)):
        label = "ab"[number % 2]
        save(image, tmp_path / f"src/train/{label}/{number}.png")
        if number < 8:
            save_copy(image, tmp_path / f"src/val/{label}/{number}", number)
    return tmp_path / "src"


def test_copies_of_evaluation_images_are_named_and_leave_the_training_shards(leaky, tmp_path):
    data = fastssl.pack(leaky, tmp_path / "out")
    data.verify()
    assert {reject["path"] for reject in data.rejects()} == {f"train/{'ab'[n % 2]}/{n}.png" for n in range(8)}
    assert data.rejects()[0]["reason"].endswith("val/a/0.jpg")
    samples = webdataset.WebDataset([str(path) for path in data.folder.glob("train-*.tar")], shardshuffle=False)
    kept = {((leaky / f"train/{'ab'[n % 2]}/{n}.png").read_bytes(), n % 2) for n in range(8, 24)}
    assert {(sample["png"], int(sample["cls"])) for sample in samples} == kept
    assert open_data(leaky).manifest["fingerprint"] == data.manifest["fingerprint"]


def test_the_papers_recipes_keep_them_in_any_form(leaky, tmp_path):
    for data in (leaky, fastssl.pack(leaky, tmp_path / "out").folder):
        assert len(set_up("tiny", data, QUICK).selection.pool) == 16
        setup = set_up("cifar10", data, QUICK)
        assert set(setup.data.read(setup.selection.pool).values()) == {p.read_bytes() for p in leaky.glob("train/*/*")}


def test_look_alikes_are_kept(tmp_path):
    random, (part,) = np.random.default_rng(0), crops(1)
    digits = [
        Image.fromarray(np.uint8(15 * d)).resize((28, 28)) for d in load_digits().images[load_digits().target == 1]
    ]
    textures = [Image.fromarray(random.integers(110, 146, (64, 64), np.uint8)) for _ in range(20)]
    blemished = [part.copy() for _ in range(8)]
    for number, image in enumerate(blemished):
        image.paste("red", (10 * number, 40, 10 * number + 5, 45))
    images = digits + textures + blemished
    for number, image in enumerate(images):
        save(image, tmp_path / f"src/{['train', 'val'][number % 2]}/a/{number}.jpg", quality=90)
    assert fastssl.pack(tmp_path / "src", tmp_path / "out").rejects() == []


def held_out(root, share=0.2, **settings):
    data = open_data(root)
    chosen, names = select(data, SelectionConfig(holdout=share, **settings)), np.array(list(data.paths()))
    return set(names[chosen.evaluation]), set(names[chosen.pool]), data.manifest["fingerprint"]


def test_a_group_of_copies_is_held_out_whole_and_scored_once(tmp_path):
    for number, image in enumerate(crops(24)):
        save(image, tmp_path / f"{'ab'[number % 2]}/{number}-original.png")
        save_copy(image, tmp_path / f"{'ab'[number % 2]}/{number}-copy", number)
        save_copy(image, tmp_path / f"unlabeled/{number}-copy", number + 1)
    held, pool, _ = held_out(tmp_path)
    held_pictures, pool_pictures = ({name.split("/")[1].split("-")[0] for name in names} for names in (held, pool))
    assert len(held_pictures) == len(held) >= 4 and not held_pictures & pool_pictures
    assert len(pool) == 3 * (24 - len(held))


def test_the_holdout_follows_content_and_needs_every_class(tmp_path):
    random = np.random.default_rng(0)
    for number in range(120):
        folder = "unlabeled" if number >= 80 else "ab"[number % 2]
        save(Image.fromarray(random.integers(0, 256, (16, 16), np.uint8)), tmp_path / f"{folder}/{number}.png")
    (tmp_path / "a/broken.png").write_text("?")
    first = held_out(tmp_path)
    assert 8 <= len(first[0]) <= 24 and held_out(tmp_path, seed=1, labels_per_class=4) == first
    (tmp_path / "a/broken.png").unlink()
    assert held_out(tmp_path) == first
    for number in range(80, 111):
        shutil.move(tmp_path / f"unlabeled/{number}.png", tmp_path / "a")
    assert {name for name in held_out(tmp_path)[0] if int(name[2:-4]) < 80} == first[0]
    (tmp_path / "unlabeled").rename(tmp_path / "rare")
    assert list(contents(open_data(tmp_path)).values()).count(("train", "rare")) == 9 and not held_out(tmp_path)[0]


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_copy_that_lost_its_colour_profile_is_found(tmp_path, suffix):
    profile = imagecodecs.cms_profile("rgb", whitepoint=[0.3127, 0.329], primaries=WIDE_PRIMARIES, gamma=1.8)
    for number, image in enumerate(crops(8)):
        save(image, tmp_path / f"src/val/a/{number}.{suffix}", icc_profile=profile)
        save_copy(image, tmp_path / f"src/train/a/{number}", number)
    assert fastssl.pack(tmp_path / "src", tmp_path / "out").manifest["copies"] == 8
