"""A zip file, which stands for the folder that it holds."""

import shutil
import zipfile
import zlib
from pathlib import Path

from fastssl.errors import UserError, first_line
from fastssl.runtime.files import writing


def unzipped(path: Path, scratch: Path) -> Path:
    folder = scratch / "unzipped"
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if 2 * size > shutil.disk_usage(scratch).free:  # once unpacked, and once in shards
                raise UserError(f"{path} unpacks to {size / 1e9:,.1f} GB, and the disk has no room for twice that.")
            with writing(folder):
                folder.mkdir()
                archive.extractall(folder)
    except (zipfile.BadZipFile, RuntimeError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot unpack {path}: {first_line(error)}.") from error
    return folder
