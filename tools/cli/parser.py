"""The command line's commands. Each imports its code when it runs, so that `--help` is quick."""

import argparse

import fastssl
from fastssl.tools.cli.commands import data, features, machine, models, training
from fastssl.tools.cli.options import Command

SETTINGS_HELP = "Any setting can follow as key=value, such as lr=0.01, model=resnet18 or method.threshold=0.9."
IMPORT_HELP = "first run this module or .py file, which registers a network of your own"
COMMANDS: list[Command] = [*data.COMMANDS, *features.COMMANDS, *training.COMMANDS, *models.COMMANDS, *machine.COMMANDS]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastssl", description="Train image classifiers from a few labels.")
    parser.add_argument("--version", action="version", version=fastssl.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        sub = subparsers.add_parser(
            command.run.__name__.removeprefix("run_"),
            help=command.run.__doc__,
            description=command.run.__doc__,
            epilog=SETTINGS_HELP if command.takes_settings else None,
            allow_abbrev=False,
        )
        sub.set_defaults(command=command.run, tunes=command.tunes, **({"words": []} if command.takes_settings else {}))
        if command.takes_imports:
            sub.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=IMPORT_HELP)
        command.options(sub.add_argument)
    return parser
