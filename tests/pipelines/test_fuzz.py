"""Damaged label files and shards give a result or a UserError, within a cap on memory and time."""

import io
import random
import resource
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pytest

from fastssl.errors import UserError
from fastssl.pipelines.sources import open_source
from fastssl.pipelines.sources.labels import Labeling

ROUNDS, MEMORY, SECONDS = 200, 2**32, 120
SPLINTERS = [b'"', b"\0", b"\n", b",", b"[", b"{", b"\xff\xfe", b"-1", b"9" * 5000, b"[" * 5000, b"../", b"\x80"]


def samples():
    book = openpyxl.Workbook()
    for row in (["path", "label"], ["a.png", 1]):
        book.active.append(row)
    book.save(sheet := io.BytesIO())
    yield "labels.xlsx", sheet.getvalue()
    yield "labels.csv", b'path,label,split\na.png,"cat",train\nb.png,[1],val\n'
    yield "labels.txt", b"a.png 0\nb.png 1\n"
    yield "labels.jsonl", b'{"path": "a.png", "label": [1]}\n{"path": "b.png", "label": "dog"}\n'
    for name, mode in (("shard.tar", "w"), ("shard.tgz", "w:gz"), ("shard.tar.xz", "w:xz")):
        with tarfile.open(fileobj=(shard := io.BytesIO()), mode=mode) as tar:
            for member, data in {"é.png": b"?", "é.cls": b"1", "b.png": b"?", "b.json": b'{"label": 2}'}.items():
                header = tarfile.TarInfo(member)
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
        yield name, shard.getvalue()[:7168]


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        new = chance.choice([*SPLINTERS, chance.randbytes(2), b""])
        data[at : at + chance.choice([0, len(new), len(new), 7])] = new
    return bytes(data)


def with_odd_size(data, chance):
    """A header whose checksum is right, so that the reader believes it."""
    header = tarfile.TarInfo(chance.choice(["x.png", "x.cls"]))
    header.size, header.type = chance.choice([-512, -1, 2**40, 2**80]), chance.choice([b"0", b"x", b"L", b"S"])
    at = 512 * chance.randrange(8)
    return data[:at] + header.tobuf(tarfile.GNU_FORMAT) + data[at:]


def fuzz(root):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    chance = random.Random(0)
    (root / "src").mkdir()
    for name in ("a.png", "b.png"):
        (root / "src" / name).touch()
    for name, data in samples():
        src, labeling = (root / name, Labeling()) if "shard" in name else (root / "src", Labeling(root / name))
        (root / name).write_bytes(data)
        assert len(open_source(str(src), root, root, labeling).items) == 2
        for number in range(ROUNDS):
            change = with_odd_size if name == "shard.tar" and number % 2 else damaged
            (root / name).write_bytes(change(data, chance))
            with suppress(UserError):
                open_source(str(src), root, root, labeling)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_the_readers_survive(tmp_path):
    done = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    fuzz(Path(sys.argv[1]))
