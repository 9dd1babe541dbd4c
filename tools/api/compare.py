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
from fastssl.runtime.urls import shown
from fastssl.settings import parse_settings
from fastssl.tools.api.evaluate import evaluate
from fastssl.tools.api.load import load
from fastssl.tools.api.train import train
from fastssl.tools.assembly.setup import set_up
from fastssl.tools.plotting import COSTS, accuracy_against, chart


def compare(
    recipe: PathLike,
    data: PathLike | Datasets,
    out: PathLike,
    methods: Sequence[str],
    seeds: Sequence[int] = (0, 1, 2),
    *,
    test: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Train what is not yet trained, and return a row a method, labels only first.

    A method may carry settings of its own, as in `usadtm:method.bank_size=0`. With `test`, each final model
    is also scored on the test split.
    """
    out = Path(out).expanduser()
    on_main(lambda: _refuse_others_files(out))
    variants = {}
    for label in dict.fromkeys(["supervised", *methods]):
        name, *own = label.split(":")
        shared = {key: v for key, v in settings.items() if name != "supervised" or not key.startswith("method.")}
        variants[label] = shared | parse_settings(own) | {"method": name}
        resolve(recipe, variants[label])  # a mistake in the last must not wait for the first to train
    setup = set_up(recipe, data, variants["supervised"])
    if not setup.selection.split:
        raise UserError(f"{shown(data)} has no evaluation split to compare on. Add val/ or test/, or set holdout=0.2.")
    if test and not len(setup.data.ids("test")):
        raise UserError(f"{shown(data)} has no test split. Add test/, or leave out --test.")

    rows, metrics = [], {}
    for label, variant in variants.items():
        runs = {seed: Run(Path(out, re.sub(r"[^\w.=+-]", "_", label), f"seed-{seed}")) for seed in seeds}
        results = [train(recipe, data, run.folder, **variant | {"seed": seed}) for seed, run in runs.items()]
        metrics[label] = [read_records(run.metrics_path) for run in runs.values()]
        rows.append({"method": label, "seeds": list(runs)} | _summary(results, metrics[label]))
        if test and setup.selection.split != "test":
            models = (load(run.folder, model=setup.module, device=setup.config.device) for run in runs.values())
            rows[-1]["test_top1"] = [evaluate(model, split="test")["top1"] for model in models]
    on_main(lambda: write_json(Path(out, "compare.json"), rows))
    on_main(lambda: write_atomic(Path(out, "compare.md"), comparison(rows) + "\n"))
    on_main(lambda: _draw(metrics, Path(out, "compare.png")))
    return rows


def _summary(results: list[Record], metrics: list[list[Record]]) -> Record:
    """Of one method's runs. Each list has a figure a seed."""
    top1 = [result["top1"] for result in results]
    curves = [[record["top1"] for record in records if "top1" in record] for records in metrics]
    return {
        "split": results[0]["split"],
        "top1": top1,
        "mean": statistics.mean(top1),
        "deviation": _deviation(top1),
        "best_top1": [max(curve) for curve in curves],
        "samples": results[0]["samples"],
        "missing_classes": results[0].get("missing_classes", []),
        "mean_over_run": statistics.mean(map(statistics.mean, curves)),  # higher is sooner
        "seconds": statistics.mean(result["train_seconds"] for result in results),
        "petaflops": statistics.mean(result.get("petaflops") or 0 for result in results) or None,
    } | {key: [result[key] for result in results] for key in ("balanced", "outlier_auroc") if key in results[0]}


def _deviation(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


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


def _mean_and_deviation(values: list[float]) -> str:
    """One seed has no deviation, and a zero would claim that seeds agree."""
    return f"{statistics.mean(values):.1f}" + (f" ± {_deviation(values):.1f}" if len(values) > 1 else "")


def comparison(rows: list[dict[str, Any]]) -> str:
    def spread(key: str) -> list[str]:
        return [_mean_and_deviation(row[key]) for row in rows]

    first, split = rows[0], rows[0]["split"]
    columns = {
        "method": [row["method"] for row in rows],
        f"final, {split}": spread("top1"),
        "95% interval": ["{:.1f} to {:.1f}".format(*interval(row["mean"], row["samples"])) for row in rows],
        f"best, {split}": spread("best_top1"),
    }
    if "test_top1" in first:
        columns["final, test"] = spread("test_top1")
    if spread("balanced") != spread("top1"):
        columns["final, balanced"] = spread("balanced")
    if "outlier_auroc" in first:
        columns["outlier AUROC"] = spread("outlier_auroc")
    columns |= {
        "mean over the run": [f"{row['mean_over_run']:.1f}" for row in rows],
        "time a run": [duration(row["seconds"]) for row in rows],
        "PFLOPs a run": [f"{row['petaflops']:.3g}" if row["petaflops"] else "" for row in rows],
    }
    note = (
        f"Top-1 in percent, mean ± standard deviation over the seeds; {split} has {first['samples']:,} images.\n"
        "The best is each run's highest evaluation. It is chosen on the images that score it, so quote the final."
    )
    return f"{table(list(columns), list(zip(*columns.values())))}\n\n{note}\n{gaps(first)}".rstrip()
