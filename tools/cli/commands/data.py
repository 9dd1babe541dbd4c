"""Commands on a data set."""

import fastssl
from fastssl.errors import UserError
from fastssl.tools.cli.options import (
    ENGINES,
    LABELING,
    Add,
    Arguments,
    Command,
    add_labeling,
    labeling,
    settings,
    show,
)


def pack_options(add: Add) -> None:
    add(
        "src",
        metavar="SRC",
        help="a folder, a zip, shards such as 'train-{000..099}.tar', parquet, a URL of one, or torchvision:NAME",
    )
    add("out", metavar="OUT", help="a new folder, or a new prefix in a bucket")
    add_labeling(add)
    add("--max-side", type=int, metavar="N", help="shrink images whose longer side is over N pixels")
    add("--short-side", type=int, metavar="N", help="shrink training images whose shorter side is over N pixels")
    add("--keep-duplicates", action="store_true", help="keep training images that are copies of val or test images")
    add("--root", metavar="DIR", help="where torchvision keeps its downloads")


def run_pack(a: Arguments) -> None:
    """Convert images to webdataset shards."""
    options = {key: getattr(a, key) for key in ("max_side", "short_side", "keep_duplicates", "root")}
    fastssl.pack(a.src, a.out, **options, **labeling(a))


def inspect_options(add: Add) -> None:
    add("data", metavar="DATA")
    add_labeling(add)
    add("--json", action="store_true")
    add("--views", metavar="FILE.png", help="draw some images beside their weak and strong views")
    add("--recipe", help="whose views to draw")
    add("--engine", choices=ENGINES)


def run_inspect(arguments: Arguments) -> None:
    """Verify and describe a data set."""
    from fastssl.tools.api.inspect import as_text, draw_views, inspect

    given = settings(arguments)
    if (given.keys() - set(LABELING) or arguments.recipe) and not arguments.views:
        raise UserError("A recipe and settings go with --views FILE.png.")
    show(inspect(arguments.data, **labeling(arguments)), arguments.json, as_text)
    if arguments.views:
        draw_views(arguments.data, arguments.views, arguments.recipe, given)


COMMANDS = [
    # Packing frees no large blocks, and would only hold more memory.
    Command(run_pack, pack_options, takes_imports=False, tunes=False),
    Command(run_inspect, inspect_options, takes_settings=True),
]
