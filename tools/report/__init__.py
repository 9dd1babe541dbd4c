"""`report`: one HTML page that needs no network and no script."""

import html
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastssl.errors import UserError
from fastssl.recipes import method_shown
from fastssl.recipes.files import dump, read_config
from fastssl.runs.certainty import ESTIMATE_CAVEAT, certainty, gaps, stated
from fastssl.runs.folder import Run
from fastssl.runs.metrics import read_records
from fastssl.runtime.console import duration
from fastssl.runtime.files import PathLike, write_atomic
from fastssl.runtime.process import as_guest
from fastssl.tools.pages import bears, templates, thumbnail
from fastssl.tools.report import charts
from fastssl.tools.report.probe import Probe, probe
from fastssl.training.trainer import LoopConfig

MARK = b'<meta name="generator" content="fastssl">'
THUMBNAIL = 96


class Page(Path):
    """The path of a report. A notebook shows the page."""

    def _repr_html_(self) -> str | None:
        if not bears(self, MARK):
            return None  # a path made from this one
        return f'<iframe sandbox srcdoc="{html.escape(self.read_bytes().decode())}" width="100%" height="800"></iframe>'


def report(runs: PathLike | Sequence[PathLike], out: PathLike | None = None) -> Path:
    """Write the page, by default as `report.html` in the first run, and return its path.

    Runs may be unfinished, and a folder that `compare` wrote stands for all of its runs.
    """
    with as_guest(torch.device("cpu")):  # scikit-learn sets variables as it is imported
        return Page(_write(runs, out))


def _write(runs: PathLike | Sequence[PathLike], out: PathLike | None) -> Path:
    given = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    folders = [run for place in given for run in _runs_in(place)]
    path = Path(out).expanduser() if out else given[0] / "report.html"
    if path.exists() and not bears(path, MARK):
        raise UserError(f"{path} already exists and is not a report. Choose another --out.")
    places = [run.folder.resolve() for run in folders]
    common = os.path.commonpath([place.parent for place in places])
    sections = [_section(run, place.relative_to(common)) for run, place in zip(folders, places)]
    methods = _by_method(sections)
    for seeds in methods.values():  # a look at the data takes seconds, so the first seed stands for the others
        seeds[0] |= _look(seeds[0]["run"], seeds[0]["charts"])
    environment = templates(Path(__file__).parent)
    environment.filters |= {"duration": duration, "stated": stated, "gaps": gaps}
    is_trained = not all(section["config"].frozen for section in sections)
    curves = charts.accuracy({name: [seed["records"] for seed in seeds] for name, seeds in methods.items()})
    curves |= charts.curves({section["name"]: section["records"] for section in sections})
    page = environment.get_template("page.html").render(
        sections=sections, curves=curves if is_trained else {}, caveat=ESTIMATE_CAVEAT
    )
    write_atomic(path, page.encode(errors="replace"))
    return path


def _runs_in(place: Path) -> list[Run]:
    """A run, or those in a folder that `compare` wrote."""
    compared = [] if Run(place).card_path.exists() else sorted(place.glob("*/seed-*/run.json"))
    return [Run(card.parent) for card in compared] or [Run(place)]


def _by_method(sections: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Runs that differ only in their seed, under the name of their folder, or else of the first."""
    alike = defaultdict(list)
    for section in sections:
        config = section["config"]
        timed = {"steps"} if config.minutes else set()
        alike[config.model_dump_json(exclude={"seed", *timed, *LoopConfig.model_fields})].append(section)
    methods = {}
    for seeds in alike.values():
        names = [seed["name"] for seed in seeds]
        folder = os.path.commonpath(names)
        name = folder if folder and folder not in methods else f"{names[0]} and {len(names) - 1} more"
        methods[name] = seeds
    return methods


def _section(run: Run, name: Path) -> dict[str, Any]:
    classes, config, records = run.card()["classes"], read_config(run.config_path), read_records(run.metrics_path)
    latest = {key: value for record in records for key, value in record.items()} | (run.result() or {})
    if latest.get("top1") is not None and (counts := run.card().get("evaluation_counts")):
        latest |= certainty(latest, counts, classes)
    elif "per_class" in latest:  # a run of version 1
        latest["missing_classes"] = [name for name in classes if name not in latest["per_class"]]
    section: dict[str, Any] = {
        "run": run,
        "name": str(name),
        "config": config,
        "method": method_shown(config),
        "settings": dump(config),
        "records": records,
        "latest": latest,
    }
    return section | {"charts": charts.pseudo_labels(records, classes) | charts.ctaugment(latest)}


def _look(run: Run, drawn: charts.Charts) -> dict[str, Any]:
    """What only the run's model and data can show."""
    classes = run.card()["classes"]
    try:
        seen = probe(run)
    except UserError as error:
        return {"note": f"Only the metrics are shown. {error}"}
    drawn = drawn | charts.confusion(seen, classes) | charts.coverage(seen) | charts.features(seen, classes)
    return {"charts": drawn, "mistakes": seen.mistakes(classes), "samples": _samples(seen, classes)}


def _samples(seen: Probe, classes: list[str]) -> list[dict[str, Any]]:
    groups = seen.samples()
    encoded = seen.data.read(np.array([sample for _, rows in groups for sample, _, _ in rows], np.int64))
    paths = {sample: path for sample, path in enumerate(seen.data.paths()) if sample in encoded}
    return [
        {
            "label": classes[label],
            "images": [
                {
                    "source": thumbnail(encoded[sample], THUMBNAIL),
                    "path": paths[sample],
                    "confidence": confidence,
                    "truth": classes[truth] if truth not in (-1, label) else None,
                }
                for sample, confidence, truth in rows
            ],
        }
        for label, rows in groups
    ]
