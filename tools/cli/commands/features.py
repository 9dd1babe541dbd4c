"""Commands on a folder's frozen features."""

import shlex

import fastssl
from fastssl.runtime.console import table
from fastssl.tools.cli.options import ENGINES, Add, Arguments, Command, add_labeling, settings, show


def add_embedding(add: Add) -> None:
    add("data", metavar="DATA")
    add_labeling(add)
    add("--minutes", type=float, metavar="N", help="the best backbone that embeds the images in this time")
    add("--engine", choices=ENGINES)


def label_options(add: Add) -> None:
    add_embedding(add)
    add("--out", metavar="FILE.csv", required=True, help="a new file, or the labels so far, which gain rows")
    add("--count", type=int, default=30, metavar="N")
    add("--random", action="store_true", help="draw a sample for an audit with eval --labels")
    add("--suspect", action="store_true", help="show the labels that look most wrong")
    add("--seed", type=int, metavar="N", help="of --random")


def run_label(a: Arguments) -> None:
    """Choose the images most worth labeling, and write a page to label them from."""
    rows, page = fastssl.label(a.data, a.out, a.count, random=a.random, suspect=a.suspect, **settings(a))
    data, out = shlex.quote(a.data), shlex.quote(a.out)
    then = (
        f"fastssl eval RUN --labels {out}"
        if a.random
        else f"fastssl train quick --data {data} --labels {out} --out RUN"
    )
    if not page:
        text = "No label looks wrong."
    elif a.suspect:
        cells = [(row["path"], row["label"], row["guess"], f"{row['confidence']:.0%}") for row in rows]
        text = f"{table(['path', 'label', 'looks like', 'confidence'], cells)}\nOpen {page} to correct them."
    else:
        text = (
            f"Added {len(rows):,} images to {a.out}. Open {page} to label them, and save over {a.out}. Then:\n  {then}"
        )
    show(text, False, str)


def embed_options(add: Add) -> None:
    add_embedding(add)
    add("--out", metavar="FILE.npz", required=True, help="it holds the arrays paths and features")


def run_embed(a: Arguments) -> None:
    """Write each image's features, as `quick` and `label` use them."""
    count, width = fastssl.embed(a.data, a.out, **settings(a)).features.shape
    show(f"Wrote {width:,} features of each of {count:,} images to {a.out}.", False, str)


COMMANDS = [
    Command(run_label, label_options, takes_settings=True),
    Command(run_embed, embed_options, takes_settings=True),
]
