import io

import numpy as np
import openpyxl
import pytest
from support import contents, stripes

import fastssl

CLEAN = "path,label,split\nx/a.png,007,train\nx/b c.png,NA,\nx/é.png,007,test\nx/d.png,,\n"
EXPECTED = {
    "x/a.png": ("train", "007"),
    "x/b c.png": ("train", "NA"),
    "x/é.png": ("test", "007"),
    "x/d.png": ("unlabeled", None),
    "unlisted.png": ("unlabeled", None),
}
SAME = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "backslashes": CLEAN.replace("x/", ".\\x\\"),
    "spaces": CLEAN.replace(",", " , "),
    "hard spaces": CLEAN.replace("NA", "\xa0NA\0"),
    "quotes": CLEAN.replace("007", '"007"'),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "title": "My labels, by path,,\n\n" + CLEAN,
    "other headers": CLEAN.replace("path,label,split", "File Name,Class,Split"),
    "other columns": "".join(f"id,{line},note\n" for line in CLEAN.splitlines()),
    "letter case": CLEAN.replace("a.png", "A.PNG").replace("test", "Test"),
    "no suffixes": CLEAN.replace(".png", ""),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "no header": CLEAN.partition("\n")[2],
    "unknown header": CLEAN.replace("path,label,split", "Bild,Art,Teil"),
    "spaces between": CLEAN.replace(",", " ").replace("x/b c.png", '"x/b c.png"'),
    "foreign prefix": CLEAN.replace("x/", "C:\\Users\\me\\x\\"),
    "addresses": CLEAN.replace("x/b c.png", "s3://bucket/upload/b%20c.png?v=2"),
    "bare names": CLEAN.replace("x/", ""),
    "relative to the file": CLEAN.replace("x/", "src/x/"),
    "another suffix": CLEAN.replace(".png", ".JPEG"),
    "one-hot": "image,007,NA,Usage\nx/a,1.0,0.0,Training\nx/b c,0,1,\nx/é,1,0,PublicTest\nx/d,0,0,\n",
    "a flag for the split": "path,label,is_test\nx/a,007,False\nx/b c,NA,False\nx/é,007,True\n",
    "a flag for training": "path,label,is_training_image\nx/a,007,1\nx/b c,NA,1\nx/é,007,0\n",
    "JSON Lines": '{"file": "x/a", "label": ["007"]}\n{"file": "x/b c", "label": "NA"}\n'
    '{"file": "x/é", "label": "007", "split": "test"}\n{"file": "x/d", "label": null}',
    **{f"{mark} for no label": CLEAN.replace("d.png,", f"d.png,{mark}") for mark in ("-1", "-1.0", "#N/A", "nan")},
    "repeated row": CLEAN + "x/a.png,007,train\n",
}
REFUSED = {
    "Save it again": CLEAN.encode("cp1252"),
    r"x/a.png \(lines 2 and 6\)": (CLEAN + "x/a.png,NA,train\n").encode(),
    "line 4: unknown split 'tset'": CLEAN.replace("test", "tset").encode(),
    "line 2 has more cells": CLEAN.replace("007,train", "cat, tabby,train").encode(),
    "quote left open": CLEAN.replace("NA", '"NA').encode(),
    "4 of the 8 rows .* such as 'y0.png'": (CLEAN + "".join(f"y{n}.png,NA,\n" for n in range(4))).encode(),
    "'007,NA' looks like several labels": CLEAN.replace("d.png,", 'd.png,"007,NA"').encode(),
    r"which column .* \(kind, site\). Add --label-column": b"path,kind,site\nx/a.png,cat,north\n",
    "line 2 marks cat, dog": b"path,cat,dog\nx/a.png,1,1\n",
    "two columns called 'label'": CLEAN.replace("split", "label").encode(),
}


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "src/x").mkdir(parents=True)
    for number, name in enumerate(EXPECTED):
        stripes(0, np.random.default_rng(number)).save(tmp_path / "src" / name)

    def call(content, out="out", name="labels.csv", **options):
        (tmp_path / name).write_bytes(content)
        return fastssl.pack(tmp_path / "src", tmp_path / out, labels=tmp_path / name, **options)

    return call


@pytest.mark.parametrize("form", SAME)
def test_each_ordinary_form_gives_the_same_data(pack, form):
    data = pack(SAME[form].encode())
    assert contents(data) == EXPECTED and data.rejects() == []
    assert data.manifest == pack(CLEAN.encode(), "clean").manifest


@pytest.mark.parametrize("message", REFUSED)
def test_an_unclear_file_names_the_cause(pack, message):
    with pytest.raises(fastssl.UserError, match=message):
        pack(REFUSED[message])


def test_a_missing_image_is_named_and_the_rest_is_packed(pack, capsys):
    assert contents(pack((CLEAN + "x/gone.png,NA,\n").encode())) == EXPECTED
    assert "x/gone.png: listed on line 6" in capsys.readouterr().err


def sheet():
    book = openpyxl.Workbook()
    for line in CLEAN.splitlines():
        book.active.append([cell or None for cell in line.split(",")])
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_excels_own_forms(pack):
    assert contents(pack(sheet(), name="labels.xlsx")) == EXPECTED
    assert contents(pack(CLEAN.replace(",", "\t").encode("utf-16"), "text")) == EXPECTED


def labels_of(pack, labels, **options):
    rows = "".join(f"{name},{label}\n" for name, label in zip(["x/a.png", "x/b c.png", "x/d.png"], labels))
    found = contents(pack(f"path,label\n{rows}".encode(), **options))
    return [found[name][1] for name in ("x/a.png", "x/b c.png", "x/d.png")]


@pytest.mark.parametrize(
    ("written", "meant"),
    [("1 1.0 2.0", ["1", "1", "2"]), ("-1 1 1", ["-1", "1", "1"]), ("-1 0 1", [None, "0", "1"])],
)
def test_numbers(pack, written, meant):
    assert labels_of(pack, written.split()) == meant


@pytest.mark.parametrize(
    ("names", "written"),
    [
        ("ant\nbee\ncow", "0 2 1"),
        ("ant\nbee\ncow", "1 3 2"),
        ("7 ant\n5 bee\n-1 cow", "7 -1 5"),
        ("ant\nbee\ncow", "ant cow bee"),
    ],
)
def test_a_file_names_the_classes(pack, tmp_path, names, written):
    (tmp_path / "classes.txt").write_text(names)
    assert labels_of(pack, written.split(), classes=tmp_path / "classes.txt") == ["ant", "cow", "bee"]


@pytest.mark.parametrize(("written", "message"), [("1 2 2", "from 0 or 1"), ("0 1 3", "does not list: '3'")])
def test_numbers_that_do_not_fit_the_classes_are_refused(pack, tmp_path, written, message):
    (tmp_path / "classes.txt").write_text("ant\nbee\ncow")
    with pytest.raises(fastssl.UserError, match=message):
        labels_of(pack, written.split(), classes=tmp_path / "classes.txt")


@pytest.mark.parametrize("columns", [("second", "Site"), (2, "4")])
def test_columns_can_be_chosen(pack, columns):
    data = pack(b"path,second,label,site\nx/a.png,x/d.png,cat,north\n", path_column=columns[0], label_column=columns[1])
    assert {name: entry for name, entry in contents(data).items() if entry[1]} == {"x/d.png": ("train", "north")}


def test_a_header_alone_is_refused(pack):
    with pytest.raises(fastssl.UserError, match="no row below it"):
        labels_of(pack, [])
