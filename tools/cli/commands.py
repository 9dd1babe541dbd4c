"""What each command does. Each imports its code when it runs, so that `--help` is quick."""

import argparse
import json
from collections.abc import Callable
from typing import Any

import fastssl
from fastssl.errors import UserError
from fastssl.runtime.console import is_first_rank

Arguments = argparse.Namespace
LABELING = ("labels", "path_column", "label_column", "classes")
NOT_SETTINGS = ["recipe", "data", "out", "methods", "seeds", "parts", "seconds", "trace", "views", "imports"]


def _settings(arguments: Arguments) -> dict[str, Any]:
    from fastssl.settings import parse_settings

    flags = {
        key: getattr(arguments, key, None)
        for key in ("method", *LABELING, "labels_per_class", "steps", "minutes", "seed", "engine")
    }
    settings = parse_settings(arguments.words)
    if clash := settings.keys() & set(NOT_SETTINGS):
        raise UserError(f"'{min(clash)}' is not a key=value setting; see --help.")
    return settings | {key: value for key, value in flags.items() if value is not None}


def _labeling(arguments: Arguments) -> dict[str, Any]:
    return {key: getattr(arguments, key) for key in LABELING}


def _print(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    if is_first_rank():
        print(json.dumps(result) if as_json else as_text(result))


def run_demo(arguments: Arguments) -> None:
    """Learn handwritten digits from 40 labels, offline, in about a minute."""
    from fastssl.tools.cli.demo import demo

    print(demo(arguments.out))


def run_pack(a: Arguments) -> None:
    """Convert images to webdataset shards."""
    fastssl.pack(a.src, a.out, max_side=a.max_side, keep_duplicates=a.keep_duplicates, root=a.root, **_labeling(a))


def run_inspect(arguments: Arguments) -> None:
    """Verify and describe a data set."""
    from fastssl.tools.api.inspect import as_text, draw_views, inspect

    settings = _settings(arguments)
    if (settings.keys() - set(LABELING) or arguments.recipe) and not arguments.views:
        raise UserError("A recipe and settings go with --views FILE.png.")
    _print(inspect(arguments.data, **_labeling(arguments)), arguments.json, as_text)
    if arguments.views:
        draw_views(arguments.data, arguments.views, arguments.recipe, settings)


def run_train(arguments: Arguments) -> None:
    """Train a classifier, or resume."""
    from fastssl.tools.cli.scores import headline

    result = fastssl.train(arguments.recipe, arguments.data, arguments.out, **_settings(arguments))
    _print(result, False, lambda result: f"{headline(result)}\nThe model is in {arguments.out}.")


def run_eval(a: Arguments) -> None:
    """Score a run's final model."""
    from fastssl.tools.cli.scores import as_text

    scores = fastssl.evaluate(a.run, a.data, split=a.split, engine=a.engine, device=a.device, **_labeling(a))
    _print(scores, a.json, as_text)


def run_predict(a: Arguments) -> None:
    """Label images with a run's model."""
    options = {key: getattr(a, key) for key in ("top_k", "label_next", "suspect", "overwrite", "engine", "device")}
    print(f"Wrote {len(fastssl.predict(a.run, a.inputs, a.out, **options)):,} rows to {a.out}.")


def run_export(arguments: Arguments) -> None:
    """Write a model that plain timm loads."""
    out = fastssl.export(arguments.run, arguments.out, onnx=arguments.onnx)
    print(f"Load it with timm.create_model({'local-dir:' + str(out)!r}, pretrained=True).")


def run_compare(a: Arguments) -> None:
    """Train several methods with several seeds, and tabulate them."""
    from fastssl.tools.api.compare import comparison

    _print(fastssl.compare(a.recipe, a.data, a.out, a.methods, a.seeds, **_settings(a)), False, comparison)


def run_report(arguments: Arguments) -> None:
    """Write one self-contained HTML page about runs."""
    print(f"Wrote {fastssl.report(arguments.runs, arguments.out)}.")


def run_bench(a: Arguments) -> None:
    """Measure throughput, and find what limits it."""
    from fastssl.tools.bench import bench
    from fastssl.tools.bench.summary import as_text

    _print(
        bench(a.recipe, a.data, a.out, a.parts, a.seconds, a.trace, a.imports or (), **_settings(a)), a.json, as_text
    )


def run_doctor(arguments: Arguments) -> int:
    """Check the installation."""
    from fastssl.tools.cli.doctor import doctor

    return 0 if doctor() else 1
