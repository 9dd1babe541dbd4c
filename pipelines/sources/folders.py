"""A folder of images, labeled by its subfolders, by the files that tools leave in it, or by a label file."""

import json
import posixpath
from pathlib import Path

from fastssl.errors import UserError, first_line
from fastssl.pipelines.sources.finder import Finder
from fastssl.pipelines.sources.label_file import Listed, read_labels
from fastssl.pipelines.sources.labels import Labeling, classes_of, label_in_record, tidy
from fastssl.pipelines.sources.layout import Folder, Layout, UnclearLayout, folder_of
from fastssl.pipelines.sources.listing import Files, images_among
from fastssl.pipelines.sources.source import Reject, Source
from fastssl.pipelines.store.format import EVALUATION_SPLITS
from fastssl.runtime.files import read_text

# Label files that are read without being asked for, and their label column if it has no name.
USUAL_FILES = {"metadata.csv": None, "metadata.jsonl": None, "_classes.csv": None, "val_annotations.txt": 2}


def from_folder(source: Source, files: Files, labeling: Labeling) -> Source:
    images = images_among(files)
    others = files.keys() - set(images)
    placed = place_images(source, files, labeling)
    notes = {name for name in others if posixpath.basename(name) in USUAL_FILES or _is_download_record(name, files)}
    source.rejects += [Reject(name, "not named as an image") for name in others - notes if "/" in name]
    for name in images:
        source.add(name, placed[name].split or "train", placed[name].label, files[name].size)
    return source.sort_classes()


def place_images(
    source: Source, files: Files, labeling: Labeling, classes: list[str] | None = None
) -> dict[str, Listed]:
    """Each image's label and split. With a model's `classes`, no other folder is taken for a class."""
    images, root, label_file = images_among(files), Path(source.root), labeling.label_file()
    layout = Layout(root, images)
    recorded = _from_download_records(root, files, labeling)
    usual = [name for name in files if posixpath.basename(name) in USUAL_FILES and root / name != label_file]
    finder = Finder(images if label_file or usual else ())
    listed = read_labels(label_file, source, finder, labeling) if label_file else {}
    unclear = None
    try:
        by_folder = _from_folders(layout, labeling, classes)
    except UnclearLayout as error:
        unclear, by_folder = error, layout.labels_among({label for label, _ in listed.values() if label})
    placed = {name: Listed(by_folder[folder_of(name)], layout.split(folder_of(name))) for name in images}

    unlabeled_folders = {
        folder[:depth] for folder, label in by_folder.items() if not label for depth in range(len(folder) + 1)
    }
    found = dict(recorded)
    for name in usual:
        if folder_of(name) in unlabeled_folders:
            column = USUAL_FILES[posixpath.basename(name)] or labeling.label_column
            found |= read_labels(root / name, source, finder, labeling._replace(label_column=column), optional=True)
    if unclear and not (found or listed):
        raise unclear
    placed |= {
        name: _over(placed[name], entry) for name, entry in found.items() if name in recorded or not placed[name].label
    }
    return _with_label_file(placed, listed) if label_file else placed


def _from_folders(layout: Layout, labeling: Labeling, classes: list[str] | None) -> dict[Folder, str | None]:
    declared = labeling.class_names()
    if not declared:
        return layout.labels_among(set(classes)) if classes else layout.labels()
    names = {tidy(name) for folder in layout.folders for name in folder}
    renaming = declared.renaming(names & set(declared.names) or names)
    return {folder: renaming.get(label or "") for folder, label in layout.labels_among(renaming).items()}


def _with_label_file(placed: dict[str, Listed], listed: dict[str, Listed]) -> dict[str, Listed]:
    """The file says which training images are labeled, unless it only adds to the class folders."""
    classes = {label for label, _ in listed.values() if label}
    in_folders = {label for label, _ in placed.values() if label}
    only_adds = (bool(classes & in_folders) or not classes) and not any(placed[name].label for name in listed)
    classes |= in_folders if only_adds else set()

    def unlisted(entry: Listed) -> Listed:
        keeps_label = entry.label in classes and (only_adds or entry.split in EVALUATION_SPLITS)
        return entry if keeps_label else Listed(None, entry.split)

    return {name: _over(entry, listed[name]) if name in listed else unlisted(entry) for name, entry in placed.items()}


def _over(by_folder: Listed, row: Listed) -> Listed:
    """A label takes an image out of unlabeled/, and no row takes one out of val/ or test/ without saying so."""
    return Listed(row.label, row.split or (by_folder.split if by_folder.split in EVALUATION_SPLITS else "train"))


def _is_download_record(name: str, files: Files) -> bool:
    """img2dataset writes NNNNN/KEY.jpg and NNNNN/KEY.json, with NNNNN_stats.json beside the folder."""
    return f"{posixpath.dirname(name)}_stats.json" in files


def _from_download_records(root: Path, files: Files, labeling: Labeling) -> dict[str, Listed]:
    labels = {}
    for name in images_among(files):
        if _is_download_record(name, files):
            record = f"{posixpath.splitext(name)[0]}.json"
            try:
                content = json.loads(read_text(root / record)) if record in files else None
                labels[name] = label_in_record(content, labeling.label_column)
            except (ValueError, RecursionError) as error:
                raise UserError(f"Cannot read the label in {root / record} ({first_line(error)}).") from error
    classes = classes_of(labels.values(), root, labeling.class_names() if labels else None)
    return {name: Listed(classes[label], None) for name, label in labels.items()}
