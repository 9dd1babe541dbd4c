"""Commands that try this machine and this installation."""

from fastssl.tools.cli.options import (
    ENGINES,
    Add,
    Arguments,
    Command,
    names,
    settings,
    show,
)

BENCH_PARTS = "both, model, pipeline, plain, usb, pairs, usb-pairs, methods, cold, warm, download, webdataset, litdata"


def demo_options(add: Add) -> None:
    add("--out", metavar="RUN", help="keep the FlexMatch run here")


def run_demo(arguments: Arguments) -> None:
    """Learn handwritten digits from 40 labels, offline, in about a minute."""
    from fastssl.tools.cli.demo import demo

    print(demo(arguments.out))


def bench_options(add: Add) -> None:
    add("recipe", metavar="RECIPE", nargs="?", default="cifar10")
    add("--data", help="by default, generated images of the recipe's kind")
    add("--method", metavar="NAME")
    add("--engine", choices=ENGINES)
    add("--parts", type=names, metavar="A,B", help=f"of {BENCH_PARTS}")
    add("--litdata", metavar="URL", help="the same images in litData's format, to time its loader too")
    add("--seconds", type=float, default=10, help="to measure each part for, after its warm-up")
    add("--out", metavar="DIR", help="write bench.json, as each part ends, and bench.png")
    add("--trace", action="store_true", help="also write a profiler trace there")
    add("--json", action="store_true")


def run_bench(a: Arguments) -> None:
    """Measure throughput, and find what limits it."""
    from fastssl.tools.bench import bench
    from fastssl.tools.bench.summary import as_text

    result = bench(a.recipe, a.data, a.out, a.parts, a.seconds, a.trace, a.imports or (), a.litdata, **settings(a))
    show(result, a.json, as_text)


def run_doctor(arguments: Arguments) -> int:
    """Check the installation."""
    from fastssl.tools.cli.doctor import doctor

    return 0 if doctor() else 1


COMMANDS = [
    Command(run_demo, demo_options, takes_imports=False),
    Command(run_bench, bench_options, takes_settings=True),
    Command(run_doctor, takes_imports=False),
]
