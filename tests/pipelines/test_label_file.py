import numpy as np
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
    "repeated row": CLEAN + "x/a.png,007,train\n",
}
REFUSED = {
    "not UTF-8": CLEAN.encode("utf-16"),
    "Save it again": CLEAN.encode("cp1252"),
    "no header": CLEAN.partition("\n")[2].encode(),
    r"x/a.png \(lines 2 and 6\)": (CLEAN + "x/a.png,NA,train\n").encode(),
    "line 4: unknown split 'tset'": CLEAN.replace("test", "tset").encode(),
    "line 2 has more cells": CLEAN.replace("007,train", "cat, tabby,train").encode(),
    "quote left open": CLEAN.replace("NA", '"NA').encode(),
    "such as 'photos/x/a.png'": CLEAN.replace("x/", "photos/x/").encode(),
    "two columns called 'label'": CLEAN.replace("split", "label").encode(),
}


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "src/x").mkdir(parents=True)
    for number, name in enumerate(EXPECTED):
        stripes(0, np.random.default_rng(number)).save(tmp_path / "src" / name)

    def call(content, out="out"):
        (tmp_path / "labels.csv").write_bytes(content)
        return fastssl.pack(tmp_path / "src", tmp_path / out, labels=tmp_path / "labels.csv")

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
