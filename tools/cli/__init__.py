"""The command line: the only place that tunes the process for good, or turns a fault into an exit status."""

import os
from collections.abc import Sequence

from fastssl.errors import Stopped, UserError
from fastssl.runtime.allocator import tune_process
from fastssl.runtime.console import say
from fastssl.runtime.imports import import_users
from fastssl.runtime.signals import on_stop_signals, stop_now
from fastssl.tools.cli.parser import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and "words" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.words = rest
    if arguments.tunes:
        tune_process()
    try:
        with on_stop_signals(stop_now):
            for name in getattr(arguments, "imports", None) or ():
                import_users(name)
            return arguments.command(arguments) or 0
    except Stopped as stop:
        _tell(str(stop), any_rank=not stop.ranks_agree)
        return stop.exit_status
    except (UserError, OSError) as error:
        _tell(f"fastssl: {error}")
    except MemoryError:
        _tell("fastssl: Out of memory. Free some, or shrink the images with pack --max-side.")
    except RuntimeError as error:
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            _tell("fastssl: Out of memory. Set accumulate=2 or more, or lower batch_size or image_size.")
        elif "WORLD_SIZE" in os.environ and "by peer" in str(error):
            _tell("fastssl: Another rank stopped. Repeat the command to resume.")
        else:
            raise
    return 1


def _tell(message: str, any_rank: bool = True) -> None:
    with on_stop_signals(lambda _: None):  # we are leaving already, and a closed pipe must not change the status
        say(message, any_rank)
