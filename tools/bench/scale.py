"""How packing, start-up, step time and memory depend on the size of the set.

python -m fastssl.tools.bench.scale FOLDER pack    generate and pack 10,000 to 1,281,167 images (about 10 GB)
python -m fastssl.tools.bench.scale FOLDER train   time training on those, and on an index ten times as large
python -m fastssl.tools.bench.scale FOLDER flat    watch memory over 20,000 steps with 50 evaluations
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.synthetic import encode, picture
from fastssl.runs.metrics import read_records
from fastssl.runtime.files import sha256, write_json

SMALL, LARGE, CLASSES = 10_000, 1_281_167, 1000


def watch(*words: object) -> Iterator[tuple[float, float]]:
    """Run a command, and yield the seconds so far and the megabytes that it and its workers hold."""
    start = time.perf_counter()
    process = psutil.Popen([sys.executable, "-m", "fastssl", *map(str, words)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            held = sum(one.memory_info().rss for one in [process, *process.children(recursive=True)])
        except psutil.NoSuchProcess:
            continue
        yield time.perf_counter() - start, held / 1e6
        time.sleep(0.1)
    assert process.returncode == 0


def generate(root: Path, count: int, evaluation: int) -> None:
    """Each is another picture, so that the search for copies has its real work to do."""
    random = np.random.default_rng(0)
    for split, images in (("train", count), ("val", evaluation)):
        for label in range(min(CLASSES, images)):
            (folder := root / split / f"n{label:08d}").mkdir(parents=True)
            for number in range(label, images, CLASSES):
                (folder / f"n{label:08d}_{number}.png").write_bytes(encode(picture(random, (16, 16)), "PNG"))


def pack(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for count in (SMALL, LARGE // 10, LARGE):
        with tempfile.TemporaryDirectory(dir=folder) as source:
            generate(Path(source), count, evaluation=200)
            before = sum(os.times()[2:4])
            seconds, held = zip(*watch("pack", source, folder / str(count)))
        cores = sum(os.times()[2:4]) - before
        print(f"pack {count:,}: {seconds[-1]:.0f} s, {cores:.0f} s of a core, peak {max(held):.0f} MB", flush=True)

    # Ten times the index, over the same shards.
    data, tenfold = PackedData(folder / str(LARGE)), folder / str(10 * LARGE)
    tenfold.mkdir()
    np.save(tenfold / "index.npy", np.concatenate([data.index, np.tile(data.index[data.ids("train")], 9)]))
    manifest = json.loads(json.dumps(data.manifest)) | {"index_sha256": sha256(tenfold / "index.npy")}
    manifest["version"] = 1  # which needs no content.npy
    manifest["splits"]["train"]["count"] *= 10
    for shard, path in zip(manifest["shards"], data.shards):
        shard["path"] = os.path.abspath(str(path))
    write_json(tenfold / "manifest.json", manifest)


def train(folder: Path) -> None:
    for engine in ("dali", "torch"):
        for count in (SMALL, LARGE, 10 * LARGE):
            with tempfile.TemporaryDirectory() as run:
                metrics, first, peak = Path(run, "metrics.jsonl"), 0.0, 0.0
                words = ["--data", folder / str(count), "--out", run, "--engine", engine, "--labels-per-class", 10]
                for seconds, held in watch("train", "tiny", *words, "--steps", 1024, "log_every=64", "image_size=32"):
                    peak = max(peak, held)
                    if not first and metrics.exists() and metrics.stat().st_size:
                        first = seconds - read_records(metrics)[0]["seconds"]
                step = statistics.median(80 / record["images_per_second"] for record in read_records(metrics))
            print(f"{engine}, {count:,}: first step at {first:.1f} s, {1000 * step:.1f} ms a step, peak {peak:.0f} MB")


def flat(folder: Path) -> None:
    for engine in ("dali", "torch"):
        with tempfile.TemporaryDirectory() as run:
            words = ["--data", folder / str(SMALL), "--out", run, "--engine", engine, "--steps", 20_000]
            held = [held for _, held in watch("train", "tiny", *words, "eval_every=400", "batch_size=4")]
        print(f"{engine}: MB by tenths of the run:", *(f"{np.median(part):.0f}" for part in np.array_split(held, 10)))


if __name__ == "__main__":
    {"pack": pack, "train": train, "flat": flat}[sys.argv[2]](Path(sys.argv[1]))
