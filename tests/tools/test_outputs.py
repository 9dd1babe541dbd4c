"""predict, export, report, inspect and doctor."""

import base64
import csv
import io
import json
import shutil
import xml.etree.ElementTree
from html.parser import HTMLParser

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import CLASSES, QUICK, train_words, write_folder

import fastssl
from fastssl.pipelines.store.shards import PackedData

HOSTILE = ["<script>alert(1)<", "=1+1", "$\\frac$ 猫"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_predict_reproduces_eval_from_files_and_packed_data(folder, packed, tmp_path):
    result = fastssl.train("tiny", packed, tmp_path, **QUICK | {"steps": 3})
    for rows in (fastssl.predict(tmp_path, folder / "test"), fastssl.predict(tmp_path, packed)[:31]):
        assert 100 * np.mean([row["label"] == row["path"].split("/")[-2] for row in rows]) == pytest.approx(
            result["top1"]
        )
    assert result["top1"] < 100


def test_predict_names_a_damaged_file_and_goes_on(run, tmp_path, cli, refused):
    root = write_folder(tmp_path / "new", {"unlabeled": 3}, size=(50, 50), suffix="bmp")
    (root / "broken.jpg").write_bytes(b"\xff\xd8")
    words = ["predict", run, root, "--out", tmp_path / "out.jsonl", "--top-k", 5]
    assert "broken.jpg" in cli(*words).err
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").open()]
    assert [row["label"] for row in rows] == CLASSES and list(rows[0])[:4] == ["path", "label", "confidence", "label_2"]
    assert rows[0]["confidence"] + rows[0]["confidence_2"] + rows[0]["confidence_3"] == pytest.approx(1, abs=1e-5)
    assert "--overwrite" in refused(*words)


def test_predict_finds_wrong_labels_and_images_worth_labeling(run, tmp_path):
    root = write_folder(tmp_path, {"train": 9, "unlabeled": 9})
    (root / "train/down/train1.png").rename(root / "train/plain/wrong.png")
    (suspect,) = fastssl.predict(run, root, suspect=5)
    assert (suspect["path"], suspect["label"], suspect["given_label"]) == (
        f"{root}/train/plain/wrong.png",
        "down",
        "plain",
    )
    chosen = fastssl.predict(run, root, label_next=9, top_k=2)
    assert sorted(row["path"] for row in chosen) == sorted(map(str, root.glob("unlabeled/*")))
    assert all(row["margin"] == pytest.approx(row["confidence"] - row["confidence_2"], abs=1e-5) for row in chosen)


@pytest.mark.parametrize(
    "settings",
    [{"model": "test_vit", "augment.style": "crop", "augment.whole": whole} for whole in (True, False)]
    + [{"model": "tiny_cnn"}],
    ids=str,
)
def test_the_export_with_plain_timm_pillow_and_onnx_matches_predict(tmp_path, settings):
    import onnxruntime

    root = write_folder(tmp_path / "src", {"train": 12}, size=(75, 50), suffix="jpg")
    fastssl.train("tiny", root, tmp_path / "run", **QUICK | {"steps": 30, "image_size": 32, "lr": 0.02} | settings)
    out = fastssl.export(tmp_path / "run", tmp_path / "out", onnx=True)
    model = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    rows = fastssl.predict(tmp_path / "run", root)
    images = torch.stack([transform(Image.open(row["path"])) for row in rows])
    (logits,) = onnxruntime.InferenceSession(out / "model.onnx").run(None, {"images": images.numpy()})
    for probs in (model(images).softmax(1), torch.from_numpy(logits).softmax(1)):
        seen = [p[model.pretrained_cfg["label_names"].index(row["label"])].item() for p, row in zip(probs, rows)]
        assert seen == pytest.approx([row["confidence"] for row in rows], abs=0.003)


def test_users_text_stays_text(tmp_path, monkeypatch):
    root = write_folder(tmp_path / "src", {"train": 30, "test": 6, "unlabeled": 1}, HOSTILE)
    next((root / "unlabeled").iterdir()).rename(root / "=SUM(A1).png")
    fastssl.train("tiny", root, tmp_path / "<b>run", **QUICK | {"steps": 40})
    page = Page(fastssl.report(tmp_path / "<b>run"))
    assert all(name in page.text for name in [*HOSTILE, "<b>run"]) and "script" not in {tag for tag, _ in page.tags}
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    charts = [
        xml.etree.ElementTree.fromstring(base64.b64decode(link.partition(",")[2]))
        for link in links
        if "svg+xml" in link
    ]
    assert len(charts) == 13 and set(HOSTILE[1:]) <= set(charts[-1].itertext())

    monkeypatch.chdir(root)
    fastssl.predict(tmp_path / "<b>run", "=SUM(A1).png", "out.csv", top_k=3)
    header, row = csv.reader((root / "out.csv").open(encoding="utf-8"))
    assert header[:3] == ["path", "label", "confidence"] and row[0] == "'=SUM(A1).png" and "'=1+1" in row


def test_a_report_covers_unfinished_runs_lost_data_and_many_classes(run, tmp_path, refused):
    root = write_folder(tmp_path / "src", {"train": 120, "val": 40}, [f"class {n}" for n in range(40)])
    fastssl.train("tiny", root, tmp_path / "many", **QUICK)
    (shutil.copytree(run, tmp_path / "unfinished") / "result.json").unlink()
    text = Page(fastssl.report([tmp_path / "many", tmp_path / "unfinished"], tmp_path / "both.html")).text
    assert "not finished" in text and "20 classes most often confused" in text
    shutil.rmtree(root)
    assert "Only the metrics are shown" in Page(fastssl.report(tmp_path / "many", tmp_path / "both.html")).text
    assert "not a report" in refused("report", run, "--out", run / "config.yaml")


def test_inspect_draws_views(packed, tmp_path, cli):
    assert "| across | 20 " in cli("inspect", packed, "--views", tmp_path / "views.png", "--engine", "dali").out
    tile = np.asarray(Image.open(tmp_path / "views.png"))[20:148, 2:130].astype(int)
    data = PackedData(packed)
    files = data.read(data.ids("train", "unlabeled")).values()
    pool = [np.asarray(Image.open(io.BytesIO(file)).resize((128, 128))) for file in files]
    assert min(np.abs(tile - image).max() for image in pool) == 0  # the first column is plain


def test_doctor(cli):
    printed = cli("doctor").out
    assert "ok   torch engine" in printed and "ok   dali engine" in printed


def test_bench_reports_each_part(packed, tmp_path, cli):
    words = ["bench", "tiny", "--data", packed, "--seconds", 0.1, "--out", tmp_path, "--trace"]
    printed = cli(*words, "--parts", "both,model,pipeline,plain").out
    result = json.loads((tmp_path / "bench.json").read_text())
    assert all(part["slowest"] <= part["steps_per_second"] <= part["fastest"] for part in result["parts"].values())
    # tiny_cnn at 16 px: a weak pass over 64 images, and three passes' work over 80, less the input's gradient.
    first, rest = 2 * 27 * 16 * 256, 2 * 9 * (16 * 32 * 64 + 32 * 32 * 64 + 32 * 64 * 16 + 64 * 64 * 16)
    assert result["parts"]["model"]["flops_per_step"] == pytest.approx(304 * (first + rest) - 80 * first, rel=1e-3)
    assert "limits the run" in printed and "tuned PyTorch loop" in printed
    assert Image.open(tmp_path / "bench.png").width > 500 and json.loads((tmp_path / "trace.json").read_text())


def test_a_label_file_serves_train_eval_and_predict(tmp_path, cli, refused):
    root, labels = write_folder(tmp_path / "src", {"unlabeled": 15}), tmp_path / "labels.csv"
    rows = [f"unlabeled/unlabeled{n}.png,{CLASSES[n % 3]},{'train' if n < 9 else 'val'}\n" for n in range(12)]
    labels.write_text("path,label,split\n" + "".join(rows))
    cli(*train_words(root, tmp_path / "run"), "--labels", labels)
    assert fastssl.evaluate(tmp_path / "run")["samples"] == 3
    assert sorted(row["path"][-6:] for row in fastssl.predict(tmp_path / "run", root, label_next=9)) == [
        "12.png",
        "13.png",
        "14.png",
    ]
    labels.write_text("path,label,split\n" + "".join(rows[1:]))
    assert fastssl.evaluate(tmp_path / "run")["samples"] == 3
    assert "not those that it started on" in refused(*train_words(root, tmp_path / "run"), "--labels", labels)
