"""`compare`: methods × seeds, as a table."""

import io
import json
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastssl.distributed import on_main
from fastssl.errors import UserError
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.recipes import resolve
from fastssl.runs.certainty import gaps, interval
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record, read_records
from fastssl.runtime.console import duration, table
from fastssl.runtime.files import PathLike, refuse_to_overwrite, write_atomic, write_json
from fastssl.settings import parse_settings
from fastssl.tools.api.train import train
from fastssl.tools.assembly.setup import set_up
from fastssl.tools.plotting import COSTS, accuracy_against, chart


def compare(
    recipe: PathLike,
    data: PathLike | Datasets,
    out: PathLike,
    methods: Sequence[str],
    seeds: Sequence[int] = (0, 1, 2),
    **settings: Any,
) -> list[dict[str, Any]]:
    """Train what is not yet trained, and return a row a method, labels only first.

    A method may carry settings of its own, as in `usadtm:method.bank_size=0`.
    """
    out = Path(out).expanduser()
    on_main(lambda: _refuse_others_files(out))
    variants = {}
    for label in dict.fromkeys(["supervised", *methods]):
        name, *own = label.split(":")
        shared = {key: v for key, v in settings.items() if name != "supervised" or not key.startswith("method.")}
        variants[label] = shared | parse_settings(own) | {"method": name}
        resolve(recipe, variants[label])  # a mistake in the last must not wait for the first to train
    if not set_up(recipe, data, variants["supervised"]).selection.split:
        raise UserError(f"{data} has no evaluation split to compare on. Add val/ or test/, or set holdout=0.2.")

    rows, metrics = [], {}
    for label, variant in variants.items():
        runs = {seed: Run(Path(out, re.sub(r"[^\w.=+-]", "_", label), f"seed-{seed}")) for seed in seeds}
        results = [train(recipe, data, run.folder, **variant | {"seed": seed}) for seed, run in runs.items()]
        top1 = [result["top1"] for result in results]
        metrics[label] = [read_records(run.metrics_path) for run in runs.values()]
        curves = [[record["top1"] for record in records if "top1" in record] for records in metrics[label]]
        rows.append(
            {
                "method": label,
                "seeds": list(runs),
                "top1": top1,
                "mean": statistics.mean(top1),
                "deviation": statistics.stdev(top1) if len(top1) > 1 else 0.0,
                "samples": results[0]["samples"],
                "missing_classes": results[0].get("missing_classes", []),
                "mean_over_run": statistics.mean(map(statistics.mean, curves)),  # higher is sooner
                "seconds": statistics.mean(result["train_seconds"] for result in results),
                "petaflops": statistics.mean(result.get("petaflops") or 0 for result in results) or None,
            }
        )
    on_main(lambda: write_json(Path(out, "compare.json"), rows))
    on_main(lambda: write_atomic(Path(out, "compare.md"), comparison(rows) + "\n"))
    on_main(lambda: _draw(metrics, Path(out, "compare.png")))
    return rows


def _refuse_others_files(out: Path) -> None:
    """compare.json is written first, so the others are ours only beside one of ours."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if "mean_over_run" in json.loads((out / "compare.json").read_bytes())[0]:
            return
    for name in ("compare.json", "compare.md", "compare.png"):
        refuse_to_overwrite(out / name)


def _draw(metrics: dict[str, list[list[Record]]], path: Path) -> None:
    with chart(file := io.BytesIO(), "png", (10, 3.8), len(COSTS)) as panels:
        for axes, cost in zip(panels, COSTS):
            accuracy_against(axes, metrics, cost)
    write_atomic(path, file.getvalue())


def comparison(rows: list[dict[str, Any]]) -> str:
    text = table(
        ["method", "top-1 (%)", "95% interval", "images", "mean over the run", "time a run", "PFLOPs a run"],
        [
            [
                row["method"],
                f"{row['mean']:.1f} ± {row['deviation']:.1f}",
                "{:.1f} to {:.1f}".format(*interval(row["mean"], row["samples"])),
                f"{row['samples']:,}",
                f"{row['mean_over_run']:.1f}",
                duration(row["seconds"]),
                f"{row['petaflops']:.3g}" if row["petaflops"] else "",
            ]
            for row in rows
        ],
    )
    return f"{text}\n\n{gaps(rows[0])}".rstrip()
