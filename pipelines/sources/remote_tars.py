"""Other people's shards in a bucket, indexed where they lie. Each is read once, however often the work is stopped."""

import io
import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path, PurePosixPath

import numpy as np
from joblib import Parallel, delayed

from fastssl.pipelines.images import BadImage, Conversion, read_file, standardise
from fastssl.pipelines.sources.labels import Labeling, classes_of
from fastssl.pipelines.sources.names import split_in_path
from fastssl.pipelines.sources.objects import Objects
from fastssl.pipelines.sources.source import Reject, Source, Spool, Surveyed
from fastssl.pipelines.sources.tars import is_plain, list_samples
from fastssl.pipelines.store import cache
from fastssl.pipelines.store.blocks import download
from fastssl.pipelines.store.bucket import Remote
from fastssl.pipelines.store.format import CONTENT_ROW, NO_LABEL, ROW, VERSION, rows_for
from fastssl.pipelines.store.store import RemoteShard
from fastssl.runtime.console import Progress
from fastssl.runtime.files import sha256, write_atomic, writing

POOL_WORTHY = 2**26  # bytes; with fewer, starting processes takes longer than the job


def from_remote_tars(objects: Objects, source: Source, labeling: Labeling) -> Source:
    entry = cache.entry_for(objects.root.name, cache.digest_of(str(objects.root), VERSION))
    column, facts = labeling.label_column, objects.described
    records = {name: entry / f"{cache.digest_of(name, *facts[name], column)[:32]}.npz" for name in objects.plain_tars}
    with cache.locked(entry):
        write_atomic(entry / cache.SURVEYS, "")
        cache.lease(entry, source)
        new = [name for name, record in records.items() if not record.exists()]
        jobs = (delayed(_survey)(objects.root / name, facts[name].size, column, records[name]) for name in new)
        workers = -1 if len(new) > 1 and sum(facts[name].size for name in new) > POOL_WORTHY else 1
        results = Parallel(workers, return_as="generator_unordered", batch_size=1)(jobs)
        with Progress("Indexing", len(records), "shards", len(records) - len(new), True) as progress, closing(results):
            for _ in results:
                progress.advance()

    source.in_place = True
    surveys = {name: _load(record) for name, record in records.items()}
    labels = (sample[1] for notes, *_ in surveys.values() for sample in notes["kept"] + notes["spooled"])
    classes = classes_of(labels, source.origin, labeling.class_names())
    folders = {PurePosixPath(name).parent.name for name in records}
    for name, (notes, rows, content) in surveys.items():
        shard = RemoteShard(objects.root / name, facts[name].size, notes["sha256"])
        split, first = split_in_path(PurePosixPath(shard.source.key), lambda: folders), len(source.items)
        for row, (member, label) in enumerate(notes["kept"]):
            source.add(f"{shard.source.name}/{member}", split, classes[label], 0, str(shard), offset=row)
        added = [item.offset for item in source.items[first:]]
        source.surveyed[str(shard)] = Surveyed(shard, rows[added], content[added])
        spool = str(records[name].with_suffix(".spool"))
        for member, label, size, offset in notes["spooled"]:
            source.add(f"{shard.source.name}/{member}", split, classes[label], size, spool, offset)
        source.rejects += [Reject(f"{shard.source.name}/{member}", reason) for member, reason in notes["rejects"]]
    return source.sort_classes()


def _survey(shard: Remote, size: int, column: str | int | None, record: Path) -> None:
    """Check every image. Those that need converting are copied, to wait for the whole set's scale."""
    notes: dict[str, list] = {"kept": [], "spooled": [], "rejects": []}
    rows, content = [], []
    with tempfile.TemporaryDirectory() as scratch:
        download(shard, size, copy := Path(scratch, "shard.tar"))
        (others := Path(scratch, "others")).mkdir()
        spool, unpacked = Spool(others), None if is_plain(copy) else Spool(Path(scratch))
        for name, label, (length, file, offset) in list_samples(copy, unpacked, column, str(shard)):
            try:
                data = read_file(file, offset, length)
                image = standardise(data, Conversion(keep_webp=True))
            except BadImage as error:
                notes["rejects"].append((name, str(error)))
                continue
            if image.data is data and not unpacked:
                row, content_row = rows_for(data, image, offset, NO_LABEL)
                rows.append(row)
                content.append(content_row)
                notes["kept"].append((name, label))
            else:
                notes["spooled"].append((name, label, len(data), spool.put(data)[2]))
        text = json.dumps(notes | {"sha256": sha256(copy)}).encode()
        if notes["spooled"]:
            with writing(record):
                shutil.move(spool.path, record.with_suffix(".spool"))
    np.savez(
        saved := io.BytesIO(),
        notes=np.frombuffer(text, np.uint8),
        rows=np.array(rows, ROW),
        content=np.array(content, CONTENT_ROW),
    )
    write_atomic(record, saved.getvalue())


def _load(record: Path) -> tuple[dict, np.ndarray, np.ndarray]:
    with np.load(record) as saved:
        return json.loads(saved["notes"].tobytes()), saved["rows"], saved["content"]
