"""Commands that use a trained model."""

from collections import Counter

import fastssl
from fastssl.errors import UserError
from fastssl.runtime.console import say
from fastssl.tools.cli.options import (
    ENGINES,
    Add,
    Arguments,
    Command,
    add_labeling,
    labeling,
    show,
)


def add_inference(add: Add) -> None:
    add("--engine", choices=ENGINES)
    add("--device", choices=["cpu", "cuda", "mps"])


def eval_options(add: Add) -> None:
    add("run", metavar="RUN")
    add("--data", help="other data than the run's own, or its new place")
    add_labeling(add)
    add("--split", choices=["val", "test", "train"])
    add("--json", action="store_true")
    add_inference(add)


def run_eval(a: Arguments) -> None:
    """Score a run's final model."""
    from fastssl.tools.cli.scores import as_text

    scores = fastssl.evaluate(a.run, a.data, split=a.split, engine=a.engine, device=a.device, **labeling(a))
    show(scores, a.json, as_text)


def predict_options(add: Add) -> None:
    add("run", metavar="RUN")
    add("inputs", metavar="INPUT", nargs="+", help="image files, folders or packed data")
    add("--out", metavar="FILE", help="a .csv or .jsonl file")
    add("--sort-into", metavar="DIR", help="link each file into a folder of its class, of _review or of _unknown")
    add("--copy", action="store_true", help="copy the files there, in place of linking")
    add("--top-k", type=int, default=1, metavar="K")
    listing = {"type": int, "metavar": "N", "nargs": "?", "const": 50}
    add("--label-next", **listing, help="list only the N unlabeled images most worth labeling")
    add("--suspect", **listing, help="list only the N given labels that look most wrong")
    add("--overwrite", action="store_true")
    add_inference(add)


def run_predict(a: Arguments) -> None:
    """Label images with a run's model."""
    if not a.out and not a.sort_into:
        raise UserError("Say where the predictions go: --out FILE, --sort-into DIR, or both.")
    keys = ("top_k", "label_next", "suspect", "sort_into", "copy", "overwrite", "engine", "device")
    rows = fastssl.predict(a.run, a.inputs, a.out, **{key: getattr(a, key) for key in keys})
    if a.out:
        print(f"Wrote {len(rows):,} rows to {a.out}.")
    if a.sort_into:
        print(f"Sorted {len(rows):,} files into {a.sort_into}.")
    counts = Counter(row["status"] for row in rows)
    print(f"{counts['sure']:,} sure, {counts['review']:,} to review, {counts['unknown']:,} unknown.")
    if a.suspect:
        say("A model may have memorised a wrong label that it trained on. `fastssl label --suspect` finds those too.")


def export_options(add: Add) -> None:
    add("run", metavar="RUN")
    add("out", metavar="OUT", help="a new folder")
    add("--onnx", action="store_true", help="also write model.onnx")
    add("--int8", action="store_true", help="and model.int8.onnx, a quarter of its size")
    add("--data", help="images to fit and check that on, in place of the run's own")


def run_export(arguments: Arguments) -> None:
    """Write a model that plain timm loads."""
    out = fastssl.export(arguments.run, arguments.out, onnx=arguments.onnx, int8=arguments.int8, data=arguments.data)
    print(f"Load it with timm.create_model({'local-dir:' + str(out)!r}, pretrained=True).")


def report_options(add: Add) -> None:
    add("runs", metavar="RUN", nargs="+", help="runs, or a folder that compare wrote")
    add("--out", metavar="FILE.html", help="by default, report.html in the first run")


def run_report(arguments: Arguments) -> None:
    """Write one self-contained HTML page about runs."""
    print(f"Wrote {fastssl.report(arguments.runs, arguments.out)}.")


COMMANDS = [
    Command(run_eval, eval_options),
    Command(run_predict, predict_options),
    Command(run_export, export_options),
    Command(run_report, report_options),
]
