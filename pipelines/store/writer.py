"""Write a source as shuffled webdataset shards, with their index and manifest."""

import hashlib
import io
import json
import os
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from fastssl.errors import UserError
from fastssl.pipelines.depth import PNG_START, Scale, scale_for
from fastssl.pipelines.images import Conversion
from fastssl.pipelines.sources.source import Item, Reject, Source
from fastssl.pipelines.store.converter import Part, ShardWriter, convert, measure
from fastssl.pipelines.store.format import CONTENT, EVALUATION_SPLITS, INDEX, MANIFEST, PATHS, REJECTS, SPLITS, VERSION
from fastssl.pipelines.store.groups import copies_of_evaluation, find_links, group_keys
from fastssl.pipelines.store.store import Shard, Store, size_of
from fastssl.runtime.files import sha256, write_atomic, write_json, writing


class Rules(NamedTuple):
    """How to pack. A conversion's `scale` holds for the kinds that it names; the others are measured."""

    training: Conversion = Conversion()
    evaluation: Conversion = Conversion()
    keep_duplicates: bool = False
    as_version_1: bool = False  # the same images in the same order, for a run that began on data of that version

    def conversion(self, split: str) -> Conversion:
        return self.evaluation if split in EVALUATION_SPLITS else self.training


def write(source: Source, folder: Path, rules: Rules) -> None:
    """Pack into an empty folder."""
    scale = {} if rules.as_version_1 else {**scale_for(measure(source, source.items)), **rules.training.scale}
    profiles = not (source.published or rules.as_version_1)
    by_split, rejects = {}, list(source.rejects)
    for split in SPLITS:
        conversion = rules.conversion(split)._replace(scale=scale, profiles=profiles, keep_webp=source.in_place)
        items = shuffled(source, split, rules.as_version_1)
        by_split[split], left_out = convert(source, items, folder / split, conversion)
        rejects += left_out
    refuse_if_empty(source, sum(map(len, by_split.values())), rejects)
    if not (source.published or rules.as_version_1):
        _find_groups([part for parts in by_split.values() for part in parts])
    copies: list[Part] = []
    if not (source.published or rules.keep_duplicates):
        copies, left_out = _set_copies_aside(by_split, folder)
        rejects += left_out
    parts = [part for parts in by_split.values() for part in parts] + ([] if rules.as_version_1 else copies)
    index = _index(parts)
    _save_array(folder / INDEX, index)
    _save_array(folder / CONTENT, np.concatenate([part.content for part in parts]))
    write_atomic(folder / PATHS, "".join("".join(f"{json.dumps(n)}\n" for n in part.names) for part in parts))
    write_atomic(folder / REJECTS, "".join(json.dumps(reject._asdict()) + "\n" for reject in sorted(rejects)))
    counts = {split: sum(len(part.rows) for part in parts) for split, parts in by_split.items()}
    manifest = describe(source, counts, index, scale) | {
        "index_sha256": sha256(folder / INDEX),
        "content_sha256": sha256(folder / CONTENT),
        "paths_sha256": sha256(folder / PATHS),
        "shards": [_entry(part, folder) for part in parts],
    }
    write_json(folder / MANIFEST, manifest)


def shuffled(source: Source, split: str, as_version_1: bool = False) -> list[Item]:
    """A folder's files go by a hash of their names, so that one file more or less moves no other."""
    items = [item for item in source.items if item.split == split]
    if source.in_place:
        return items
    if as_version_1 or source.published or any(item.file for item in items):
        return [items[i] for i in np.random.default_rng(0).permutation(len(items))]
    return sorted(items, key=lambda item: hashlib.blake2b(os.fsencode(item.name), digest_size=8).digest())


def refuse_if_empty(source: Source, usable: int, rejects: list[Reject]) -> None:
    if not usable:
        cause = f" {rejects[0].path}: {rejects[0].reason}." if rejects else ""
        raise UserError(f"No usable image in {source.origin}.{cause}")


def describe(source: Source, counts: dict[str, int], index: np.ndarray, scale: Scale) -> dict[str, Any]:
    """The part of a manifest that says nothing of files. Any rows of the index after the splits' are the copies."""
    starts = np.cumsum([0, *counts.values()]).tolist()
    splits = {split: {"start": start, "count": count} for (split, count), start in zip(counts.items(), starts)}
    content = hashlib.sha256(json.dumps([source.classes, splits]).encode())
    content.update(index["crc32"].tobytes() + index["label"].tobytes())
    return {
        "version": VERSION,
        "source": source.origin,
        "classes": source.classes,
        "splits": splits,
        "copies": len(index) - starts[-1],
        "scale": scale,
        "fingerprint": content.hexdigest(),
    }


def _index(parts: list[Part]) -> np.ndarray:
    for number, part in enumerate(parts):
        part.rows["shard"] = number
    return np.concatenate([part.rows for part in parts])


def _by_part(values: np.ndarray, parts: list[Part]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(part.rows) for part in parts])[:-1])


def _find_groups(parts: list[Part]) -> None:
    index, content = _index(parts), np.concatenate([part.content for part in parts])
    links = find_links(content, Store([part.path for part in parts], index).read_one)
    for part, groups in zip(parts, _by_part(group_keys(content["digest"], links), parts)):
        part.content["group"] = groups


def _set_copies_aside(by_split: dict[str, list[Part]], folder: Path) -> tuple[list[Part], list[Reject]]:
    """Take the copies of evaluation images out of their splits' parts, and out of the shards that are ours."""
    parts = [part for parts in by_split.values() for part in parts]
    evaluated = sum(len(part.rows) for split in EVALUATION_SPLITS for part in by_split[split])
    groups = np.concatenate([part.content["group"] for part in parts])
    is_copy, rejects = copies_of_evaluation(groups, evaluated, [name for part in parts for name in part.names])
    marks, copies = iter(_by_part(is_copy, parts)), list[Part]()
    for split, before in by_split.items():
        after = []
        for part, marked in zip(before, marks):
            if not marked.any():
                after.append(part)
                continue
            aside, rest = part.only(marked), part.only(~marked)
            if _is_ours(part.path, folder):
                aside = _rewritten(aside, folder / f"copies-{len(copies):06d}.tar")
                rest = _rewritten(rest, part.path)
            copies.append(aside)
            after += [rest] if rest.names else []
        by_split[split] = after
    return copies, rejects


def _rewritten(part: Part, target: Path) -> Part:
    """The part's images alone, in a shard that replaces `target`."""
    rows, partial = part.rows.copy(), target.with_suffix(".partial")
    rows["shard"] = 0
    with writing(target):
        with closing(ShardWriter(partial, target.stem)) as shard:
            for row, data in sorted(Store([part.path], rows).read(np.arange(len(rows))).items()):
                extension = "png" if data.startswith(PNG_START) else "jpg"
                rows["offset"][row] = shard.add(data, extension, int(rows["label"][row]))
        target.unlink(missing_ok=True)
        if not len(rows):
            return part
        partial.rename(target)
    return part._replace(path=target, sha256=sha256(target), rows=rows)


def _is_ours(shard: Shard, folder: Path) -> TypeGuard[Path]:
    return isinstance(shard, Path) and shard.parent == folder


def _entry(part: Part, folder: Path) -> dict[str, Any]:
    path = part.path.name if _is_ours(part.path, folder) else str(part.path)
    return {"path": path, "samples": len(part.rows), "bytes": size_of(part.path), "sha256": part.sha256}


def _save_array(path: Path, array: np.ndarray) -> None:
    np.save(saved := io.BytesIO(), array)
    write_atomic(path, saved.getvalue())
