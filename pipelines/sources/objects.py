"""Which objects a URL or a pipe stands for, and local copies of them."""

import re
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from braceexpand import braceexpand

from fastssl.errors import UserError
from fastssl.pipelines.images import is_image_name
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.sources.tars import SUFFIXES
from fastssl.pipelines.store.blocks import download
from fastssl.pipelines.store.bucket import Listed, Remote
from fastssl.runtime.console import Progress
from fastssl.runtime.files import writing

TABLES_AND_SHARDS = (".parquet", *SUFFIXES)
MAX_NAMES = 1_000_000  # that braces may stand for
OBJECTS_AT_ONCE = 16


@dataclass
class Objects:
    root: Remote
    names: list[str]
    listed: dict[str, Listed]  # empty where the names were spelled out, so that nothing has been asked yet
    is_folder: bool

    @classmethod
    def at(cls, place: Remote) -> "Objects":
        if is_folder(place):
            root, patterns = place, ["*"]
        else:
            folder = re.split("[*{]", place.key)[0].rpartition("/")[0]
            root, patterns = Remote(place.bucket, folder), _expanded(place.key.removeprefix(folder).lstrip("/"))
        if not any("*" in pattern for pattern in patterns):
            return cls(root, patterns, {}, is_folder=False)
        visible = {name: one for name, one in root.list().items() if not re.search(r"(^|/)\.", name) and one.size}
        listed = {name: one for name, one in visible.items() if any(fnmatchcase(name, each) for each in patterns)}
        if not listed:
            raise UserError(f"Nothing is at {place}.")
        return cls(root, list(listed), listed, is_folder(place))

    @cached_property
    def described(self) -> dict[str, Listed]:
        asked = prefetched(lambda name: (self.root / name).describe(), self.names, OBJECTS_AT_ONCE, OBJECTS_AT_ONCE)
        return self.listed or dict(zip(self.names, asked))

    @property
    def plain_tars(self) -> list[str]:
        """Empty unless the images all lie in those."""
        tars = [name for name in self.names if name.endswith(".tar")]
        # A table beside a shard of the same name only describes it, and a data set's page may have pictures.
        others = set(self.names) - {name.removesuffix(".tar") + end for name in tars for end in (".tar", ".parquet")}
        is_mixed = any(name.endswith(TABLES_AND_SHARDS) or ("/" in name and is_image_name(name)) for name in others)
        return [] if is_mixed else tars

    def mirror(self, scratch: Path) -> Path:
        """Copy them into a folder of the root's name. Returns that, or the file if there is only one archive."""
        folder = scratch / "copy" / (self.root.name or "root")

        def fetch(name: str) -> None:
            download(self.root / name, self.described[name].size, folder / name)

        with Progress("Downloading", len(self.described), "files", any_rank=True) as progress:
            for _ in prefetched(fetch, self.names, OBJECTS_AT_ONCE, OBJECTS_AT_ONCE):
                progress.advance()
        return folder / self.names[0] if self.names[0].lower().endswith(".zip") and len(self.names) == 1 else folder


def is_folder(place: Remote) -> bool:
    is_file = place.key.lower().endswith((*TABLES_AND_SHARDS, ".zip")) or is_image_name(place.name)
    return not is_file and not re.search("[*{]", place.key)


def piped(pattern: str, scratch: Path) -> Path:
    """A folder with each command's output. A command may hold secrets, so only its shard's name is ever shown."""
    from webdataset.gopen import gopen_pipe

    (folder := scratch / "copy").mkdir()
    for number, command in enumerate(_expanded(pattern)):
        named = re.search(r"[\w.-]+\.(tar|tgz)\b", command)
        target = folder / f"{number:06d}-{PurePosixPath(named[0]).stem if named else 'shard'}.tar"
        with writing(target), target.open("wb") as file:
            pipe = gopen_pipe(command, "rb")
            with pipe.stream:
                shutil.copyfileobj(pipe.stream, file)
        if status := pipe.proc.wait():
            pipe.ignore_errors = True
            raise UserError(f"The command for {target.name} failed, with exit status {status}.")
    return folder


def _expanded(pattern: str) -> list[str]:
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_NAMES + 1))
    except ValueError:
        names = []
    if not 0 < len(names) <= MAX_NAMES or any(".." in name.split("/") for name in names):
        raise UserError(f"A pattern must close its braces, hold no '..' folder, and give at most {MAX_NAMES:,} names.")
    return names
