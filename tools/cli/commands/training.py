"""Commands that train."""

import fastssl
from fastssl.tools.cli.options import (
    ENGINES,
    Add,
    Arguments,
    Command,
    add_labeling,
    names,
    settings,
    show,
)


def add_training(add: Add) -> None:
    add("recipe", metavar="RECIPE", help="quick, finetune, sprint, cifar10, imagenet, ... or a YAML file")
    add("--data", help="a folder of images, a packed one, or the URL of packed data or shards")
    add_labeling(add)
    add("--labels-per-class", type=int, metavar="N", help="use only N labels of each class")
    add("--steps", type=int, metavar="N", help="every schedule scales with it")
    add("--minutes", type=float, metavar="N", help="in place of --steps: as many as fit into this time")
    add("--engine", choices=ENGINES)


def train_options(add: Add) -> None:
    add_training(add)
    add("--method", metavar="NAME", help="flexmatch (the default), usadtm, fixmatch, supervised, ...")
    add("--seed", type=int, metavar="N")
    add("--out", metavar="RUN", required=True, help="the run's folder; repeat the command to resume")


def run_train(arguments: Arguments) -> None:
    """Train a classifier, or resume."""
    from fastssl.tools.cli.scores import headline

    result = fastssl.train(arguments.recipe, arguments.data, arguments.out, **settings(arguments))
    show(result, False, lambda result: f"{headline(result)}\nThe model is in {arguments.out}.")


def compare_options(add: Add) -> None:
    add_training(add)
    add("--out", metavar="DIR", required=True)
    add(
        "--methods", type=names, required=True, metavar="A,B", help="each may carry settings: usadtm:method.bank_size=0"
    )
    add("--seeds", type=_numbers, default=[0, 1, 2], metavar="0,1,2")
    add("--test", action="store_true", help="score the final models on the test split too, beside val")


def run_compare(a: Arguments) -> None:
    """Train several methods with several seeds, and tabulate them."""
    from fastssl.tools.api.compare import comparison

    show(fastssl.compare(a.recipe, a.data, a.out, a.methods, a.seeds, test=a.test, **settings(a)), False, comparison)


def _numbers(text: str) -> list[int]:
    return [int(word) for word in names(text) or [text]]


COMMANDS = [
    Command(run_train, train_options, takes_settings=True),
    Command(run_compare, compare_options, takes_settings=True),
]
