"""The manual's commands and programs run, in order, on stand-in data with a small network and few steps."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import CLASSES, write_folder, write_tar

from fastssl.methods import METHODS
from fastssl.recipes import resolve
from fastssl.recipes.config import Config
from fastssl.recipes.files import BUILT_IN
from fastssl.settings import flatten, parse_settings
from fastssl.tools.assembly import setup
from fastssl.tools.cli.parser import make_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = {"steps": 2, "model": "test_convnext", "pretrained": False, "image_size": 32, "batch_size": 2}
SMALL |= {"image_start": 1}


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    def shrunk(recipe, settings, stored):
        config = resolve(recipe, settings)[0]
        few = {"labels_per_class": 2} if config.labels_per_class else {}
        whole = {"method.crop": 1} if "crop" in config.method else {}  # the stand-in network needs all 32 px
        small = {key: value for key, value in SMALL.items() if not isinstance(settings.get(key), torch.nn.Module)}
        timeless = {key: value for key, value in settings.items() if key not in ("minutes", "petaflops")}
        return resolve(recipe, timeless | small | few | whole, stored)

    monkeypatch.setattr(setup, "resolve", shrunk)
    monkeypatch.chdir(tmp_path)
    photos = write_folder(tmp_path / "photos", {"train": 9, "val": 3, "unlabeled": 75}, suffix="jpg")
    for name in ("new-photos", "mnist", "cifar10", "imagenette"):
        shutil.copytree(photos, name)
    Path("labels.csv").write_text("path,label\ntrain/across/train0.jpg,across\ntrain/down/train1.jpg,down\n")
    Path("1percent.txt").write_text("train0.jpg\ntrain1.jpg\n")
    images = shutil.copytree(photos / "train", tmp_path / "kaggle/ILSVRC/Data/CLS-LOC/train").parent
    shutil.copytree(photos / "val/across", images / "val")
    Path("kaggle/LOC_val_solution.csv").write_text("ImageId,PredictionString\nval0,across 1 2 3 4\n")
    Path("wds").mkdir()
    for split, name in (("train", "train"), ("val", "validation")):
        members = {}
        for path in (photos / split).glob("*/*"):
            members |= {path.name: path.read_bytes(), f"{path.stem}.cls": b"%d" % CLASSES.index(path.parent.name)}
        write_tar(f"wds/imagenet1k-{name}-0000.tar", members)


def fill_in(sheet):
    """As a user would on the page."""
    sheet.write_text(
        re.sub(r"(\d+)\.jpg,$", lambda row: row[0] + CLASSES[int(row[1]) % 3], sheet.read_text(), flags=re.M)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page(page, stand_ins, cli):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "manual"}
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if language == "python":
            exec(block, names)
        elif language == "yaml":
            Path(block.split()[1]).write_text(block)  # its first line is a comment with its name
        for line in block.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if command := re.search(r"(?:^|-m |=1 )fastssl (.*)", line):
                words = shlex.split(command[1], comments=True)
                arguments, settings = make_parser().parse_known_args(words)
                if words[0] == "bench":  # minutes each; they have a test of their own
                    resolve(arguments.recipe, parse_settings(settings))
                elif words[0] != "demo" and "torchvision:" not in line and "://" not in block:
                    cli(*words, *(["--seeds", "0"] if words[0] == "compare" else []))
                if words[0] == "label":
                    fill_in(Path(arguments.out))


def test_every_setting_recipe_and_method_is_in_the_manual():
    settings, methods = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("settings.md", "methods.md"))
    assert [key for key in [*flatten(Config().model_dump()), *BUILT_IN] if f"`{key}`" not in settings] == []
    own = {key for method in METHODS.values() for key in method.Config.model_fields}
    assert [key for key in [*METHODS, *own] if f"`{key}`" not in methods] == []
