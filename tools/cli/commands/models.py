"""Commands that use a trained model."""

import fastssl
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
    add("--out", metavar="FILE", required=True, help="a .csv or .jsonl file")
    add("--top-k", type=int, default=1, metavar="K")
    listing = {"type": int, "metavar": "N", "nargs": "?", "const": 50}
    add("--label-next", **listing, help="list only the N unlabeled images most worth labeling")
    add("--suspect", **listing, help="list only the N given labels that look most wrong")
    add("--overwrite", action="store_true")
    add_inference(add)


def run_predict(a: Arguments) -> None:
    """Label images with a run's model."""
    options = {key: getattr(a, key) for key in ("top_k", "label_next", "suspect", "overwrite", "engine", "device")}
    print(f"Wrote {len(fastssl.predict(a.run, a.inputs, a.out, **options)):,} rows to {a.out}.")


def export_options(add: Add) -> None:
    add("run", metavar="RUN")
    add("out", metavar="OUT", help="a new folder")
    add("--onnx", action="store_true", help="also write model.onnx")


def run_export(arguments: Arguments) -> None:
    """Write a model that plain timm loads."""
    out = fastssl.export(arguments.run, arguments.out, onnx=arguments.onnx)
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
