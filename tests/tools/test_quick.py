"""From a folder with no labels to a deployed model, with a small trained network in the backbone's place."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from support import CLASSES, Job, assert_same_bits, stripes, write_folder

import fastssl
from fastssl.pipelines.renderer import Renderer
from fastssl.pipelines.store.embeddings import EmbeddingCache
from fastssl.recipes import backbones
from fastssl.runs.folder import Run
from fastssl.runtime import console
from fastssl.tools.api import train
from fastssl.tools.assembly.setup import set_up

STUDENT = ["model=tiny_cnn", "pretrained=false", "batch_size=16", "lr=0.01", "steps=60"]
STRAYS = 6


@pytest.fixture
def home(tmp_path, monkeypatch):
    """photos/ and new-photos/ hold the three classes in turn, and then a few strays."""
    monkeypatch.setenv("FASTSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for folder, count in (("photos", 240), ("new-photos", 30)):
        Path(folder).mkdir()
        for number in range(count):
            stripes(number % 3, random).save(f"{folder}/{number}.png")
        for number in range(STRAYS):
            # In full colours: to so small a network, duller blocks can look like the plain class.
            pixels = 255 * random.integers(0, 2, (4, 4, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
            Image.fromarray(pixels).save(f"{folder}/stray{number}.png")


@pytest.fixture
def embedded(monkeypatch):
    """How many images each write to the cache held."""
    counts, add = [], EmbeddingCache.add
    monkeypatch.setattr(EmbeddingCache, "add", lambda *given: counts.append(len(given[1])) or add(*given))
    return counts


def truth(path):
    return "none of these" if "stray" in path else CLASSES[int(Path(path).stem) % 3]


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_labels(path, names):
    Path(path).write_text("path,label\n" + "".join(f"{name},{truth(name)}\n" for name in names))


def fill_in(path):
    write_labels(path, [row["path"] for row in rows_of(path)])


def quick(run, out="quick", **settings):
    write_labels("labels.csv", [f"{number}.png" for number in range(12)])
    return fastssl.train("quick", "photos", out, labels="labels.csv", weights=run, **settings)


def test_the_five_commands(run, home, cli, embedded):
    cli("label", "photos", "--count", 12, "--out", "labels.csv", f"weights={run}")
    assert [row["label"] for row in rows_of("labels.csv")] == [""] * 12
    fill_in("labels.csv")
    printed = cli(
        "train", "quick", "--data", "photos", "--labels", "labels.csv", "--out", "quick", f"weights={run}"
    ).out
    assert "Cross-validated top-1: 100.00%" in printed and "label --random" in printed
    cli("predict", "quick", "new-photos", "--out", "predictions.csv")
    rows = rows_of("predictions.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "status"]
    assert all(
        row["status"] == "unknown" if "stray" in row["path"] else row["label"] == truth(row["path"]) for row in rows
    )
    assert sum(row["status"] == "unknown" for row in rows) <= STRAYS + 2

    assert (
        "agrees with its teacher on 100"
        in cli("train", "distill", "--data", "photos", "--out", "small", "teacher=quick", *STUDENT).out
    )
    assert sum(embedded) == 240 + 30 + 2 * STRAYS  # once each, over all the commands
    assert "same label" in cli("export", "small", "model", "--onnx", "--int8").err
    assert "Error against coverage" in fastssl.report(["quick", "small"]).read_text(encoding="utf-8")

    rows = fastssl.predict("small", "new-photos")
    for name, tolerance in (("model.onnx", 0.003), ("model.int8.onnx", 0.1)):
        session = onnxruntime.InferenceSession(f"model/{name}")
        card = json.loads(session.get_modelmeta().custom_metadata_map["fastssl"])
        pixels = np.stack([Image.open(row["path"]) for row in rows]) / 255
        images = ((pixels - card["mean"]) / card["std"]).transpose(0, 3, 1, 2).astype(np.float32)
        logits, distances = session.run(None, {"images": images})
        known = [truth(row["path"]) in CLASSES for row in rows]
        assert [card["classes"][k] for k in logits.argmax(axis=1)[known]] == [truth(row["path"]) for row in rows[:30]]
        confidences = torch.tensor(logits).softmax(dim=1).amax(dim=1)[:30]
        assert confidences == pytest.approx([row["confidence"] for row in rows[:30]], abs=tolerance)
        assert (distances[30:] > 1).all() and (distances[:30] > 1).sum() <= 4


def test_a_stopped_embedding_goes_on_and_a_renamed_or_added_image_costs_only_itself(
    run, home, embedded, monkeypatch, capsys
):
    views = Renderer.plain_views

    def cut_short(self, ids, label):
        yield from (next(views(self, ids[start : start + 10], label)) for start in range(0, 100, 10))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Renderer, "plain_views", cut_short)
        fastssl.embed("photos", weights=run, precision="fp32")
    monkeypatch.setattr(console, "FIRST_LINE_SECONDS", 0)
    Path("photos/0.png").rename("photos/renamed.png")
    paths, features = fastssl.embed("photos", "features.npz", weights=run, precision="fp32")
    shutil.copy("new-photos/1.png", "photos/added.png")
    fastssl.embed("photos", weights=run, precision="fp32")
    assert embedded == [80, 166, 1] and "Embedding: " in capsys.readouterr().err

    model = fastssl.load(run)
    pixels = np.stack([Image.open(Path("photos", path)) for path in paths]) / 255
    images = torch.tensor((pixels - model.settings.mean) / model.settings.std).permute(0, 3, 1, 2).float()
    assert np.allclose(features, model.student(images).features.detach(), atol=1e-4)
    assert (
        np.load("features.npz")["paths"].tolist() == paths and (np.load("features.npz")["features"] == features).all()
    )
    for other in ({"image_size": 24}, {"weights": None, "model": "tiny_cnn", "pretrained": False, "image_size": 16}):
        fastssl.embed("photos", **{"weights": run, "precision": "fp32"} | other)
    assert sum(embedded) == 3 * 247


def test_ranks_share_the_embedding_and_come_to_the_same_runs(run, folder, tmp_path):
    results = {}
    for ranks in (1, 3):
        out, cache = tmp_path / str(ranks), {"FASTSSL_CACHE": tmp_path / f"cache{ranks}"}
        words = ["--data", folder, f"weights={run}", "precision=fp32", "labels_per_class=2"]
        Job(["train", "quick", *words, "--out", out], tmp_path, ranks, cache).succeed()
        results[ranks] = json.loads((out / "result.json").read_text())
    torch.testing.assert_close(Run(tmp_path / "1").weights(), Run(tmp_path / "3").weights(), atol=1e-3, rtol=1e-3)
    assert results[3]["ranks"] == 3 and results[3]["top1"] == fastssl.evaluate(tmp_path / "3")["top1"] == 100
    Job(["train", "finetune", *words, "--out", tmp_path / "tuned", "steps=2"], tmp_path, 2, cache).succeed()
    assert "on 31 images" in Job(["eval", tmp_path / "3"], tmp_path, 2, cache).succeed()


def test_finetune_starts_from_the_guesses_leaves_out_strays_and_resumes(run, home, monkeypatch):
    write_labels("labels.csv", [f"{number}.png" for number in range(12)])
    setups, build_loader = [], train.build_loader
    monkeypatch.setattr(train, "build_loader", lambda *given: setups.append(given[0]) or build_loader(*given))
    settings = {"labels": "labels.csv", "weights": run, "steps": 6, "checkpoint_every": 3}
    assert fastssl.train("finetune", "photos", "tuned", **settings)["labels"] == 12
    names, chosen = np.array(list(setups[0].data.paths())), setups[0].selection
    assert not any("stray" in name for name in names[chosen.pool]) and 2 * len(chosen.labeled) >= len(chosen.pool)
    assert [truth(name) for name in names[chosen.pool[chosen.labeled]]] == [CLASSES[k] for k in chosen.labels]
    assert {row["status"] for row in fastssl.predict("tuned", Path("new-photos").glob("stray*"))} == {"unknown"}

    resumed = shutil.copytree(Path("tuned"), Path("resumed"))
    for name in ("result.json", "triage.safetensors", "checkpoints/step-000000006.safetensors"):
        (resumed / name).unlink()
    fastssl.train("finetune", "photos", resumed, **settings)
    assert_same_bits(Path("tuned"), resumed)


@pytest.mark.parametrize("model", ["deit_tiny_distilled_patch16_224", "dla46_c", "repvit_m0_9"])
def test_any_kind_of_head_takes_what_propagation_finds(tmp_path, model):
    torch.manual_seed(0)
    network = timm.create_model(model, **({"img_size": 32} if "deit" in model else {}))
    with torch.no_grad():
        for _ in range(30):  # BatchNorm's statistics, as a trained model has them
            network(torch.randn(4, 3, 32, 32))
    safetensors.torch.save_file(network.state_dict(), tmp_path / "start.safetensors")
    root = write_folder(tmp_path / "src", {"train": 12})
    settings = {"model": model, "image_size": 32, "weights": tmp_path / "start.safetensors", "precision": "fp32"}
    fastssl.train("quick", root, tmp_path / "run", **settings)
    loaded = fastssl.load(tmp_path / "run")
    data = loaded.own_data()
    (cached,), (images,) = (
        loaded.outputs(data, data.pool, ""),
        Renderer(data, loaded.engine, loaded.device).plain_views(data.pool, ""),
    )
    torch.testing.assert_close(loaded.network(images).softmax(dim=1), cached.logits.softmax(dim=1), atol=0.01, rtol=0)
    assert cached.logits.argmax(dim=1).tolist() == data.labels.tolist()


def test_a_transformer_is_quantised_with_its_boundary(packed, tmp_path):
    fastssl.train("quick", packed, tmp_path / "run", model="test_vit", pretrained=False, image_size=32)
    out = fastssl.export(tmp_path / "run", tmp_path / "model", int8=True)
    assert (out / "model.int8.onnx").stat().st_size < 0.7 * (out / "model.onnx").stat().st_size
    assert [one.name for one in onnxruntime.InferenceSession(out / "model.int8.onnx").get_outputs()] == [
        "logits",
        "distance",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_label_adds_to_a_file_as_it_was_saved(run, home, encoding):
    before = 'Note;Label;File\r\n"é; 1";across;0.png\r\n;down;1.png\r\nlater;;3.png'.encode(encoding)
    Path("labels.csv").write_bytes(before)
    rows, page = fastssl.label("photos", "labels.csv", 4, weights=run)
    after = Path("labels.csv").read_bytes()
    assert after.startswith(before) and after.decode(encoding).splitlines()[4:] == [f";;{row['path']}" for row in rows]
    assert (
        not {row["path"] for row in rows} & {"0.png", "1.png", "3.png"}
        and page.read_text("utf-8").count("data:image") == 5
    )
    assert "plain" in [truth(row["path"]) for row in rows]  # which nothing labeled covers


def test_labels_from_another_file_are_carried_over_and_class_folders_stay(run, home):
    Path("first.jsonl").write_text(
        "".join(
            json.dumps({"path": f"{n}.png", "label": CLASSES[n % 3], "split": "train" if n < 6 else "val"}) + "\n"
            for n in range(9)
        )
    )
    fastssl.label("photos", "labels.csv", 3, labels="first.jsonl", weights=run)
    result = fastssl.train("quick", "photos", "first", labels="labels.csv", weights=run)
    assert (result["labels"], result["samples"]) == (6, 3)
    write_folder(Path("sorted"), {"train": 6, "unlabeled": 6})
    for _ in range(2):
        fastssl.label("sorted", "more.csv", 2, weights=run)
    assert len({row["path"] for row in rows_of("more.csv") if row["path"].startswith("unlabeled/")}) == 4
    assert fastssl.train("quick", "sorted", "second", labels="more.csv", weights=run)["labels"] == 6


def test_an_audit_scores_only_labels_that_the_run_never_saw(run, home, cli):
    quick(run)
    cli("label", "photos", "--random", "--count", 40, "--labels", "labels.csv", "--out", "audit.csv", f"weights={run}")
    drawn = [row["path"] for row in rows_of("audit.csv")]
    assert len(set(drawn) - {row["path"] for row in rows_of("labels.csv")}) == 40
    write_labels("audit.csv", [*drawn, "0.png"])
    scores = fastssl.evaluate("quick", labels="audit.csv")
    assert (scores["split"], scores["top1"], scores["samples"]) == (
        "audit",
        100,
        sum("stray" not in name for name in drawn),
    )


def test_suspect_finds_a_wrong_label_and_changes_no_row(run, home, cli):
    write_labels("labels.csv", [f"{number}.png" for number in range(90)])
    assert "No label looks wrong" in cli("label", "photos", "--suspect", "--out", "labels.csv", f"weights={run}").out
    Path("labels.csv").write_text(text := Path("labels.csv").read_text().replace("\n4.png,down", "\n4.png,plain"))
    (row, *_), page = fastssl.label("photos", "labels.csv", suspect=True, weights=run)
    assert (row["path"], row["label"], row["guess"]) == (
        "4.png",
        "plain",
        "down",
    ) and "looks like down" in page.read_text("utf-8")
    assert Path("labels.csv").read_text() == text


def test_none_of_these_makes_an_image_unknown(run, home):
    quick(run)
    Path("labels.csv").write_text(Path("labels.csv").read_text() + "20.png,None of these\n")
    fastssl.train("quick", "photos", "declined", labels="labels.csv", weights=run)
    assert [fastssl.predict(name, "photos/20.png")[0]["status"] == "unknown" for name in ("quick", "declined")] == [
        False,
        True,
    ]


@pytest.mark.parametrize("copy", [False, True])
def test_sorting_moves_and_overwrites_nothing(run, home, copy, refused):
    write_labels("labels.csv", [f"{number}.png" for number in range(60)])
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("across", "../up").replace("down", "_unknown"))
    fastssl.train("quick", "photos", "quick", labels="labels.csv", weights=run)
    Path("sorted/_unknown").mkdir(parents=True)
    Path("sorted/_unknown/stray0.png").write_text("mine")
    for _ in range(2):
        rows = fastssl.predict("quick", "new-photos", sort_into="sorted", copy=copy)
    files = list(Path("sorted").rglob("*.png"))
    assert len(files) == len(rows) + 1 and sum(file.is_symlink() for file in files) == (0 if copy else len(rows))
    assert Path("sorted/_unknown/stray0.png").read_text() == "mine" and len(list(Path("new-photos").iterdir())) == len(
        rows
    )
    assert Path("sorted/_unknown/stray0 (2).png").read_bytes() == Path("new-photos/stray0.png").read_bytes()
    assert {file.parent.name for file in files} == {"%2E.%2Fup", "%5Funknown", "plain", "_unknown"}
    assert "pass for labels" in refused("predict", "quick", "new-photos", "--sort-into", "new-photos/sorted")


def test_the_backbone_fits_the_minutes_and_is_kept_for_the_folder(home, monkeypatch):
    def chosen(recipe="quick", **settings):
        found = set_up(recipe, "photos", settings | {"device": "cpu"}, needs_labels=False).settings
        return found.model.split("_")[1], found.image_size

    # 246 images at 224 px are 3 TFLOPs for the small model, and 11 for the base one.
    monkeypatch.setattr(backbones, "_timed_rate", lambda machine: 0.002)
    assert [chosen(minutes=0.1), chosen(minutes=10), chosen(minutes=2)] == [
        ("small", 112),
        ("base", 224),
        ("small", 224),
    ]
    monkeypatch.setattr(backbones, "_timed_rate", lambda machine: 1)
    assert chosen() == chosen(minutes=2) == chosen("finetune", minutes=30) == ("small", 224)
    assert chosen(image_size=98) == ("base", 98)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train quick --data photos --out run --steps 5", "takes no steps"),
        ("train distill --data photos --out run", "teacher=RUN"),
        ("train distill --data photos --out run teacher=photos", "No run at"),
        ("label photos --out labels.xlsx", ".csv"),
        ("label photos --out labels.csv --count 5000", "2,000"),
        ("label photos --out mine.csv", "not a page"),
        ("label photos --out bare.csv", "header"),
        ("label photos --out labels.csv --suspect", "no labels"),
        ("embed photos --out features.txt", ".npz"),
    ],
)
def test_a_mistake_is_named(home, refused, words, message):
    Path("mine.html").write_text("mine")
    Path("bare.csv").write_text("0.png,across\n")
    assert message in refused(*words.split())
    assert not Path("run").exists() and not Path("labels.csv").exists()


def test_a_trained_student_starts_from_a_head_that_fits_the_guesses(run, home):
    write_labels("labels.csv", [f"{number}.png" for number in range(60)])
    (start := Path("start.safetensors")).write_bytes((run / "model.safetensors").read_bytes())
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("across", "zigzag"))  # another order
    fastssl.train("quick", "photos", "teacher", labels="labels.csv", weights=run)
    student = {"model": "tiny_cnn", "image_size": 16, "weights": start, "steps": 1, "lr": 1e-9}
    assert fastssl.train("distill", "photos", "small", teacher="teacher", **student)["agreement"]["percent"] == 100


@pytest.mark.parametrize("starts_trained", [True, False])
def test_only_a_trained_student_keeps_its_batchnorm_statistics(run, home, starts_trained):
    write_labels("labels.csv", [f"{number}.png" for number in range(60)])
    fastssl.train("quick", "photos", "teacher", labels="labels.csv", weights=run)
    start = {"weights": run} if starts_trained else {"pretrained": False}
    fastssl.train("distill", "photos", "small", teacher="teacher", model="tiny_cnn", image_size=16, steps=5, **start)
    before, after = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (run, Path("small")))
    means = [key for key in before if key.endswith("running_mean")]
    assert means and all(after[key].any() for key in means)
    assert all(torch.equal(before[key], after[key]) for key in means) == starts_trained


def test_a_student_that_ends_in_no_linear_layer_is_refused_before_it_trains(run, home):
    write_labels("labels.csv", [f"{number}.png" for number in range(60)])
    fastssl.train("quick", "photos", "teacher", labels="labels.csv", weights=run)
    student = timm.create_model("resnet10t", num_classes=3)
    student.fc = torch.nn.AdaptiveAvgPool1d(3)
    with pytest.raises(fastssl.UserError, match="does not end in a linear layer"):
        fastssl.train("distill", "photos", "small", teacher="teacher", model=student, pretrained=False, image_size=16)
    assert not Path("small").exists()
