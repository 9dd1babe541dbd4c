"""Which image a path in a label file means."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import unquote

from fastssl.pipelines.images import is_image_name


class Finder:
    def __init__(self, names: Iterable[str]) -> None:
        self._exact = {unicodedata.normalize("NFC", name): name for name in names}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self._exact:
            self._by_stem[_loose_parts(path)[-1]].append(path)

    def find(self, typed: str, folder: str = "") -> list[str]:
        """The images that fit best. `folder` is the label file's own, to which its paths may be relative."""
        path = posixpath.normpath(unicodedata.normalize("NFC", typed).replace("\\", "/"))
        for exact in (path, posixpath.normpath(posixpath.join(folder, path))):
            if exact in self._exact:
                return [self._exact[exact]]
        # Another machine's prefix comes before the path that we know.
        parts = path.split("/")
        endings = ("/".join(parts[start:]) for start in range(max(1, len(parts) - 32), len(parts) - 1))
        if ending := next((ending for ending in endings if ending in self._exact), None):
            return [self._exact[ending]]
        return self._loosely(path, folder) or self._loosely(unquote(path.partition("?")[0]), folder)

    def _loosely(self, path: str, folder: str) -> list[str]:
        """Whatever the case and the suffix, by as many of the last folders as agree."""
        typed = _loose_parts(path)
        ranked = defaultdict(list)
        for known in self._by_stem.get(typed[-1], ()):
            parts = _loose_parts(known)
            shared = len(posixpath.commonprefix([typed[::-1], parts[::-1]]))
            # train/cat/1.jpg is not train/dog/1.jpg, nor val/cat/1.jpg.
            if shared in (len(typed), len(parts)) or self._is_foreign(typed[:-shared]):
                same_suffix = known.casefold().endswith(posixpath.basename(path).casefold())
                beside_file = bool(folder) and known.startswith(f"{folder}/")
                ranked[shared, beside_file, same_suffix].append(self._exact[known])
        return ranked[max(ranked)] if ranked else []

    def _is_foreign(self, folders: list[str]) -> bool:
        return folders[-1] not in self._folders

    @cached_property
    def _folders(self) -> set[str]:
        return {folder for path in self._exact for folder in path.casefold().split("/")[:-1]}


def _loose_parts(path: str) -> list[str]:
    return (posixpath.splitext(path)[0] if is_image_name(path) else path).casefold().split("/")
