"""Nothing of a user's is overwritten, and what cannot work is refused at once."""

import imagecodecs
import numpy as np
import pytest
from support import train_words, write_folder

import fastssl
from fastssl.pipelines import images
from fastssl.tools.api import predict
from fastssl.tools.api.load import Model


@pytest.mark.parametrize("name", ["compare.json", "compare.md", "compare.png", "bench.png", "trace.json"])
def test_compare_and_bench_keep_a_users_files(packed, tmp_path, refused, name):
    (tmp_path / name).write_text("[1]")
    command = ["compare", "--methods", "fixmatch"] if "compare" in name else ["bench", "--trace"]
    assert f"{name} already exists" in refused(*command, "tiny", "--data", packed, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_bomb(packed, tmp_path, refused, level):
    levels = [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    (recipe := tmp_path / "bomb.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *levels]))
    assert "over 100,000 values" in refused(*train_words(packed, tmp_path / "run", recipe))
    assert "Cannot read the value" in refused(*train_words(packed, tmp_path / "run", lr="&a [*a]"))


@pytest.mark.parametrize(
    "settings", [{"batch_size": 10**9}, {"unlabeled_ratio": 10**9}, {"image_size": 2048, "batch_size": 2**14}]
)
def test_a_step_that_cannot_fit(packed, tmp_path, refused, settings):
    assert "Lower batch_size" in refused(*train_words(packed, tmp_path / "run", **settings))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("engine", ["torch", "dali"])
def test_an_image_that_a_decoder_fails_on_is_named(run, tmp_path, refused, monkeypatch, engine):
    root = write_folder(tmp_path / "src", {"": 6})
    (root / "down/odd.jpg").write_bytes(imagecodecs.jpeg_encode(np.zeros((8, 8), np.uint8), lossless=True))
    monkeypatch.setattr(images, "PORTABLE_JPEG", images.JPEG_PROCESSES)  # as version 1 let it through
    data = fastssl.pack(root, tmp_path / "packed").folder
    assert "Cannot decode down/odd.jpg" in refused(*train_words(data, tmp_path / "run", engine=engine))
    assert "down/odd.jpg" in refused("predict", run, root, "--out", tmp_path / "out.csv", "--engine", engine)


def test_predict_holds_few_large_files_at_a_time(run, tmp_path, monkeypatch):
    root, batches, output_for = write_folder(tmp_path, {"": 6}, suffix="bmp"), [], Model.output_for
    monkeypatch.setattr(predict, "GROUP_BYTES", 2 * (root / "down/1.bmp").stat().st_size)
    monkeypatch.setattr(Model, "output_for", lambda *given: batches.append(len(given[1])) or output_for(*given))
    assert len(fastssl.predict(run, root)) == 6 and batches == [2, 2, 2]
