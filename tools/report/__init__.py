"""`report`: one HTML page that needs no network and no script."""

import base64
import html
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image

from fastssl.errors import UserError
from fastssl.recipes.files import dump, read_config
from fastssl.runs.folder import Run
from fastssl.runs.metrics import read_records
from fastssl.runtime.console import duration
from fastssl.runtime.files import PathLike, write_atomic
from fastssl.runtime.process import as_guest
from fastssl.tools.report import charts
from fastssl.tools.report.probe import Probe, probe

MARK = b'<meta name="generator" content="fastssl">'
THUMBNAIL = 96


class Page(type(Path())):  # type: ignore[misc]  # before Python 3.12, Path itself cannot be subclassed
    """The path of a report. A notebook shows the page."""

    def _repr_html_(self) -> str | None:
        if not self.is_file() or MARK not in (page := self.read_bytes())[:1000]:
            return None  # a path made from this one
        return f'<iframe sandbox srcdoc="{html.escape(page.decode())}" width="100%" height="800"></iframe>'


def report(runs: PathLike | Sequence[PathLike], out: PathLike | None = None) -> Path:
    """Write the page, by default as `report.html` in the first run, and return its path. Runs may be unfinished."""
    with as_guest(torch.device("cpu")):  # scikit-learn sets variables as it is imported
        return Page(_write(runs, out))


def _write(runs: PathLike | Sequence[PathLike], out: PathLike | None) -> Path:
    folders = [Run(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    path = Path(out).expanduser() if out else folders[0].folder / "report.html"
    if path.exists() and (path.is_dir() or MARK not in path.read_bytes()[:1000]):
        raise UserError(f"{path} already exists and is not a report. Choose another --out.")
    places = [run.folder.resolve() for run in folders]
    common = os.path.commonpath([place.parent for place in places])
    sections = [_section(run, str(place.relative_to(common))) for run, place in zip(folders, places)]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters["duration"] = duration
    curves = charts.curves({section["name"]: section["records"] for section in sections})
    page = environment.get_template("page.html").render(sections=sections, curves=curves)
    write_atomic(path, page.encode(errors="replace"))
    return path


def _section(run: Run, name: str) -> dict[str, Any]:
    classes, config, records = run.card()["classes"], read_config(run.config_path), read_records(run.metrics_path)
    latest = {key: value for record in records for key, value in record.items()} | (run.result() or {})
    section: dict[str, Any] = {
        "name": name,
        "config": config,
        "settings": dump(config),
        "records": records,
        "latest": latest,
    }
    section["charts"] = charts.pseudo_labels(records, classes)
    try:
        seen = probe(run)
    except UserError as error:
        return section | {"note": f"Only the metrics are shown. {error}"}
    section["charts"] |= charts.confusion(seen, classes) | charts.features(seen, classes)
    return section | {"mistakes": seen.mistakes(classes), "samples": _samples(seen, classes), "probe": seen}


def _samples(seen: Probe, classes: list[str]) -> list[dict[str, Any]]:
    groups = seen.samples()
    encoded = seen.data.read(np.array([sample for _, rows in groups for sample, _, _ in rows], np.int64))
    paths = {sample: path for sample, path in enumerate(seen.data.paths()) if sample in encoded}
    return [
        {
            "label": classes[label],
            "images": [
                {
                    "source": _thumbnail(encoded[sample]),
                    "path": paths[sample],
                    "confidence": confidence,
                    "truth": classes[truth] if truth not in (-1, label) else None,
                }
                for sample, confidence, truth in rows
            ],
        }
        for label, rows in groups
    ]


def _thumbnail(encoded: bytes) -> str:
    image = Image.open(io.BytesIO(encoded))
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(small := io.BytesIO(), "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(small.getvalue()).decode()
