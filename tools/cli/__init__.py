"""The command line. Commands import their code when they run, so that `--help` is quick."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import fastssl
from fastssl.errors import Stopped, UserError
from fastssl.runtime.console import is_first_rank

Arguments = argparse.Namespace
ENGINES = ["dali", "torch"]
LABELS_HELP = "a CSV or TSV with the columns path, label and, if you like, split"
SETTINGS_HELP = "Any setting can follow as key=value, such as lr=0.01, model=resnet18 or method.threshold=0.9."


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and "words" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.words = rest
    try:
        return arguments.command(arguments) or 0
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 0
    except KeyboardInterrupt:
        return 130
    except (UserError, OSError) as error:
        print(f"fastssl: {error}", file=sys.stderr)
    except RuntimeError as error:
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            print(
                "fastssl: Out of memory. Set accumulate=2 or more, or lower batch_size or image_size.", file=sys.stderr
            )
        elif "WORLD_SIZE" in os.environ and "by peer" in str(error):
            print("fastssl: Another rank stopped. Repeat the command to resume.", file=sys.stderr)
        else:
            raise
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastssl", description="Train image classifiers from a few labels.")
    parser.add_argument("--version", action="version", version=fastssl.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[Arguments], int | None], settings: bool = False) -> Callable[..., Any]:
        text = function.__doc__
        sub = commands.add_parser(
            function.__name__[1:],
            help=text,
            description=text,
            epilog=SETTINGS_HELP if settings else None,
            allow_abbrev=False,
        )
        sub.set_defaults(command=function, **({"words": []} if settings else {}))
        return sub.add_argument

    def training(add: Callable[..., Any], one_run: bool = True) -> None:
        add("recipe", metavar="RECIPE", help="tiny, finetune, cifar10, imagenet, ... or a YAML file")
        add("--data", help="a folder of images, or a packed one")
        add("--labels", metavar="FILE", help=LABELS_HELP)
        add("--labels-per-class", type=int, metavar="N", help="use only N labels of each class")
        add("--steps", type=int, metavar="N", help="every schedule scales with it")
        add("--engine", choices=ENGINES)
        if one_run:
            add("--method", metavar="NAME", help="flexmatch (the default), usadtm, fixmatch, supervised, ...")
            add("--seed", type=int, metavar="N")

    def inference(add: Callable[..., Any]) -> None:
        add("--engine", choices=ENGINES)
        add("--device", choices=["cpu", "cuda", "mps"])

    add = command(_demo)
    add("--out", metavar="RUN", help="keep the FlexMatch run here")

    add = command(_pack)
    add("src", metavar="SRC", help="a folder, tar shards such as 'train-{000..099}.tar', parquet, or torchvision:NAME")
    add("out", metavar="OUT", help="a new folder")
    add("--labels", metavar="FILE", help=LABELS_HELP)
    add("--max-side", type=int, metavar="N", help="shrink images whose longer side is over N pixels")
    add("--keep-duplicates", action="store_true", help="keep training images that are also in val or test")
    add("--root", metavar="DIR", help="where torchvision keeps its downloads")

    add = command(_inspect, settings=True)
    add("data", metavar="DATA")
    add("--json", action="store_true")
    add("--views", metavar="FILE.png", help="draw some images beside their weak and strong views")
    add("--recipe", help="whose views to draw")
    add("--engine", choices=ENGINES)

    add = command(_train, settings=True)
    training(add)
    add("--out", metavar="RUN", required=True, help="the run's folder; repeat the command to resume")

    add = command(_eval)
    add("run", metavar="RUN")
    add("--data", help="other data than the run's own")
    add("--split", choices=["val", "test", "train"])
    add("--json", action="store_true")
    inference(add)

    add = command(_predict)
    add("run", metavar="RUN")
    add("inputs", metavar="INPUT", nargs="+", help="image files, folders or packed data")
    add("--out", metavar="FILE", required=True, help="a .csv or .jsonl file")
    add("--top-k", type=int, default=1, metavar="K")
    listing = {"type": int, "metavar": "N", "nargs": "?", "const": 50}
    add("--label-next", **listing, help="list only the N unlabeled images most worth labeling")
    add("--suspect", **listing, help="list only the N given labels that look most wrong")
    add("--overwrite", action="store_true")
    inference(add)

    add = command(_export)
    add("run", metavar="RUN")
    add("out", metavar="OUT", help="a new folder")
    add("--onnx", action="store_true", help="also write model.onnx")

    add = command(_compare, settings=True)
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

    add = command(_report)
    add("runs", metavar="RUN", nargs="+")
    add("--out", metavar="FILE.html", help="by default, report.html in the first run")

    add = command(_bench, settings=True)
    add("recipe", metavar="RECIPE", nargs="?", default="cifar10")
    add("--data", help="by default, generated images of the recipe's kind")
    add("--method", metavar="NAME")
    add("--engine", choices=ENGINES)
    add("--parts", type=_names, metavar="A,B", help="of both, model, pipeline, plain, usb, pairs, usb-pairs, methods")
    add("--seconds", type=float, default=10, help="to measure each part for, after its warm-up")
    add("--out", metavar="DIR", help="write bench.json, as each part ends, and bench.png")
    add("--trace", action="store_true", help="also write a profiler trace there")
    add("--json", action="store_true")

    command(_doctor)
    return parser


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _numbers(text: str) -> list[int]:
    return [int(word) for word in _names(text) or [text]]


def _settings(arguments: Arguments) -> dict[str, Any]:
    from fastssl.settings import parse_settings

    flags = {
        key: getattr(arguments, key, None)
        for key in ("method", "labels", "labels_per_class", "steps", "seed", "engine")
    }
    settings = parse_settings(arguments.words)
    if clash := settings.keys() & {"recipe", "data", "out", "methods", "seeds", "parts", "seconds", "trace", "views"}:
        raise UserError(f"'{min(clash)}' is not a key=value setting; see --help.")
    return settings | {key: value for key, value in flags.items() if value is not None}


def _print(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    if is_first_rank():
        print(json.dumps(result) if as_json else as_text(result))


def _demo(arguments: Arguments) -> None:
    """Learn handwritten digits from 40 labels, offline, in about a minute."""
    from fastssl.tools.cli.demo import demo

    print(demo(arguments.out))


def _pack(a: Arguments) -> None:
    """Convert images to webdataset shards."""
    fastssl.pack(a.src, a.out, labels=a.labels, max_side=a.max_side, keep_duplicates=a.keep_duplicates, root=a.root)


def _inspect(arguments: Arguments) -> None:
    """Verify and describe a data set."""
    from fastssl.tools.api.inspect import as_text, draw_views, inspect

    settings = _settings(arguments)
    if (settings or arguments.recipe) and not arguments.views:
        raise UserError("A recipe and settings go with --views FILE.png.")
    _print(inspect(arguments.data), arguments.json, as_text)
    if arguments.views:
        draw_views(arguments.data, arguments.views, arguments.recipe, settings)


def _train(arguments: Arguments) -> None:
    """Train a classifier, or resume."""
    from fastssl.tools.api.evaluate import headline

    result = fastssl.train(arguments.recipe, arguments.data, arguments.out, **_settings(arguments))
    _print(result, False, lambda result: f"{headline(result)}\nThe model is in {arguments.out}.")


def _eval(a: Arguments) -> None:
    """Score a run's final model."""
    from fastssl.tools.api.evaluate import as_text

    _print(fastssl.evaluate(a.run, a.data, split=a.split, engine=a.engine, device=a.device), a.json, as_text)


def _predict(a: Arguments) -> None:
    """Label images with a run's model."""
    options = {key: getattr(a, key) for key in ("top_k", "label_next", "suspect", "overwrite", "engine", "device")}
    print(f"Wrote {len(fastssl.predict(a.run, a.inputs, a.out, **options)):,} rows to {a.out}.")


def _export(arguments: Arguments) -> None:
    """Write a model that plain timm loads."""
    out = fastssl.export(arguments.run, arguments.out, onnx=arguments.onnx)
    print(f"Load it with timm.create_model({'local-dir:' + str(out)!r}, pretrained=True).")


def _compare(a: Arguments) -> None:
    """Train several methods with several seeds, and tabulate them."""
    from fastssl.tools.api.compare import comparison

    _print(fastssl.compare(a.recipe, a.data, a.out, a.methods, a.seeds, **_settings(a)), False, comparison)


def _report(arguments: Arguments) -> None:
    """Write one self-contained HTML page about runs."""
    print(f"Wrote {fastssl.report(arguments.runs, arguments.out)}.")


def _bench(a: Arguments) -> None:
    """Measure throughput, and find what limits it."""
    from fastssl.tools.bench import bench
    from fastssl.tools.bench.summary import as_text

    _print(bench(a.recipe, a.data, a.out, a.parts, a.seconds, a.trace, **_settings(a)), a.json, as_text)


def _doctor(arguments: Arguments) -> int:
    """Check the installation."""
    from fastssl.tools.cli.doctor import doctor

    return 0 if doctor() else 1
