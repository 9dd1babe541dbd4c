"""Writes that either finish or leave nothing behind, and reads of our own versioned files."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastssl.errors import UserError

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fastssl"
    return Path(os.environ.get("FASTSSL_CACHE") or default).expanduser()


def number_in(variable: str, default: float, unit: str) -> float:
    """From the environment."""
    try:
        return float(os.environ.get(variable) or default)
    except ValueError as error:
        raise UserError(f"{variable} must be a number of {unit}.") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when a write fails: the error of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_atomic(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    finally:
        if partial.exists():
            partial.unlink()


def sync(path: Path) -> None:
    """Push a file's content, or a folder's names, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def refuse_to_overwrite(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another name, or remove it first.")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the name `out` only if the block succeeds."""
    refuse_to_overwrite(out)
    out = out.resolve()
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(out):
        partial.mkdir(parents=True)
    try:
        yield partial
        with writing(out):
            if out.exists():
                out.rmdir()
            partial.rename(out)
            sync(out.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=1) + "\n")


def read_text(path: Path) -> str:
    """A file that a person wrote, in UTF-8 or UTF-16."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, as 'CSV UTF-8').") from error


def read_json(path: Path, newest_version: int | None = None) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path, newest_version)


def parse_json(data: bytes, path: object, newest_version: int | None = None) -> dict[str, Any]:
    try:
        content = json.loads(data)
        version = 0 if newest_version is None else int(content["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or was not written by fastssl ({error}).") from error
    if newest_version is not None and version > newest_version:
        raise UserError(f"{path} has format version {version}; this fastssl reads {newest_version}. Upgrade fastssl.")
    return content


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
