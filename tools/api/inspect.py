"""`inspect`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from fastssl.errors import UserError
from fastssl.pipelines.images import OUR_MARK
from fastssl.pipelines.sources.labels import Labeling
from fastssl.pipelines.store.format import SPLITS
from fastssl.pipelines.store.packing import NAMED_REJECTS, open_data
from fastssl.runtime.console import say, table
from fastssl.runtime.files import PathLike, write_atomic
from fastssl.runtime.urls import is_url, shown

if TYPE_CHECKING:  # counting needs no torch
    from fastssl.batch import View

LISTED_CLASSES = 30
DRAWN_IMAGES, TILE, GAP = 8, 128, 4
DRAWN_VIEWS: tuple["View", ...] = ("plain", "weak", "weak", "strong", "strong", "strong")


def inspect(location: PathLike, **labeling: Any) -> dict[str, Any]:
    """Verify every checksum, and count."""
    data = open_data(location, Labeling(**labeling))
    data.verify()
    splits: dict[str, dict[str, Any]] = {}
    for split in SPLITS:
        if len(ids := data.ids(split)):
            unlabeled, *counts = np.bincount(data.labels[ids] + 1, minlength=len(data.classes) + 1).tolist()
            splits[split] = {"images": len(ids), "unlabeled": unlabeled, "per_class": dict(zip(data.classes, counts))}
    trained = [count for count in splits.get("train", {}).get("per_class", {}).values() if count]
    return {
        "folder": shown(location) if is_url(location) else str(data.folder),
        "version": data.manifest["version"],
        "classes": data.classes,
        "splits": splits,
        "imbalance": max(trained) / min(trained) if trained else None,
        "sizes": {
            side: np.percentile(data.index[side], [0, 50, 100]).astype(int).tolist() for side in ("width", "height")
        },
        "scale": data.scale,
        "shards": len(data.shards),
        "bytes": data.store.size(),
        "rejects": data.rejects(),
    }


def as_text(found: dict[str, Any]) -> str:
    splits = {
        split: found["splits"][split] for split in ("train", "unlabeled", "val", "test") if split in found["splits"]
    }
    rows = [[name, *(split["per_class"][name] for split in splits.values())] for name in found["classes"]]
    if len(rows) > LISTED_CLASSES:
        rows.sort(key=lambda row: -row[1])
        rows[LISTED_CLASSES // 2 : -LISTED_CLASSES // 2] = [
            [f"({len(rows) - LISTED_CLASSES:,} more)", *"." * len(splits)]
        ]
    rows += [
        [name, *(split[key] for split in splits.values())]
        for name, key in (("(none)", "unlabeled"), ("(all)", "images"))
    ]
    lines = [
        f"{found['folder']}: {len(found['classes']):,} classes, {found['shards']:,} shards, "
        f"{found['bytes'] / 1e6:,.1f} MB. Every checksum is right.\n",
        table(["class", *splits], rows) + "\n",
        *(
            "{}: {} to {} px, median {}".format(side.title(), *np.take(size, [0, 2, 1]))
            for side, size in found["sizes"].items()
        ),
    ]
    lines += [
        f"Deep {kind} images: {black:g} is black and {white:g} white" for kind, (black, white) in found["scale"].items()
    ]
    if found["imbalance"]:
        lines.append(f"Imbalance: the largest class has {found['imbalance']:.1f} times the labels of the smallest")
    lines.append(f"Left out: {len(found['rejects']):,}")
    return "\n".join(lines + [f"  {reject['path']}: {reject['reason']}" for reject in found["rejects"][:NAMED_REJECTS]])


def draw_views(location: PathLike, out: PathLike, recipe: PathLike | None, settings: dict[str, Any]) -> None:
    """A row an image, as the recipe's own engine renders it."""
    from fastssl.pipelines.engines import SMALL_IMAGES
    from fastssl.tools.assembly.build import build_engine
    from fastssl.tools.assembly.setup import set_up

    if Path(out).suffix.lower() != ".png":
        raise UserError(f"{out} must end in .png.")
    if Path(out).exists():
        raise UserError(f"{out} already exists. Choose another name, or remove it first.")
    if not recipe:
        data = open_data(location, Labeling(*map(settings.get, Labeling._fields)))
        recipe = "tiny" if np.median(data.index["width"]) < SMALL_IMAGES else "finetune"
    setup = set_up(recipe, location, settings)
    policy, random = setup.settings.policy(), np.random.default_rng(setup.config.seed)
    ids = random.permutation(setup.selection.pool)[:DRAWN_IMAGES]
    plans = [policy.plan(view, setup.data.sizes(ids), random.random((len(ids), policy.draws))) for view in DRAWN_VIEWS]
    choice, encoded = build_engine(setup), setup.data.read(ids)
    engine, pitch, top = choice.make(policy), TILE + GAP, 20
    sheet = Image.new("RGB", (len(plans) * pitch, top + len(ids) * pitch), "white")
    for column, view in enumerate(engine.render([encoded[i] for i in ids.tolist()], plans)):
        ImageDraw.Draw(sheet).text((column * pitch + GAP, 2), DRAWN_VIEWS[column], "black", font_size=14)
        for row, pixels in enumerate(engine.pixels(view)):
            sheet.paste(Image.fromarray(pixels).resize((TILE, TILE)), (column * pitch + GAP // 2, top + row * pitch))
    (notes := PngImagePlugin.PngInfo()).add_text(*OUR_MARK)
    sheet.save(picture := io.BytesIO(), "PNG", pnginfo=notes)
    write_atomic(Path(out), picture.getvalue())
    say(f"Drew the {recipe} recipe's views, from the {choice.name} engine, in {out}.")
