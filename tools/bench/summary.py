"""The benchmark's figures as a table, a verdict and a chart."""

import io
from pathlib import Path
from typing import Any

from fastssl.runtime.console import duration, table
from fastssl.runtime.files import write_atomic
from fastssl.settings import Sides
from fastssl.tools.bench import reading

Result = dict[str, Any]
SHRINKING_PAYS = 1.2  # where the images are this many times as large as the views need
TITLES = {
    "pipeline": "pipeline alone",
    "model": "model on a cached batch",
    "both": "fastssl, end to end",
    "plain": "tuned PyTorch loop",
    "usb": "USB",
}


def _rate(result: Result, part: str) -> float | None:
    return result["parts"].get(part, {}).get("steps_per_second")


def verdict(result: Result) -> str | None:
    pipeline, model, both = (_rate(result, part) for part in ("pipeline", "model", "both"))
    if not (pipeline and model and both):
        return None
    # On a CPU the two take turns on the same cores, and on a GPU they overlap.
    share = model / (model + pipeline) if result["device"] == "cpu" else max(0, 1 - both / model)
    config = result["config"]
    if share > (0.25 if result["device"] == "cpu" else 0.1):
        advice = _pipeline_advice(result)
        return f"The pipeline limits the run: it costs {share:.0%} of the time. Try {advice}."
    if result["device"] == "cpu":
        advice = "a GPU, a smaller model or image_size, or a lower unlabeled_ratio"
    elif config["compile"] is False or not config["cuda_graph"]:
        advice = "compile=true and cuda_graph=true"
    else:
        advice = "more GPUs, a smaller model or image_size, or a -fast recipe"
    return f"The model limits the run: the pipeline costs {share:.0%} of the time. To go faster, try {advice}."


def _pipeline_advice(result: Result) -> str:
    config = result["config"]
    if config["augment"]["style"] == "shift":
        return "--engine torch" if result["engine"] == "dali" else "a lower augment.count"
    enough = int(max(Sides.of(config["image_size"])) / config["augment"]["crop_share"])
    if result["short_side"] > SHRINKING_PAYS * enough:
        return f"`pack --short-side {enough}`: the images' short side is {result['short_side']:,} px"
    return "the other --engine, or on a slow disk shuffle_window=8 and more read_threads"


def as_text(result: Result) -> str:
    config, parts, ours = result["config"], result["parts"], _rate(result, "both")
    unlabeled = config["batch_size"] * config["unlabeled_ratio"]
    images = config["batch_size"] + (result["method"] != "supervised") * unlabeled
    rows = [
        [
            title,
            f"{rate:.3g} ({parts[part]['slowest']:.3g} to {parts[part]['fastest']:.3g})",
            f"{rate * images:,.0f}",
            f"{parts[part]['data_wait']:.1%}" if part not in ("pipeline", "model") else "",
            f"{parts[part]['peak_memory_bytes'] / 1e9:.1f} GB",
            f"{parts[part]['mfu']:.0%}" if "mfu" in parts[part] else "",
            f"{parts[part]['first_step_seconds']:.1f} s, {parts[part]['warm_up_seconds']:.1f} s",
            duration(config["steps"] / rate),
            f"{ours / rate:.2f}x" if ours and part in ("plain", "usb") else "",
        ]
        for part, title in TITLES.items()
        if (rate := _rate(result, part))
    ]
    header = [
        "",
        "steps/s",
        "images/s",
        "data wait",
        "memory",
        "MFU",
        "first step, warm-up",
        "whole recipe",
        "our gain",
    ]
    blocks = [
        "{recipe}, {method}, engine {engine}, {precision}, on {hardware}".format(**result),
        table(header, rows) if rows else None,
        result["verdict"],
    ]
    if mine := _rate(result, "pairs"):
        theirs = _rate(result, "usb-pairs")
        against = f"; USB {theirs * unlabeled:,.0f} ({mine / theirs:.1f}x)" if theirs else ""
        blocks.append(f"Weak + strong pairs a second on one core: {mine * unlabeled:,.0f}{against}.")
    if read := {title: parts[part] for part, title in reading.TITLES.items() if "images" in parts.get(part, {})}:
        rows = [[title, f"{found['images_per_second']:,.0f}", found["workers"] or ""] for title, found in read.items()]
        blocks.append(table(["reading, shuffled", "encoded images/s", "best workers"], rows))
    if costs := parts.get("methods", {}).get("costs"):
        rows = [
            [
                c["work"],
                c["classes"],
                f"{c['pool']:,}",
                f"{c['ms']:.3f}",
                f"{c['state_bytes'] / 1e6:,.1f}" if c["state_bytes"] else "",
            ]
            for c in costs
        ]
        blocks.append(table(["own work for 128 + 128 images", "classes", "pool", "ms a step", "state (MB)"], rows))
    blocks += parts.get("both", {}).get("fallbacks", [])
    blocks += [f"{part} failed: {found['error']}" for part, found in parts.items() if "error" in found]
    return "\n\n".join(filter(None, blocks))


def draw(result: Result, path: Path) -> None:
    from fastssl.tools.plotting import chart

    seconds = {title: 1 / rate for part, title in TITLES.items() if (rate := _rate(result, part))}
    if seconds:
        with chart(file := io.BytesIO(), "png", (7, 3)) as axes:
            bars = axes.barh(
                list(seconds), list(seconds.values()), color=["C0" if t == TITLES["both"] else "0.7" for t in seconds]
            )
            axes.bar_label(bars, fmt="%.3g", padding=3)
            axes.set(xlabel="seconds a step", title=f"{result['recipe']} on {result['hardware']}")
            axes.invert_yaxis()
        write_atomic(path, file.getvalue())
