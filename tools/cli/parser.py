"""The commands' options."""

import argparse
from collections.abc import Callable
from typing import Any

import fastssl
from fastssl.tools.cli import commands
from fastssl.tools.cli.commands import Arguments

ENGINES = ["dali", "torch"]
LABELS_HELP = "a CSV, TSV, JSON Lines or .xlsx file with the columns path, label and, if you like, split"
SETTINGS_HELP = "Any setting can follow as key=value, such as lr=0.01, model=resnet18 or method.threshold=0.9."
IMPORT_HELP = "first run this module or .py file, which registers a network of your own"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastssl", description="Train image classifiers from a few labels.")
    parser.add_argument("--version", action="version", version=fastssl.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[Arguments], int | None], settings: bool = False) -> Callable[..., Any]:
        text = function.__doc__
        sub = subparsers.add_parser(
            function.__name__.removeprefix("run_"),
            help=text,
            description=text,
            epilog=SETTINGS_HELP if settings else None,
            allow_abbrev=False,
        )
        # Packing frees no large blocks, and would only hold more memory.
        sub.set_defaults(
            command=function, tunes=function is not commands.run_pack, **({"words": []} if settings else {})
        )
        if function not in (commands.run_demo, commands.run_pack, commands.run_doctor):
            sub.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=IMPORT_HELP)
        return sub.add_argument

    def labeling(add: Callable[..., Any]) -> None:
        add("--labels", metavar="FILE", help=LABELS_HELP)
        add("--path-column", metavar="NAME", help="its column of paths, by name or by number from 1")
        add("--label-column", metavar="NAME", help="the column of labels there, or in parquet or JSON")
        add("--classes", metavar="FILE", help="the classes, one a line; it names numbered ones")

    def training(add: Callable[..., Any], one_run: bool = True) -> None:
        add("recipe", metavar="RECIPE", help="finetune, sprint, tiny, cifar10, imagenet, ... or a YAML file")
        add("--data", help="a folder of images, or a packed one")
        labeling(add)
        add("--labels-per-class", type=int, metavar="N", help="use only N labels of each class")
        add("--steps", type=int, metavar="N", help="every schedule scales with it")
        add("--minutes", type=float, metavar="N", help="in place of --steps: as many as fit into this time")
        add("--engine", choices=ENGINES)
        if one_run:
            add("--method", metavar="NAME", help="flexmatch (the default), usadtm, fixmatch, supervised, ...")
            add("--seed", type=int, metavar="N")

    def inference(add: Callable[..., Any]) -> None:
        add("--engine", choices=ENGINES)
        add("--device", choices=["cpu", "cuda", "mps"])

    add = command(commands.run_demo)
    add("--out", metavar="RUN", help="keep the FlexMatch run here")

    add = command(commands.run_pack)
    add(
        "src",
        metavar="SRC",
        help="a folder, a zip, shards such as 'train-{000..099}.tar', parquet, or torchvision:NAME",
    )
    add("out", metavar="OUT", help="a new folder")
    labeling(add)
    add("--max-side", type=int, metavar="N", help="shrink images whose longer side is over N pixels")
    add("--keep-duplicates", action="store_true", help="keep training images that are copies of val or test images")
    add("--root", metavar="DIR", help="where torchvision keeps its downloads")

    add = command(commands.run_inspect, settings=True)
    add("data", metavar="DATA")
    labeling(add)
    add("--json", action="store_true")
    add("--views", metavar="FILE.png", help="draw some images beside their weak and strong views")
    add("--recipe", help="whose views to draw")
    add("--engine", choices=ENGINES)

    add = command(commands.run_train, settings=True)
    training(add)
    add("--out", metavar="RUN", required=True, help="the run's folder; repeat the command to resume")

    add = command(commands.run_eval)
    add("run", metavar="RUN")
    add("--data", help="other data than the run's own, or its new place")
    labeling(add)
    add("--split", choices=["val", "test", "train"])
    add("--json", action="store_true")
    inference(add)

    add = command(commands.run_predict)
    add("run", metavar="RUN")
    add("inputs", metavar="INPUT", nargs="+", help="image files, folders or packed data")
    add("--out", metavar="FILE", required=True, help="a .csv or .jsonl file")
    add("--top-k", type=int, default=1, metavar="K")
    listing = {"type": int, "metavar": "N", "nargs": "?", "const": 50}
    add("--label-next", **listing, help="list only the N unlabeled images most worth labeling")
    add("--suspect", **listing, help="list only the N given labels that look most wrong")
    add("--overwrite", action="store_true")
    inference(add)

    add = command(commands.run_export)
    add("run", metavar="RUN")
    add("out", metavar="OUT", help="a new folder")
    add("--onnx", action="store_true", help="also write model.onnx")

    add = command(commands.run_compare, settings=True)
    training(add, one_run=False)
    add("--out", metavar="DIR", required=True)
    add(
        "--methods",
        type=_names,
        required=True,
        metavar="A,B",
        help="each may carry settings: usadtm:method.bank_size=0",
    )
    add("--seeds", type=_numbers, default=[0, 1, 2], metavar="0,1,2")

    add = command(commands.run_report)
    add("runs", metavar="RUN", nargs="+", help="runs, or a folder that compare wrote")
    add("--out", metavar="FILE.html", help="by default, report.html in the first run")

    add = command(commands.run_bench, settings=True)
    add("recipe", metavar="RECIPE", nargs="?", default="cifar10")
    add("--data", help="by default, generated images of the recipe's kind")
    add("--method", metavar="NAME")
    add("--engine", choices=ENGINES)
    add("--parts", type=_names, metavar="A,B", help="of both, model, pipeline, plain, usb, pairs, usb-pairs, methods")
    add("--seconds", type=float, default=10, help="to measure each part for, after its warm-up")
    add("--out", metavar="DIR", help="write bench.json, as each part ends, and bench.png")
    add("--trace", action="store_true", help="also write a profiler trace there")
    add("--json", action="store_true")

    command(commands.run_doctor)
    return parser


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _numbers(text: str) -> list[int]:
    return [int(word) for word in _names(text) or [text]]
